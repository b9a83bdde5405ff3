"""`predict` runs only the plug-in code that trained the model."""

import sys
from pathlib import Path

import pytest
from PIL import Image
from support.plugins import EXAMPLE_SOURCE, PLUGIN_NAME, isolate_plugin_state, write_plugin

import tuner

EDITED_SOURCE = EXAMPLE_SOURCE.replace("cls + adv", "cls + 2 * adv")


@pytest.fixture(autouse=True)
def trained_model(run_cli, tmp_path, monkeypatch):
    with isolate_plugin_state(tmp_path / "home", monkeypatch):
        write_plugin(EXAMPLE_SOURCE)
        run_cli("train", PLUGIN_NAME, "--steps", 1, "--out", "model")
        Image.new("L", (28, 28)).save("a.png")
        yield


def test_predict_rejects_an_edited_plugin():
    write_plugin(EDITED_SOURCE)
    with pytest.raises(
        tuner.UserError, match=f"the code of {PLUGIN_NAME} has changed since model was"
    ):
        tuner.predict("model", "a.png")
    # This process has already imported the edited code.
    Path("lab/mine.py").write_text(EXAMPLE_SOURCE)
    with pytest.raises(tuner.UserError, match="Restart Python"):
        tuner.predict("model", "a.png")


def test_predict_accepts_an_unchanged_plugin_with_other_imported_modules():
    write_plugin(EXAMPLE_SOURCE + "# a comment\n")
    Path("helper.py").write_text("unrelated = 1\n")
    sys.path.append(str(Path.cwd()))
    __import__("helper")
    assert len(tuner.predict("model", "a.png")) == 1
