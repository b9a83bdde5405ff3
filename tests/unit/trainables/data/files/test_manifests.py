"""List files: text, CSV and Parquet."""

import time
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.custom_datasets import collect_labels, write_flat_list, write_list
from support.images import CLASSES, create_domain, save_image

from trainables.data.files import manifests
from trainables.errors import UserError


@pytest.mark.parametrize(
    ("name", "header", "template"),
    [
        ("l.txt", "", "{path} {number}\n"),
        ("l.txt", "", "./{path}\t{number}\r\n"),
        ("l.txt", "\ufeffMy images\n\npath label\n", "{path}  {label} \n\n"),
        ("lists/deep/l.txt", "# a comment\n", "{path} {label}\n"),
        ("l.csv", "path,label\n", "{path},{label}\n"),
        ("l.csv", "", '"{path}","{label}"\n'),
        ("l.CSV", "\ufeffScans;;\r\n;;\r\nId;Class;File Name\r\n", "7;{label};{path}\r\n;;\r\n"),
        ("l.csv", ",image_path,label\n", "0, {path}, {number}.0\n"),
        ("l.tsv", "LABEL\tPATH\n", "{label}\t{path}\n"),
    ],
)
def test_every_list_format_matches_class_directories(
    source_rows, target_rows, name, header, template
):
    write_list(name, source_rows, template, header)
    assert collect_labels(name)["source"] == dict(source_rows)
    write_list(name, target_rows, template, header)
    assert collect_labels("a", name)["target"] == dict(target_rows)


@pytest.mark.parametrize("dtype", ["str", "category", "int64", "float64"])
def test_parquet_accepts_any_label_dtype(source_rows, target_rows, dtype):
    table = pd.DataFrame(source_rows, columns=["path", "label"])
    if dtype.endswith("64"):
        table["label"] = table["label"].map(CLASSES.index)
    table.astype({"label": dtype}).to_parquet("a.parquet")
    assert collect_labels("a.parquet")["source"] == dict(source_rows)


@given(
    st.text("ab é斜.,'#-_1", min_size=1)
    .map(str.strip)
    .filter(lambda name: name and name[0] not in "'#"),
    st.sampled_from([" ", "\t"]),
    st.integers(0, 999),
)
def test_list_preserves_any_file_name(name, separator, label):
    Path("l.txt").write_text(f"x.png 1/{name}.JPG{separator}{label}\n")
    assert manifests.read_manifest(Path("l.txt")) == [(f"x.png 1/{name}.JPG", str(label))]


def test_label_named_file_is_not_read_as_header():
    Path("l.txt").write_text("a/1.png\tfile\na/2.png\tdesk")
    assert manifests.read_manifest(Path("l.txt")) == [("a/1.png", "file"), ("a/2.png", "desk")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a/down/img 0.png 0\na/x.png 1\na/y.png 1", "2 of its images are missing: "),
        ("/remote/x.png 0", "none of its 1 images"),
        ("a/down/img 0.png 0\nwhat is this", "line 2 is not an image path"),
        ("a/down/img 0.png 0 1", "line 1 has more than a path and a label"),
        ("a/down/img 0.png,x,y", "line 1 has more than a path and a label"),
        ("a/down/img 0.png cat\ttrain", "line 1 has more than a path and a label"),
        ("a/down/img 0.png 0,1", "line 1 has more than a path and a label"),
        ("a/down/img 0.png cat train\na/down/img 1.png dog test", "'cat train' could be several"),
        ("1.png cat\n2.png dog\n3.png cat dog", "line 3 has more than a path and a label"),
        ("1.png cat\n2.png cat.", "the labels 'cat' and 'cat.' would be two classes"),
        ("path,label\n1.png,cat\n1.png,dog", "1.png has two labels, 'cat' and 'dog'"),
        ("1.png 1_mask.png", "line 1 has 2 image paths"),
        ("1.png,2.png,3.png", "line 1 has 3 image paths"),
        ("path,label\na/down/img 0.png,x,y", "line 2 has more cells"),
        ('path,label,note\nx.png,x,"5 inch\ny.png,y,', "unclosed quotation mark"),
        ("a/down/img.pn 0\na/down/img 0.png 0", "line 1 is not an image path"),
        ("path,label\n,x", "line 2 has no path"),
        ("path,label\na/down/img 0.png,x\na/down/img 1.png,", "img 1.png has no label"),
        ("path,breed\na/down/img 0.png,x", "needs a column named 'label'"),
        ("path,label", "lists no images"),
        ("path,label".encode("utf-16"), "UTF-8"),
    ],
)
def test_error_names_invalid_list_and_cause(source_rows, target_rows, content, message):
    Path("l.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    with pytest.raises(UserError, match=r"^l\.csv") as error:
        collect_labels("l.csv")
    assert message in str(error.value)


@pytest.mark.parametrize("marker", ["NA", "nan", "-1", "-1.0", "None", "null", "<NA>"])
def test_source_list_rejects_missing_value_markers(marker):
    rows = write_flat_list(["0", "1", marker])
    with pytest.raises(UserError, match=f"l/2.png has the label '{marker}', which marks a missing"):
        collect_labels("l.txt", "unlabelled")
    assert collect_labels("l.txt", "unlabelled", split_version=1)["source"] == rows


@pytest.mark.parametrize(
    ("labels", "separator"),
    [
        (["-1", "1"], " "),
        (["ka", "na", "none", "unknown"], " "),
        (["dog", "hot dog"], " "),
        (["red car", "blue car"], "\t"),
    ],
)
def test_source_list_accepts_unusual_class_names(labels, separator):
    rows = write_flat_list(labels, separator)
    assert collect_labels("l.txt", "unlabelled")["source"] == rows


@pytest.mark.parametrize("classes", [("EU", "NA"), ("red car", "blue car")])
def test_class_directory_confirms_an_ambiguous_label(classes):
    rows = create_domain("a", 1, classes)
    save_image("b/1.png")
    Path("l.txt").write_text("\n".join(map(" ".join, rows)))
    assert collect_labels("l.txt")["source"] == dict(rows)


@pytest.mark.parametrize(
    ("header", "path_count", "message"),
    [
        ("", 60, "line 1 has 60 image paths"),
        ("", 50_000, "line 1 has 50,000 image paths"),
        ("path\n", 5000, "Put one path in each row"),
    ],
)
def test_list_rejects_many_paths_on_one_line_quickly(target_rows, header, path_count, message):
    Path("l.txt").write_text(header + " ".join(f"a/{index}.png" for index in range(path_count)))
    start_time = time.process_time()
    with pytest.raises(UserError, match=message):
        collect_labels("l.txt", data=".")
    assert time.process_time() - start_time < 1
