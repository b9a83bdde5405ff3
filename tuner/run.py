"""`python tuner/run.py` in a checkout is the same program as `uda-tuner`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parent.parent))
    from tuner.cli import main

    sys.exit(main())
