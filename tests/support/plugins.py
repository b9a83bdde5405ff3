"""A plug-in in the test's working directory, based on examples/entropy.py."""

import sys
from contextlib import contextmanager
from pathlib import Path

from support.cli import ROOT
from trainables.plugins import loader

EXAMPLE_SOURCE = (ROOT / "examples/entropy.py").read_text()
PLUGIN_NAME = "lab.mine:Entropy"


def unload_plugin():
    """Reset the import state to that of a new process."""
    loader.loaded_plugins.clear()
    sys.path[:] = [entry for entry in sys.path if entry != str(Path.cwd())]
    sys.path_importer_cache.clear()
    for name in ("lab", "lab.mine", "helper"):
        sys.modules.pop(name, None)


def write_plugin(source):
    unload_plugin()
    Path("lab").mkdir(exist_ok=True)
    Path("lab/mine.py").write_text(source)


@contextmanager
def isolate_plugin_state(home_directory, monkeypatch):
    """Keep trust records in `home_directory`, write no bytecode, and unload the plug-in on exit."""
    monkeypatch.setenv("HOME", str(home_directory))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    try:
        yield
    finally:
        unload_plugin()
