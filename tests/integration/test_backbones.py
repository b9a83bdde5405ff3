"""Full-size timm models as backbones."""

import re

import pytest
import timm
import torch
from safetensors.torch import save_file
from support.training import CPU, clone_parameters, shrink_splits

from trainables.config import Config
from trainables.errors import UserError
from trainables.models.predictor import Predictor
from trainables.training.trainer import Trainer

PHOTOS = {"recipe": "photos", "weights": "none", "image_size": 64, "batch_size": 4, "steps": 2}
UARN_LOSSES = {"cls", "p", "adv", "ac", "as"}


def create_network(**overrides):
    config = Config.parse({"method": "uarn", "precision": "float32"} | PHOTOS | overrides)
    network = Predictor(config, 3, 5, CPU).method.network.eval()
    network.load_initial_weights()
    return network


@pytest.mark.parametrize(
    ("backbone", "bottleneck"),
    [("resnet18", 0), ("resnet50", 256), ("mobilenetv3_small_050", 8), ("convnext_atto", 8)],
)
def test_class_map_mean_equals_the_logit(backbone, bottleneck):
    network = create_network(backbone=backbone, bottleneck=bottleneck)
    maps = torch.randn_like(network.maps(torch.rand(3, 3, 64, 64)))
    cells = maps.view(3, 4, -1).unbind(1)
    cell_logits = torch.stack(
        [network.classify(network.embed(cell[:, None, None])) for cell in cells], 2
    )
    bias = network.classify(network.embed(0 * maps))[:, :, None]
    expected = (cell_logits - bias).relu()
    torch.testing.assert_close(network.class_maps(maps, None).flatten(2), expected)
    torch.testing.assert_close(cell_logits.mean(2), network.classify(network.embed(maps)))


@pytest.mark.parametrize(
    "backbone", ["resnet18", "mobilenetv3_small_050", "convnext_atto", "test_vit"]
)
@pytest.mark.parametrize(
    ("overrides", "expected_losses"),
    [
        ({"method": "uarn", "tau": 0}, UARN_LOSSES),
        ({"method": "uarn", "tau": 0, "transform": "scale"}, UARN_LOSSES),
        ({"method": "htan"}, {"cls", "adv", "bg", "orth"}),
    ],
)
def test_methods_train_timm_backbones(demo, backbone, overrides, expected_losses):
    # Without weight decay, only a gradient can change a parameter.
    settings = {"backbone": backbone, "erase": 0.5, "augment": 1, "weight_decay": 0}
    trainer = Trainer(Config.parse(PHOTOS | settings | overrides), shrink_splits(demo), CPU)
    initial = clone_parameters(trainer.method)
    losses = trainer.train_until(2)
    assert {name for name, loss in losses.items() if 0 < loss < float("inf")} == expected_losses
    updated = {
        name
        for name, parameter in trainer.method.named_parameters()
        if not parameter.equal(initial[name])
    }
    stem_name = next(name for name in initial if name.startswith("network.trunk."))
    assert {stem_name, "network.bottleneck.weight", "network.classifier.weight"} <= updated
    assert "val_accuracy" in trainer.evaluate(include_label_free=False).scores


@pytest.mark.parametrize(
    ("backbone", "image_size", "grid_size"),
    [
        ("test_vit", 160, 10),  # a class token
        ("test_vit2", 160, 10),  # average pooling, with a register token
        ("test_vit3", 160, 10),  # attention pooling
        ("mixer_s32_224", 224, 7),
        ("swin_tiny_patch4_window7_224", 224, 7),  # channels last
    ],
)
def test_transformer_maps_average_to_the_pooled_output(backbone, image_size, grid_size):
    network = create_network(backbone=backbone, image_size=image_size)
    images = torch.rand(1, 3, image_size, image_size)
    maps, expected = network.maps(images), network.trunk(network.normalize_images(images))
    assert maps.shape == (1, grid_size, grid_size, network.depth)
    torch.testing.assert_close(maps.mean((1, 2)), expected, atol=1e-4, rtol=1e-4)
    assert network.maps(torch.rand(1, 3, 50, 50)).shape[3] == network.depth


def test_token_grid_follows_the_image_layout():
    network, images = create_network(backbone="test_vit"), torch.zeros(2, 3, 64, 64)
    images[1, :, 16:32, 48:] = 1
    original, changed = network.maps(images)
    assert divmod((changed - original).norm(dim=2).argmax().item(), 4) == (1, 3)


@pytest.mark.parametrize(
    ("backbone", "trainable_blocks", "expected"),
    [
        ("test_vit", 0, set()),
        ("test_vit", 2, {"blocks.4", "blocks.5", "norm"}),
        ("resnet18", 1, {"layer4.1"}),
    ],
)
def test_only_the_last_blocks_are_fine_tuned(demo, backbone, trainable_blocks, expected):
    settings = {"backbone": backbone, "trainable_blocks": trainable_blocks, "optimizer": "adamw"}
    trainer = Trainer(Config.parse(PHOTOS | settings | {"method": "htan"}), demo, CPU)
    trunk = trainer.method.network.trunk
    initial = {name: tensor.clone() for name, tensor in trunk.state_dict().items()}
    trainer.train_until(2)
    changed = [
        name for name, tensor in trunk.state_dict().items() if not tensor.equal(initial[name])
    ]
    assert {re.match(r"\w+(\.\d+)?", name)[0] for name in changed} == expected


def test_local_weights_reproduce_timm_feature_maps_and_preprocessing():
    timm_model = timm.create_model("resnet18.tv_in1k").eval()
    save_file(timm_model.state_dict(), "w.safetensors")
    images = torch.rand(2, 3, 64, 64)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
    expected = timm_model.forward_features((images - mean) / std).movedim(1, 3)
    actual = create_network(backbone="resnet18", weights="w.safetensors").maps(images)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
    with pytest.raises(UserError, match=r"does not match resnet34\. .*: layer1"):
        create_network(backbone="resnet34", weights="w.safetensors")


def test_resnet18_loads_torchvision_imagenet_weights():
    try:
        stem_weight = create_network(backbone="resnet18", weights="pretrained").trunk.conv1.weight
    except UserError as error:
        pytest.skip(str(error))
    assert stem_weight[0, 0, 0, :2].tolist() == pytest.approx([-0.0104, -0.0061], abs=1e-4)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("backbone=resnet81", "is not a backbone. Did you mean 'resnet18'?"),
        ("backbone=resnet18.nothing", "Invalid pretrained tag"),
        ("backbone=pit_ti_224 batch_size=2", "or one grid of tokens"),
        ("backbone=efficientvim_m1 image_size=64", "does not return one feature map"),
        ("backbone=my/net.safetensors", "set both backbone=NAME and weights=FILE"),
        ("backbone=resnet18 weights=net.pth", "Other formats are pickles"),
        ("backbone=resnet18 weights=net.safetensors", "net.safetensors does not exist"),
        ("image_size=1024", "lenet requires an image_size of at most 256, not 1024"),
        ("backbone=vgg11 image_size=20", "training fails with these settings"),
        ("backbone=resnet18 image_size=512 batch_size=4096", "GiB of memory"),
    ],
)
def test_search_rejects_an_invalid_backbone_before_the_first_trial(
    run_cli_expecting_error, tmp_path, settings, message
):
    defaults = [] if "weights=" in settings else ["weights=none"]
    options = [f"--set={setting}" for setting in (*defaults, *settings.split())]
    assert message in run_cli_expecting_error("uarn", *options)
    assert not (tmp_path / "studies").exists()
