"""The initial weights of a timm backbone: downloaded from huggingface.co, or a local file."""

import logging
from pathlib import Path

import huggingface_hub
import timm
from huggingface_hub.errors import LocalEntryNotFoundError

from trainables.errors import UserError

# The papers use torchvision's weights, and timm's defaults come from another training recipe.
PAPER_MODEL_NAMES = {"resnet18": "resnet18.tv_in1k", "resnet50": "resnet50.tv_in1k"}


def _download_weights(repository: str) -> str:
    """Return the path of the repository's weights, which are downloaded unless they are cached."""
    try:
        return huggingface_hub.hf_hub_download(
            repository, "model.safetensors", local_files_only=True
        )
    except LocalEntryNotFoundError:
        logging.getLogger("huggingface_hub").setLevel(logging.ERROR)
    try:
        return huggingface_hub.hf_hub_download(repository, "model.safetensors")
    except Exception as error:  # from huggingface_hub or from its HTTP library
        raise UserError(
            f"cannot download {repository} from huggingface.co ({type(error).__name__}). "
            "Download its model.safetensors on another machine, and add --set weights=FILE."
        ) from None


def resolve_weights_file(backbone: str, weights: str) -> str:
    """Return a local file for the `weights` setting, which is `pretrained` or a path."""
    if weights != "pretrained":
        if not Path(weights).is_file():
            raise UserError(f"weights: {weights} does not exist.")
        return weights
    pretrained_config = timm.models.get_pretrained_cfg(PAPER_MODEL_NAMES.get(backbone, backbone))
    if not (pretrained_config and pretrained_config.hf_hub_id):
        raise UserError(f"timm has no weights for {backbone}. Add --set weights=FILE.")
    return _download_weights(pretrained_config.hf_hub_id)
