"""The matching of labels to the source's classes."""

import os
import unicodedata
from pathlib import Path

import pytest
from support.custom_datasets import collect_labels, write_flat_list, write_list
from support.images import CLASSES, create_domain, save_image

from trainables.errors import UserError


def test_different_class_numbers_are_matched_by_directory_name(source_rows, target_rows):
    write_list("a.txt", source_rows, "{path} {number}\n")
    Path("b.txt").write_text(
        "".join(f"{path} {CLASSES.index(label)}\n" for path, label in target_rows)
    )
    assert collect_labels("a.txt", "b.txt") == {
        "source": dict(source_rows),
        "target": dict(target_rows),
    }


def test_class_numbers_are_matched_despite_unlabeled_rows_and_nesting(source_rows):
    rows = [
        (str(save_image(f"b/{name}/images/{index}.png")), name)
        for name in CLASSES
        for index in range(2)
    ]
    write_list("a.txt", source_rows, "{path} {number}\n")
    lines = [f"{path} {CLASSES.index(label)}\n" for path, label in rows] + [
        f"{save_image('b/x.png')} -1"
    ]
    Path("b.txt").write_text("".join(lines))
    assert collect_labels("a.txt", "b.txt")["target"] == dict(rows) | {"b/x.png": None}


def test_class_numbers_that_contradict_directories_are_rejected(source_rows, target_rows):
    write_list("a.txt", source_rows, "{path} {number}\n")
    numbers = [0, 0, 1, 1, 1, 2, 2, 2, 2]  # another numbering, too noisy to be inferred
    Path("b.txt").write_text(
        "".join(
            f"{path} {number}\n" for (path, _), number in zip(target_rows, numbers, strict=True)
        )
    )
    with pytest.raises(UserError, match="number its classes differently"):
        collect_labels("a.txt", "b.txt")


def test_flat_list_uses_source_class_numbers(source_rows):
    flat_rows = create_domain("flat", 2, flat=True)
    write_list("a.txt", source_rows, "{path} {number}\n")
    write_list("b.txt", flat_rows, "{path} {number}\n")
    assert collect_labels("a.txt", "b.txt")["target"] == dict(flat_rows)


def test_target_may_omit_classes_and_vary_spelling(source_rows):
    create_domain("b", 1, ("DOWN", unicodedata.normalize("NFD", CLASSES[2])))
    Path("b/across").mkdir()
    assert sorted(collect_labels()["target"].values()) == list(CLASSES[1:])


def test_single_letter_classes_are_case_sensitive():
    rows = create_domain("a", 1, ("a", "A", "b")), create_domain("b", 1, ("A", "a"))
    assert list(collect_labels().values()) == list(map(dict, rows))


@pytest.mark.parametrize("names", [["1.png", "2.png"], ["2021/may/1.png", "2022/2.png", "3.png"]])
def test_target_without_class_names_is_unlabeled(source_rows, names):
    paths = [str(save_image(f"b/{name}")) for name in names]
    Path("b.txt").write_text("\n".join(paths))
    Path("b.csv").write_text("path,label\n" + "".join(f"{path},-1\n" for path in paths))
    for target in ("b", "b.txt", "b.csv"):
        assert collect_labels("a", target)["target"] == dict.fromkeys(paths)


def test_target_may_be_partly_labeled_or_declared_unlabeled(source_rows, target_rows):
    save_image("b/unlabelled/1.png")
    assert collect_labels()["target"] == dict(target_rows) | {"b/unlabelled/1.png": None}
    save_image("b/other/1.png")
    assert set(collect_labels(unlabelled=True)["target"].values()) == {None}


def test_source_rejects_class_directory_that_is_not_utf8(source_rows, target_rows):
    Path("a/down").rename(os.fsdecode(b"a/caf\xe9"))
    with pytest.raises(UserError, match=r"'caf\\xe9' is not valid UTF-8\. Rename"):
        collect_labels()


def test_sources_are_merged_by_class_name(source_rows, target_rows):
    rows = create_domain("c", 1, ("DOWN", "up")) + create_domain("d", 1, ("up",))
    expected = dict(source_rows) | {path: label.lower() for path, label in rows}
    assert collect_labels(["d", "c", "a"]) == {"source": expected, "target": dict(target_rows)}


def test_sources_with_different_numberings_are_merged_by_directory_name(source_rows, target_rows):
    rows = create_domain("c", 1)
    write_list("a.txt", source_rows, "{path} {number}\n")
    Path("c.txt").write_text("".join(f"{path} {CLASSES.index(name)}\n" for path, name in rows))
    assert collect_labels(["a.txt", "c.txt"])["source"] == dict(source_rows + rows)
    write_list("flat.txt", create_domain("flat", 1, flat=True), "{path} {number}\n")
    with pytest.raises(UserError, match="classes that are not in the source: '2', '1', '0'"):
        collect_labels(["a.txt", "c.txt"], "flat.txt")


def test_flat_source_list_takes_the_numbering_of_another_source(source_rows, target_rows):
    rows = create_domain("flat", 1, flat=True)
    write_list("a.txt", source_rows, "{path} {number}\n")
    write_list("flat.txt", rows, "{path} {number}\n")
    assert collect_labels(["a.txt", "flat.txt"])["source"] == dict(source_rows + rows)


@pytest.mark.parametrize("labels", [["0", "1"], ["accross", "downs"]])
def test_sources_reject_incompatible_class_names(source_rows, target_rows, labels):
    write_flat_list(labels)
    with pytest.raises(UserError, match="Give a class the same name in every source"):
        collect_labels(["a", "l.txt"])
