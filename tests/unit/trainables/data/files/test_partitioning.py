"""The split of image files into training, validation and test sets."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image
from support.custom_datasets import load_custom_splits
from support.images import CLASSES, create_domain, create_image, save_image

from trainables.data import loading
from trainables.data.files import file_sets, partitioning
from trainables.data.tasks import CUSTOM_TASK, TASKS, DataPaths
from trainables.errors import UserError


def get_pixel_bytes(dataset):
    return [image.tobytes() for image in np.asarray(dataset.images)]


def get_digests(dataset):
    return set(dataset.images.index["pixel_digest"])


@pytest.fixture
def domain_rows():
    return create_domain("a", 20), create_domain("b", 20)


@pytest.mark.parametrize(
    ("flat", "explicit_names", "validation_size", "test_size"),
    [
        (False, "", 15, 15),
        (False, "val", 6, 30),
        (False, "test", 30, 6),
        (False, "val test", 6, 6),
        (True, "", 0, 0),
        (True, "val", 6, 0),
        (True, "test", 0, 6),
    ],
)
def test_split_sizes_depend_on_available_labels(flat, explicit_names, validation_size, test_size):
    create_domain("a")
    create_domain("b", flat=flat)
    create_domain("val", 2)
    create_domain("test", 2)
    explicit_sets = {name: name for name in explicit_names.split()}
    version_1_data = load_custom_splits(**explicit_sets, split_version=1)
    assert list(version_1_data.get_sizes().values()) == [27, 3, 30, validation_size, test_size]
    data = load_custom_splits(**explicit_sets)
    assert len(data.source) + len(data.source_validation) == len(data.target) == 30
    assert len(data.validation) + len(data.test) == validation_size + test_size
    assert abs(len(data.validation) - validation_size) <= (0 if explicit_names or flat else 6)
    assert any("Transductive" in message for message in data.messages) == (
        not flat and explicit_names != "val test"
    )


def test_split_preserves_labels_and_ignores_list_order_and_format():
    rows = create_domain("a") + create_domain("b")
    data = load_custom_splits()
    expected_labels = {Image.open(path).tobytes(): name for path, name in rows}
    for dataset in (data.source, data.source_validation, data.validation, data.test):
        assert [expected_labels[image] for image in get_pixel_bytes(dataset)] == [
            data.classes[index] for index in dataset.labels
        ]
    Path("b.txt").write_text("".join(f"{path} {name}\n" for path, name in rows[:29:-1]))
    assert load_custom_splits(target="b.txt").fingerprint == data.fingerprint
    Path(rows[-1][0]).rename("b/down/moved.png")
    assert load_custom_splits().fingerprint != data.fingerprint


@settings(max_examples=25)
@given(
    st.lists(st.tuples(*[st.sampled_from("abvt")] * 2, st.integers(0, 4)), max_size=8), st.data()
)
def test_evaluation_sets_are_disjoint_from_source_and_each_other(copies, hypothesis_data):
    rows = {name: create_domain(name, 3) for name in "abvt"}
    for copy in Path().glob("?/*/*.bmp"):
        copy.unlink()
    for index, (origin, destination, row) in enumerate(copies):
        path, name = rows[origin][row]
        # The copy has the same pixels but different bytes.
        save_image(f"{destination}/{name}/copy {index}.bmp", Image.open(path))
    explicit_sets = hypothesis_data.draw(
        st.sampled_from([{}, {"val": "v"}, {"test": "t"}, {"val": "v", "test": "t"}])
    )
    data = load_custom_splits(**explicit_sets)
    evaluated = (
        get_pixel_bytes(data.validation)
        + get_pixel_bytes(data.test)
        + get_pixel_bytes(data.source_validation)
    )
    assert len(evaluated) == len(set(evaluated))
    assert not set(evaluated) & set(get_pixel_bytes(data.source))
    assert len(data.validation) > 0 < len(data.test)


@pytest.mark.parametrize("path_fields", [{"target": "a"}, {"test": "a"}, {"val": "b", "test": "b"}])
def test_split_rejects_evaluation_set_of_only_duplicates(path_fields):
    create_domain("a")
    create_domain("b")
    with pytest.raises(UserError, match=r"every labeled image of (.) is also in \1"):
        load_custom_splits(**path_fields)


def test_split_excludes_image_with_conflicting_labels():
    create_domain("a")
    create_domain("b")
    shutil.copy("b/down/img 0.png", "b/across/copy.png")
    data = load_custom_splits()
    assert len(data.validation) + len(data.test) == 29
    assert "Excluded from evaluation: 1 of b, with two labels." in data.messages


def test_source_validation_leaves_each_class_a_training_image():
    create_domain("a", 1)
    create_domain("b", 1)
    assert sorted(load_custom_splits().source.labels) == list(range(len(CLASSES)))


@settings(max_examples=15, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(removed=st.sets(st.integers(1, 59), max_size=15), max_size=st.sampled_from([5, 2000]))
def test_split_moves_no_image_when_others_are_removed_or_added(
    domain_rows, monkeypatch, removed, max_size
):
    monkeypatch.setattr(partitioning, "MAX_TEST_SIZE", max_size)

    def split_without(indices):
        for name, rows in zip("ab", domain_rows, strict=True):
            remaining_rows = (row for index, row in enumerate(rows) if index not in indices)
            Path(f"{name}.txt").write_text(
                "".join(f"{path}\t{label}\n" for path, label in remaining_rows)
            )
        sets = file_sets.collect_file_sets(
            TASKS[CUSTOM_TASK], DataPaths(source="a.txt", target="b.txt")
        )
        return partitioning.create_splits(sets, 24, 24, max_size, 2)

    full, subset = split_without(()), split_without(removed)
    assert 0 < len(full.validation) <= max_size >= len(full.test) > 0
    for first, second in ((full, subset), (subset, full)):
        assert not get_digests(first.validation) & get_digests(second.test)
        assert not get_digests(first.source_validation) & get_digests(second.source)
    remaining = set(subset.target.index["pixel_digest"])
    assert get_digests(full.validation) & remaining <= get_digests(subset.validation)


def test_split_of_large_jpegs_does_not_depend_on_image_size():
    create_domain("a", 1)
    for index in range(6):
        save_image(f"b/{index}.jpg", create_image(index, index).resize((1100, 1100)))
    small, large = (load_custom_splits(resolution) for resolution in (24, 600))
    assert set(small.target.index["pixel_digest"]) == set(large.target.index["pixel_digest"])


@pytest.mark.parametrize(
    ("resolution", "suffix", "options"),
    [(48, "png", {}), (20, "png", {}), (24, "jpg", {"quality": 60})],
)
def test_split_excludes_near_duplicates_of_source_images(domain_rows, resolution, suffix, options):
    expected = load_custom_splits()
    for index, (path, label) in enumerate(domain_rows[0][::6]):
        save_image(
            f"b/{label}/copy {index}.{suffix}",
            Image.open(path).resize((resolution, resolution)),
            **options,
        )
    data = load_custom_splits()
    assert len(data.target) == 70
    assert get_digests(data.validation) == get_digests(expected.validation)
    assert get_digests(data.test) == get_digests(expected.test)
    assert any(
        "10 of b, resized or recompressed copies of images in a" in message
        for message in data.messages
    )


def test_comparison_resolution_determines_the_evaluation_sets(domain_rows):
    paths = DataPaths(source="a", target="b")
    small, large, sweep = (
        loading.load_splits(CUSTOM_TASK, paths, *resolutions)
        for resolutions in ([8], [24], [24, 8])
    )
    assert large.fingerprint != small.fingerprint == sweep.fingerprint
    assert sweep.test.images.shape[-1] == 24


def test_test_set_excludes_near_duplicates_of_validation_images(domain_rows):
    expected = load_custom_splits()
    for index, image in enumerate(np.asarray(expected.validation.images)[:8]):
        label = expected.classes[expected.validation.labels[index]]
        save_image(f"b/{label}/copy {index}.jpg", Image.fromarray(image[0]), quality=90)
    data = load_custom_splits()
    assert len(data.validation) < len(expected.validation) + 8
    assert get_digests(data.test) == get_digests(expected.test)
