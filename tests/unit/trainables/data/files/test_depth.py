"""Directories whose first level contains splits or domains, not classes."""

from pathlib import Path

import pytest
from support.custom_datasets import collect_labels, write_list
from support.images import save_image

from trainables.errors import UserError


def create_tree(root, outer_names, inner_names):
    """Write `root`/OUTER/INNER/1.png for each pair. Return each file's OUTER by its path."""
    return {
        str(save_image(Path(root, outer, inner, "1.png"))): outer
        for outer in outer_names.split()
        for inner in inner_names.split()
    }


@pytest.mark.parametrize("target_layout", ["flat", "same", "classes"])
@pytest.mark.parametrize(
    ("outer_names", "inner_names", "expected"),
    [
        ("Testing Training", "cat dog fox owl", "a/Training"),
        ("test train val", "cat dog", "a/train"),
        ("fold1 fold2 fold3", "cat dog", "a/fold1"),
        ("art cartoon photo sketch", "images/cat images/dog", "a/art/images"),
        ("lab street", "cat/clip1 dog/clip2", "a/lab"),
    ],
)
def test_source_rejects_splits_and_domains_as_classes(
    outer_names, inner_names, expected, target_layout
):
    create_tree("a", outer_names, inner_names)
    layouts = {"flat": (".", "."), "same": (outer_names, inner_names), "classes": ("cat dog", ".")}
    create_tree("b", *layouts[target_layout])
    with pytest.raises(UserError, match=f"one level too high.* pass --source {expected},"):
        collect_labels()
    save_image("flat/1.png")
    assert {"cat", "dog"} <= set(collect_labels(expected, "flat")["source"].values())


def test_source_rejects_nested_directories_that_match_the_target_classes():
    create_tree("a", "annotated", "cat dog")
    save_image("a/rest/1.png")
    create_tree("b", "cat dog", ".")
    with pytest.raises(UserError, match="pass --source a/annotated,"):
        collect_labels()


def test_source_rejects_flat_splits(target_rows):
    create_tree("a", "train test", ".")
    with pytest.raises(UserError, match="the classes would be 'test', 'train'"):
        collect_labels()


def test_target_rejects_classes_nested_above_other_directories(source_rows):
    create_tree("b", "test train", "across/clip1 down/clip2")
    with pytest.raises(UserError, match=r"such as b/train\."):
        collect_labels()


@pytest.mark.parametrize(
    "directories",
    [
        "cat/images dog/images",
        "cat/clip1 cat/clip2 dog/clip3 dog/clip4",
        "train/steam train/diesel car/sedan car/coupe",
        "cat/a cat/b cat/c cat/d cat/e dog/a dog/b dog/x dog/y dog/z",
        "cat/a cat/b dog/a dog/b fox owl pig",
    ],
)
def test_source_accepts_classes_with_subdirectories(directories):
    expected = {
        str(save_image(f"a/{path}/1.png")): path.split("/")[0] for path in directories.split()
    }
    save_image("b/1.png")
    assert collect_labels()["source"] == expected


@pytest.mark.parametrize("target_views", [".", "left right"])
def test_target_classes_resolve_an_ambiguous_source_tree(target_views):
    expected = create_tree("a", "cat dog", "back front side top under")
    create_tree("b", "cat dog", target_views)
    assert collect_labels()["source"] == expected


def test_ambiguous_source_tree_loads_from_csv_and_for_stored_studies():
    expected = create_tree("a", "cat dog", "back front")
    save_image("b/1.png")
    write_list("a.csv", [], "", "path,label\n" + "\n".join(map(",".join, expected.items())))
    assert (
        collect_labels("a.csv")["source"] == collect_labels(split_version=1)["source"] == expected
    )
