"""Data augmentation."""

import torch

from trainables.data import augment
from trainables.data.augment import apply_affine, sample_affine_matrices
from trainables.data.batches import preprocess_images
from trainables.settings import Settings


def create_generator():
    return torch.Generator().manual_seed(0)


def test_affine_shifts_each_image_independently_within_strength():
    dots = torch.zeros(500, 1, 28, 28)
    dots[:, :, 13:15, 13:15] = 1
    generator = torch.Generator().manual_seed(0)
    torch.testing.assert_close(apply_affine(dots, sample_affine_matrices(dots, 0, generator)), dots)
    columns = apply_affine(dots, sample_affine_matrices(dots, 1, generator)).sum((1, 2))
    shifts = columns @ torch.arange(28.0) / columns.sum(1) - 13.5
    assert 2 < shifts.std() < 3  # a uniform shift in [-4, 4] has a std of 2.3
    assert shifts.abs().max() < 8


def test_crop_is_random_per_image_and_centered_for_evaluation():
    image = torch.arange(32 * 32.0).view(32, 32)
    crops = augment.crop_images(image.expand(500, 2, 32, 32), 28, create_generator())
    corners = {divmod(int(crop[0, 0, 0]), 32) for crop in crops}
    assert corners == {(y, x) for y in range(5) for x in range(5)}
    assert (crops - crops[:, :1, :1, :1] == image[:28, :28]).all()
    assert preprocess_images(image[None, None], Settings(crop=0.875))[0, 0].equal(image[2:30, 2:30])


def test_flip_mirrors_half_of_the_images():
    flipped = augment.flip_images(torch.tensor([1, 2]).expand(1000, 3, 2, 2), create_generator())
    assert {tuple(row) for row in flipped.view(-1, 2).tolist()} == {(1, 2), (2, 1)}
    assert 450 < (flipped[:, 0, 0, 0] == 2).sum() < 550


def test_erase_removes_one_rectangle_with_expected_area_and_probability():
    erased = augment.erase_images(torch.ones(1000, 1, 50, 50), 0.3, create_generator())[:, 0] != 1
    areas = erased.sum((1, 2))
    assert areas.equal(erased.any(1).sum(1) * erased.any(2).sum(1))
    assert 250 < (areas > 0).sum() < 350
    assert 0.01 < areas[areas > 0].min() / 2500 < 0.04
    assert 0.36 < areas.max() / 2500 < 0.43


def test_affine_fills_borders_with_background():
    background = torch.full((50, 1, 28, 28), 0.9)
    torch.testing.assert_close(
        augment.apply_affine(
            background, augment.sample_affine_matrices(background, 2, create_generator())
        ),
        background,
    )
