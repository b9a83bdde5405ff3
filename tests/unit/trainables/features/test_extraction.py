"""Feature extraction: what is reused, what is extracted again, and the statistics."""

import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from safetensors.torch import save_file
from support.custom_datasets import load_custom_splits
from support.frozen import create_frozen_config, create_splits
from support.images import create_image, save_image
from support.training import CPU, shrink_splits

from trainables.errors import UserError
from trainables.features import extraction, feature_sets
from trainables.features.batches import load_features
from trainables.features.extractor import FeatureExtractor
from tuner.execution.artifacts import stage_features


@pytest.fixture
def extracted_views(monkeypatch):
    """The view of each image that passes through the backbone."""
    views, extract_features = [], FeatureExtractor.extract_features

    def record_views(self, images, view):
        views.extend([view] * len(images))
        return extract_features(self, images, view)

    monkeypatch.setattr(FeatureExtractor, "extract_features", record_views)
    return views


def extract(data, method="htan", thread_count=1, deadline=float("inf"), **overrides):
    configs, backend = (
        [create_frozen_config(method, **overrides)],
        extraction.ExtractionBackend(thread_count),
    )
    (features,) = extraction.add_features(data, configs, backend, deadline).features.values()
    return features


def test_each_image_and_view_is_extracted_once(extracted_views):
    data = create_splits()
    extract(data, "uarn")
    assert extracted_views == ["original"] * 36 + ["rotation"] * 18
    extracted_views.clear()
    extract(data, "htan", lr=0.1, seed=3)
    shutil.move("b", "moved")
    save_image("moved/down/new.png", create_image(1, "new", 48))
    extract(load_custom_splits(48, target="moved"), "uarn")
    assert extracted_views == ["original", "rotation"]


@pytest.mark.parametrize("change", [{"image_size": 32}, {"crop": 0.8}, {"normalise": "image"}])
def test_preprocessing_change_extracts_new_features(change):
    data = create_splits(2)
    first, second = (extract(data, **overrides).sets["target"] for overrides in ({}, change))
    assert not np.allclose(np.asarray(first), np.asarray(second), atol=1e-2)


def test_cache_follows_the_content_of_the_weights_file(extracted_views):
    data = create_splits(2)
    for expected_count in (12, 24):
        save_file(timm.create_model("test_vit").state_dict(), "w.safetensors")
        extract(data, weights="w.safetensors")
        shutil.copy("w.safetensors", "copy.safetensors")
        extract(data, weights="copy.safetensors")
        assert len(extracted_views) == expected_count


def test_interrupted_extraction_resumes(extracted_views, monkeypatch):
    monkeypatch.setattr(extraction, "CHUNK_SIZE", 5)
    data = create_splits()
    with pytest.raises(UserError, match=r"--time ran out .* 31 images left"):
        extract(data, deadline=0)
    extracted_views.clear()
    resumed = np.asarray(extract(data, thread_count=3).sets["source"])
    assert len(extracted_views) == 31
    shutil.rmtree(Path("cache/uda-tuner/features-v1"))
    np.testing.assert_allclose(resumed, np.asarray(extract(data).sets["source"]), atol=5e-3)


def test_arrays_of_different_resolutions_are_keyed_by_their_pixels(demo):
    data = shrink_splits(demo)
    source = data.source[::100]
    data = replace(data, source=replace(source, images=source.images[..., ::2, ::2].copy()))
    data = extraction.add_features(
        data, [create_frozen_config("htan")], extraction.ExtractionBackend()
    )
    (features,) = stage_features(data).features.values()  # as on a cluster
    extractor = FeatureExtractor(
        extraction.ExtractorSpec.from_settings(create_frozen_config().build_settings())
    )
    for name, images in data.get_image_sets().items():
        expected = np.moveaxis(extractor.extract_features(images, "original"), 3, 1)
        np.testing.assert_allclose(np.asarray(features.sets[name]), expected, atol=5e-2)


def test_centering_moves_the_target_mean_to_the_source_mean():
    features = extract(create_splits())

    def compute_mean(name, centering):
        return load_features(features.standardize(centering).sets[name], CPU).mean((2, 3))

    assert compute_mean("source", 0.5).mean(0).abs().max() < 1e-3
    assert compute_mean("source", 0).square().mean().item() == pytest.approx(1, abs=0.02)
    shift = compute_mean("target", 0).mean(0)
    assert shift.abs().max() > 0.1
    torch.testing.assert_close(compute_mean("target", 0.75).mean(0), shift / 4, atol=1e-3, rtol=0)


def test_neighbors_are_the_nearest_other_images(monkeypatch):
    monkeypatch.setattr(feature_sets, "READ_CHUNK_SIZE", 7)
    features = extract(create_splits())
    vectors = torch.tensor(np.asarray(features.sets["target"])).float().mean((2, 3))
    vectors = torch.nn.functional.normalize(vectors - vectors.mean(0))
    expected = (vectors @ vectors.T).fill_diagonal_(-2).topk(5).indices
    assert np.array_equal(np.sort(features.neighbors), expected.sort().values)


def test_neighbors_stay_within_blocks_of_a_large_target(monkeypatch):
    monkeypatch.setattr(feature_sets, "MAX_BLOCK_SIZE", 3)
    neighbors = extract(create_splits()).neighbors
    for index, row in enumerate(neighbors):
        assert len(set(row) - {index}) == len(set(row)) == 2
        assert all(index in neighbors[other] for other in row)
