"""Start a search through the `cli` or the `api`, as on a system without fcntl."""

import sys

sys.modules["fcntl"] = None
import tuner.cli

if sys.argv[1] == "cli":
    sys.exit(tuner.cli.main(["uarn"]))
tuner.search("uarn")
