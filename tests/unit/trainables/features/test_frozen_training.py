"""The methods on cached features."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load
from support.frozen import EXTENSIONS, create_frozen_config, create_splits
from support.training import CPU, clone_parameters

from trainables.config import Config, RunOptions
from trainables.data.splits import LabeledImages
from trainables.errors import UserError
from trainables.models.predictor import Predictor
from trainables.training.loop import train
from trainables.training.trainer import Trainer

SHARED_LOSSES = {"cls", "adv", "pc", "mcc", "me", "nc"}


@pytest.fixture
def data():
    return create_splits()


@pytest.mark.parametrize(
    ("method", "overrides", "losses"),
    [
        *(
            ("uarn", {"transform": name}, {"p", "ac", "as"})
            for name in ("rotation", "flip", "scale")
        ),
        ("htan", {}, {"bg", "orth"}),
        ("htan", {"games": "joint", "order": 0}, {"bg", "orth"}),
        ("dann", {}, set()),
    ],
)
def test_every_loss_is_active_and_every_parameter_trains(data, method, overrides, losses):
    config = create_frozen_config(method, weight_decay=0, temperature=1, **EXTENSIONS | overrides)
    trainer = Trainer(config, data, CPU)
    initial = clone_parameters(trainer.method)
    values = trainer.train_until(3)
    assert {name for name, loss in values.items() if 0 < loss < 100} == SHARED_LOSSES | losses
    parameters = trainer.method.named_parameters()
    assert [name for name, parameter in parameters if parameter.equal(initial[name])] == []


@pytest.mark.parametrize("method", ["uarn", "htan"])
def test_saved_model_gives_the_same_probabilities_from_images(data, method):
    config = create_frozen_config(method, precision="float32", temperature=0.5, **EXTENSIONS)
    trainer = Trainer(config, data, CPU)
    trainer.train_until(9)
    expected, _ = trainer.model.predict(trainer.inputs.target)
    trainer.model.load_frozen_backbone(data)
    restored = Predictor(config, data.channels, len(data.classes), CPU)
    restored.method.load_state_dict(load(trainer.model.serialize_weights()))
    torch.testing.assert_close(restored.predict(data.target)[0], expected, atol=2e-2, rtol=0)


def test_class_map_mean_is_proportional_to_the_logit(data):
    trainer = Trainer(create_frozen_config(lr=0.05), data, CPU)
    trainer.train_until(5)
    network = trainer.method.network
    maps = network.maps(trainer.get_batch().target)
    signed_maps = network.class_maps(maps, None) - network.class_maps(-maps, None)
    logits = network.classify(network.embed(maps))
    similarities = torch.cosine_similarity(signed_maps.mean((2, 3)), logits)
    torch.testing.assert_close(similarities, torch.ones(8))


def test_restored_state_continues_identically(data):
    first, second = (Trainer(create_frozen_config("htan", **EXTENSIONS), data, CPU) for _ in "12")
    first.train_until(4)
    second.load_state_dict({name: tensor.clone() for name, tensor in first.state_dict().items()})
    assert first.train_until(9) == second.train_until(9)


def test_source_only_does_not_depend_on_the_target(data):
    config, options = create_frozen_config("source-only"), RunOptions(return_weights=True)
    other = replace(data, target=data.target[:5])
    assert len({list(train(config, splits, options))[-1].weights for splits in (data, other)}) == 1


def test_target_labels_do_not_affect_the_weights(data):
    config, options = create_frozen_config(**EXTENSIONS), RunOptions(return_weights=True)
    wrong = LabeledImages(data.validation.images, np.roll(data.validation.labels, 1))
    other = replace(data, validation=wrong)
    assert len({list(train(config, splits, options))[-1].weights for splits in (data, other)}) == 1


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"recipe": "frozen", "flip": True}, "flip=true needs a backbone pass in each step"),
        ({"recipe": "frozen", "trainable_blocks": 2}, "trainable_blocks=2 needs a backbone pass"),
        ({"recipe": "frozen", "backbone": "lenet"}, "needs a timm backbone, not 'lenet'"),
        ({"centering": 1}, "centering applies to --recipe frozen"),
        ({"trainable_blocks": 1}, "trainable_blocks needs a timm backbone"),
    ],
)
def test_setting_that_the_recipe_would_ignore_is_rejected(overrides, message):
    with pytest.raises(UserError, match=message):
        Predictor(Config.parse({"method": "uarn"} | overrides), 1, 3, CPU)
