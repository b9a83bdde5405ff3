"""Directory traversal."""

from pathlib import Path

import pytest
from support.custom_datasets import collect_labels
from support.images import save_image

from trainables.errors import UserError


def test_walk_rejects_broken_directory_link(source_rows, target_rows):
    Path("a/up").symlink_to("/unmounted")
    with pytest.raises(UserError, match="a/up is a broken symbolic link"):
        collect_labels()


def test_walk_skips_system_files_and_link_cycles(source_rows, target_rows):
    for name in (".DS_Store", "down/._img 0.png", "down/Thumbs.db", "__MACOSX/x.png", "notes.txt"):
        Path("a", name).parent.mkdir(exist_ok=True)
        Path("a", name).write_text("not an image")
    Path("a/down/again").symlink_to("..")
    save_image("elsewhere/X.JPEG")
    Path("a/down/more").symlink_to("../../elsewhere")
    assert collect_labels()["source"] == dict(source_rows) | {"a/down/more/X.JPEG": "down"}
