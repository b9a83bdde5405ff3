"""Collecting the image files of custom and named tasks."""

from pathlib import Path

import pytest
from support.custom_datasets import collect_labels, write_list
from support.images import create_domain, save_image

from trainables.data.files import file_sets
from trainables.data.tasks import CUSTOM_TASK, TASKS, DataPaths
from trainables.errors import UserError


@pytest.mark.parametrize(
    ("files", "path_fields", "message"),
    [
        ("c/images/x/1.png c/images/y/1.png", {"source": "c"}, "pass --source c/images,"),
        ("c/x/1.png", {"source": "c"}, "c has one class, 'x'"),
        ("c/1.png", {"source": "c"}, "c has no labels"),
        ("a/preview.png", {}, "a/preview.png is outside the class directories"),
        ("a/up/", {}, "a/up: a class directory must contain images"),
        ("a/Down/1.png", {}, "classes 'Down' and 'down'"),
        ("c/train/x/1.png c/train/y/1.png c/test/x/1.png", {"source": "c"}, "one level too high"),
        ("b/up/1.png", {}, "b has classes that are not in the source: 'up'"),
        ("c/images/down/1.png c/images/across/1.png", {"target": "c"}, "such as c/images."),
        ("c/downs/1.png c/accross/1.png", {"target": "c"}, "not in the source: 'accross', 'downs'"),
        ("c/down/1.png", {"target": "c"}, "c has one class, 'down'"),
        ("c/", {"target": "c"}, "c contains no images"),
        ("", {"target": "c"}, "c does not exist"),
        ("c/1.png", {"val": "c"}, "c has no labels"),
        ("c/up/1.png", {"test": "c"}, "not in the source: 'up'"),
    ],
)
def test_error_names_invalid_directory_and_cause(
    source_rows, target_rows, files, path_fields, message
):
    for name in files.split():
        Path(name).mkdir() if name.endswith("/") else save_image(name)
    with pytest.raises(UserError) as error:
        collect_labels(**path_fields)
    assert message in str(error.value)


def test_file_in_two_sources_counts_once_and_needs_one_label(source_rows, target_rows):
    write_list("l.txt", source_rows, "{path} {label}\n")
    sets = file_sets.collect_file_sets(
        TASKS[CUSTOM_TASK], DataPaths(source=("a", "l.txt"), target="b")
    )
    assert len(sets.files["source"].paths) == len(source_rows)
    Path("l.txt").write_text("a/down/img 0.png across")
    with pytest.raises(UserError, match="two labels, 'down' and 'across'"):
        collect_labels(["a", "l.txt"])


@pytest.mark.parametrize(
    ("task", "source", "target"),
    [
        ("office31:dslr-webcam", "office31/dslr/images", "office31/webcam/images"),
        ("office31:dslr-webcam", "dslr", "webcam"),
        ("office-home:realworld-art", "OfficeHome_2016/Real World", "OfficeHome_2016/Art"),
        ("office-home:art-realworld", "office-home/images/Art", "office-home/images/Real_World"),
    ],
)
def test_named_tasks_are_found_in_their_archive_layouts(task, source, target):
    create_domain("data/another set/art", 1)
    rows = [dict(create_domain(f"data/{directory}", 1)) for directory in (source, target)]
    assert list(collect_labels(task=task, data="data").values()) == rows


def test_oracle_241_is_read_from_its_lists():
    expected = {}
    for set_name, name in {
        "source": "handprint_train",
        "target": "scan_train",
        "test": "scan_test",
    }.items():
        domain_directory = "handprint/066000-066038" if set_name == "source" else "scan/scanned"
        rows = [
            (f"data/{domain_directory}/{label}/{label}h{name} a.bmp", label)
            for label in ("066001", "036007")
        ]
        expected[set_name] = {str(save_image(f"root/STSN/{path}")): label for path, label in rows}
        lines = (f"./{path}\t{index}\n" for index, (path, _) in enumerate(rows))
        Path(f"root/STSN/data/{name}.txt").write_text("".join(lines))
    assert collect_labels(task="oracle241", data="root") == expected


@pytest.mark.parametrize("task", ["oracle241", "office31:amazon-dslr", "office-home:art-clipart"])
def test_missing_dataset_error_gives_url_and_layout(run_cli_expecting_error, task):
    Path("data").mkdir()
    Path("data/handprint_train.txt").write_text("./data/handprint/x/1.bmp\t0")
    error_line = run_cli_expecting_error("uarn", "--task", task, "--data", "data")
    assert "https://" in error_line
    assert f"extract it there as {task.partition(':')[0]}/" in error_line
