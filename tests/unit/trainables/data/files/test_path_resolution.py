"""Resolution of the image paths in a list file."""

import unicodedata
from pathlib import Path

import pytest
from support.custom_datasets import collect_labels, write_list
from support.images import create_domain

from trainables.errors import UserError


def test_list_resolves_nfd_file_names(source_rows, target_rows):
    write_list("l.txt", source_rows, "{path} {label}\n")
    Path("l.txt").write_text(unicodedata.normalize("NFD", Path("l.txt").read_text()))
    assert collect_labels("l.txt")["source"] == dict(source_rows)


@pytest.mark.parametrize("prefix", ["/home/user/office/", "C:\\Users\\user\\"])
def test_remote_paths_resolve_to_matching_domain_under_data(prefix):
    domain_rows = {
        name: create_domain(f"data/office31/{name}/images", 2) for name in ("amazon", "Web Cam")
    }
    for name, rows in domain_rows.items():
        remote_rows = [
            (path.replace("data/office31/", "").replace("Web Cam", "web_cam"), label)
            for path, label in rows
        ]
        write_list(
            f"lists/{name}.txt",
            [(prefix + path, label) for path, label in remote_rows],
            "{path} {number}\n",
        )
    labels = collect_labels("lists/amazon.txt", "lists/Web Cam.txt", data="data")
    assert labels == {"source": dict(domain_rows["amazon"]), "target": dict(domain_rows["Web Cam"])}


def test_paths_do_not_resolve_to_another_domain(target_rows):
    rows = create_domain("data/amazon/images", 2)
    write_list(
        "l.txt",
        [(path.replace("data/amazon", "/x/dslr"), label) for path, label in rows],
        "{path} {number}\n",
    )
    with pytest.raises(UserError, match="none of its 6 images"):
        collect_labels("l.txt", data="data")


def test_error_names_both_ambiguous_roots(target_rows):
    rows = create_domain("data/old/dslr", 2)
    create_domain("data/new/dslr", 2)
    write_list(
        "l.txt",
        [(path.replace("data/old", "/x"), label) for path, label in rows],
        "{path} {number}\n",
    )
    with pytest.raises(UserError, match="could be in data/new/dslr or in data/old/dslr"):
        collect_labels("l.txt", data="data")


def test_paths_resolve_to_sibling_of_data_directory(source_rows):
    rows = create_domain("data/webcam/images", 2)
    create_domain("data/amazon/images", 2)
    write_list(
        "l.txt", [(path.replace("data", "/x"), label) for path, label in rows], "{path} {number}\n"
    )
    assert collect_labels("a", "l.txt", data="data/amazon/images")["target"] == dict(rows)
