"""Each method's training step, compared with a reference implementation."""

from dataclasses import replace

import pytest
import torch
from support.reference_methods import ReferenceMethod
from support.training import CPU, clone_parameters
from torch.utils._python_dispatch import TorchDispatchMode

from trainables.config import Config
from trainables.method import Batch
from trainables.models.layers import Dropout
from trainables.training.trainer import Trainer
from trainables.uarn.views import VIEWS, DistortedView

# Large loss weights, so that an error in a minor term is detectable.
UARN = {"method": "uarn", "mu": 50, "lam": 2, "tau": 0.3, "alpha": 20, "beta": 0.4}
HTAN = {"method": "htan", "alpha": 0.7, "beta": 2, "orth": 30, "order": 3, "rank": 5}
SELF_TRAINING = {"nu": 2, "distort": 0.8, "tau": 0.3}
CASES = {
    "source-only": {"method": "source-only", "nesterov": True},
    "dann": {"method": "dann", "alpha": 2},
    "dann self-trained": {"method": "dann"} | SELF_TRAINING,
    "uarn": UARN,
    "uarn flip": UARN | {"transform": "flip"},
    "uarn scale": UARN | {"transform": "scale"},
    "uarn prediction": UARN | {"transform": "flip", "nu": 2},
    "uarn without threshold_ac": UARN | {"threshold_ac": False},
    "uarn without threshold_as or entropy weight": UARN
    | {"threshold_as": False, "weigh_entropy": False},
    "htan order 0": HTAN | {"order": 0},
    "htan": HTAN,
    "htan joint": HTAN | {"games": "joint"},
    "htan self-trained": HTAN | SELF_TRAINING,
    "htan joint, self-trained": HTAN | SELF_TRAINING | {"games": "joint"},
}
parametrize_cases = pytest.mark.parametrize("case", CASES)


def create_trainer_and_batch(demo, case_values, **overrides):
    """Return a float32 trainer without dropout, and a batch for it."""
    defaults = {"precision": "float32", "lr": 0.01, "batch_size": 16}
    trainer = Trainer(Config.parse(defaults | case_values | overrides), demo, CPU)
    for module in trainer.method.modules():
        if isinstance(module, Dropout):
            module.rate = 0
    trainer.method.network.classifier.weight.data *= 20  # some predictions are now confident
    with trainer.random_state.activate():
        noise = torch.rand(2, 16, 1, 28, 28) / 10  # breaks ties in max pooling
    torch.manual_seed(0)  # for tests that call `method.step` directly
    trainer.prepare_step(0)
    clean = trainer.get_batch()
    batch = Batch(clean.source + noise[0], clean.labels, clean.target + noise[1], torch.tensor(0.6))
    return trainer, batch


@parametrize_cases
def test_step_matches_the_reference_implementation(demo, case):
    trainer, batch = create_trainer_and_batch(demo, CASES[case])
    reference, before = ReferenceMethod(trainer.method), clone_parameters(trainer.method)
    for step in range(2):
        torch.manual_seed(step)
        trainer.method.step(batch, trainer.optimizer)
        torch.manual_seed(step)
        getattr(reference, f"step_{trainer.config.method.replace('-', '_')}")(batch)
        if step == 0 and "tau" in CASES[case]:
            assert 0 < reference.confident_count < 16
    expected = clone_parameters(reference.method)
    for name, weight in clone_parameters(trainer.method).items():
        update_norm = (expected[name] - before[name]).norm()
        assert (weight - expected[name]).norm() < 0.005 * update_norm, name


@pytest.mark.parametrize("transform", ["rotation", "flip"])
def test_distorted_view_transforms_cropped_maps_like_its_images(transform):
    torch.manual_seed(0)
    y, x = torch.meshgrid(torch.arange(28.0), torch.arange(28.0), indexing="ij")
    blobs = (-((x - 12) ** 2 + (y - 15) ** 2) / 6).exp().expand(50, 1, 28, 28)
    view = DistortedView(VIEWS[transform](blobs), 0.8, margin=6)
    center = (..., slice(6, -6), slice(6, -6))
    assert (view.images - blobs).abs().amax((1, 2, 3)).median() > 0.5
    torch.testing.assert_close(
        view.transform_maps(blobs[center]), view.images[center], atol=0.02, rtol=0
    )


@pytest.mark.parametrize("backbone", ["lenet", "lenet-bn"])
def test_closed_form_grad_cam_matches_autograd(demo, backbone):
    trainer, batch = create_trainer_and_batch(demo, UARN, backbone=backbone)
    network = trainer.method.network
    maps = network.maps(batch.target)
    expected = ReferenceMethod(trainer.method).compute_grad_cam(maps.movedim(3, 1))
    assert expected.max() > 0.01
    torch.testing.assert_close(
        network.class_maps(maps, network.embed(network.pool(maps))), expected
    )


@pytest.mark.parametrize(
    ("games", "expected"),
    [
        ("triple", ["discriminator", "attention network", "discriminator", *["attention"] * 2]),
        ("joint", ["attention discriminator network"]),
    ],
)
def test_each_htan_update_changes_only_its_own_modules(demo, games, expected):
    trainer, batch = create_trainer_and_batch(demo, HTAN, games=games)
    trainer.method.step(batch, trainer.optimizer)  # momentum must not change other modules
    updated_modules = []

    def update(*moves):
        before = clone_parameters(trainer.method)
        trainer.optimizer(*moves)
        changed = [
            name
            for name, weight in clone_parameters(trainer.method).items()
            if not weight.equal(before[name])
        ]
        updated_modules.append(" ".join(sorted({name.split(".")[0] for name in changed})))

    trainer.method.step(batch, update)
    assert updated_modules == expected


class OperatorRecorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function.__name__.split(".")[0], getattr(result, "shape", None)))
        return result


@parametrize_cases
def test_step_has_static_shapes_and_never_synchronizes(demo, case):
    trainer, batch = create_trainer_and_batch(demo, CASES[case])
    traces = []
    for images in (batch.target, batch.source.flip(2)):
        with OperatorRecorder() as recorder:
            trainer.method.step(replace(batch, target=images), trainer.optimizer)
        traces.append(recorder.calls)
    assert traces[0] == traces[1]
    assert not {name for name, _ in traces[0]} & {"_local_scalar_dense", "nonzero", "equal"}


@parametrize_cases
def test_step_accepts_hyperparameters_as_tensors(demo, case):
    results = []
    for as_tensors in (False, True):
        trainer, batch = create_trainer_and_batch(demo, CASES[case])
        if as_tensors:
            tensors = {
                name: torch.tensor(value)
                for name, value in CASES[case].items()
                if type(value) in (int, float)
            }
            trainer.method.settings = replace(trainer.settings, **tensors)
        trainer.method.step(batch, trainer.optimizer)
        results.append(clone_parameters(trainer.method))
    torch.testing.assert_close(*results)


def test_mask_rate_and_purity_match_equations_11_and_12(demo):
    trainer, _ = create_trainer_and_batch(demo, UARN, tau=0.7)
    probabilities = torch.tensor([[0.9, 0.1], [0.2, 0.8], [0.75, 0.25], [0.6, 0.4]])
    scores = trainer.method.diagnose(probabilities, torch.tensor([0, 1, 1, 0]))
    assert scores == {"mask_rate": 3 / 4, "purity": 2 / 3}
