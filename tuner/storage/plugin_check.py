"""Checking that a plug-in's code is the code that trained a model."""

import ast
import hashlib
import json
import subprocess
import sys
from pathlib import Path

from trainables.errors import UserError
from trainables.plugins import loader
from trainables.registry import METHODS
from tuner.storage.fingerprints import parse_fingerprint

PRINT_DIGEST_SCRIPT = """
import json, sys
sys.path[:] = json.loads(sys.argv[1])
from trainables.plugins import loader
print("\\n" + loader.get_plugin(sys.argv[2]).digest)
"""


def check_code(method: str, fingerprint: str, model_directory: Path) -> None:
    """Raise `UserError` if the code of `method` does not match the model's `fingerprint`."""
    if method in METHODS:
        return
    expected = parse_fingerprint(fingerprint).code
    if (plugin := loader.get_plugin(method)).digest == expected:
        return
    # A digest covers every module that the process has imported from the plug-in's directory.
    # `train` imports only the plug-in, but a script that calls `tuner.predict` may import more.
    if (actual := _compute_digest_in_subprocess(method)) != expected:
        raise UserError(
            f"the code of {method} has changed since {model_directory} was trained: its digest is "
            f"{actual}, and model.json has {expected}. Restore that version of the code, or train "
            "again with another --out."
        )
    code = "".join(ast.unparse(ast.parse(file.read_bytes())) for file in plugin.files.values())
    if plugin.files and not hashlib.sha256(code.encode()).hexdigest().startswith(plugin.digest):
        raise UserError(f"the code of {method} has changed since it was imported. Restart Python.")


def _compute_digest_in_subprocess(method: str) -> str:
    command = [
        sys.executable,
        "-P",
        "-c",
        PRINT_DIGEST_SCRIPT,
        json.dumps(sys.path, default=str),
        method,
    ]
    result = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if result.returncode:
        reason = result.stderr.strip().rpartition("\n")[2]
        raise UserError(f"the code of {method} cannot be checked against model.json: {reason}")
    return result.stdout.split()[-1]
