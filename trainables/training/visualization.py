"""The data for a trained model's figures, computed on the worker that has the images."""

import torch
from safetensors.torch import save

from trainables.data.splits import DataSplits, Images, sample_indices
from trainables.training.trainer import Trainer

EMBEDDING_IMAGE_COUNT = 400  # per domain
ATTENTION_IMAGE_COUNT = 8


def _select_target_images(data: DataSplits) -> Images:
    labeled = data.test or data.validation
    return labeled.images if labeled else data.sample_target_images()


@torch.no_grad()
def collect_visualization_data(trainer: Trainer) -> bytes:
    """Return features, predictions and attention maps in safetensors format.

    Target images come from the test set, else the validation set, else the training set.
    """
    model, data = trainer.model, trainer.inputs
    source = data.source[sample_indices(len(data.source), EMBEDDING_IMAGE_COUNT)]
    labeled, images = data.test or data.validation, _select_target_images(data)
    probabilities, features = model.predict(images)
    indices = sample_indices(len(images), EMBEDDING_IMAGE_COUNT)
    tensors = {
        "source_features": model.predict(source.images)[1].half(),
        "source_labels": torch.tensor(source.labels),
        "target_features": features[indices].half(),
        "target_rows": torch.tensor(indices),
        "predicted": probabilities.argmax(1),
    }
    if labeled:
        tensors["test_labels" if data.test else "validation_labels"] = torch.tensor(labeled.labels)
    indices = sample_indices(len(images), ATTENTION_IMAGE_COUNT)
    tensors["top_two"] = probabilities[indices].topk(2).indices
    tensors["margin"] = torch.tensor([model.method.network.margin / model.settings.image_size])
    shown_images = _select_target_images(trainer.data)[indices]  # never cached features
    inputs = torch.cat(list(model.iterate_input_batches(shown_images)))
    for row, (title, (row_images, maps)) in enumerate(model.method.explain(inputs).items()):
        tensors[f"shown {row} {title}"] = (255 * row_images).round().clamp(0, 255).byte()
        tensors[f"maps {row} {title}"] = maps.float()
    return save({name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()})
