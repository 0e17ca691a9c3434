"""ImageNet weights for a network's ResNet encoder: from the package, the Hugging Face Hub or a file."""

import os
from pathlib import Path

import torch
from torch import nn

from ..errors import InputError, logger
from .resnet import ResNetEncoder

SHIPPED_WEIGHTS = Path(__file__).with_name("pretrained") / "resnet18_a1_in1k_221.safetensors"
SHIPPED_BLOCKS = (2, 2, 1)


def load_imagenet(network: nn.Module, source: str) -> bool:
    """Load pretrained weights into the ResNet encoder of ``network``.

    Args:
        network: a module that contains a ``ResNetEncoder``.
        source: a file, a Hub repository such as ``timm/resnet18.a1_in1k``, or ``auto``. ``auto`` reads the shipped
            weights if they cover the encoder, and otherwise downloads timm's weights for its architecture.

    Returns:
        Whether weights were loaded. False only for ``auto`` with a network that has no ResNet encoder.

    Raises:
        InputError: the weights cannot be read or do not match the encoder.
    """
    encoder = next((module for module in network.modules() if isinstance(module, ResNetEncoder)), None)
    if encoder is None:
        if source == "auto":
            return False
        raise InputError("'pretrained' needs a network with a ResNet encoder, such as ResUNet or DeepLabV3Plus.")
    if source == "auto":
        source = str(SHIPPED_WEIGHTS) if _is_covered_by_shipped_weights(encoder) else f"timm/{encoder.kind}.a1_in1k"
    try:
        weights = _read_weights(source)
    except Exception as error:
        cause = (str(error) or type(error).__name__).splitlines()[0]
        raise InputError(
            f"Cannot load the pretrained encoder '{source}' ({cause}). Set 'pretrained' to a local file, or to false "
            "to start from random weights."
        ) from error
    state = encoder.state_dict()
    if "conv1.weight" in weights and (num_channels := encoder.conv1.in_channels) != 3:
        summed_kernel = weights["conv1.weight"].float().sum(1, keepdim=True)
        weights["conv1.weight"] = summed_kernel.repeat(1, num_channels, 1, 1) / num_channels
    for key, value in state.items():
        if not key.endswith("num_batches_tracked") and (key not in weights or weights[key].shape != value.shape):
            raise InputError(f"{source}: has no '{key}' of shape {tuple(value.shape)}, which {encoder.kind} needs.")
    encoder.load_state_dict({key: weights.get(key, value) for key, value in state.items()})
    return True


def is_local_file(source: str) -> bool:
    """Return whether ``source`` is a path and not a Hub repository, so that a mistyped path is not sent to the Hub."""
    path = Path(source).expanduser()
    return len(path.parts) > 2 or path.is_file() or path.suffix in (".pt", ".pth", ".bin", ".safetensors")


def _is_covered_by_shipped_weights(encoder: ResNetEncoder) -> bool:
    return (
        encoder.kind == "resnet18"
        and len(encoder.blocks) <= len(SHIPPED_BLOCKS)
        and all(count <= shipped for count, shipped in zip(encoder.blocks, SHIPPED_BLOCKS, strict=False))
    )


def _read_weights(source: str) -> dict[str, torch.Tensor]:
    """Read a state dict from a file or a Hub repository. The Hub is contacted only on a cache miss."""
    from safetensors.torch import load_file

    path = Path(source).expanduser()
    if is_local_file(source):
        return load_file(path) if path.suffix == ".safetensors" else dict(torch.load(path, "cpu", weights_only=True))
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download, try_to_load_from_cache

    cached_path = try_to_load_from_cache(source, "model.safetensors")
    if not isinstance(cached_path, str):
        logger.info(f"Downloading the ImageNet encoder {source} from huggingface.co. It is cached for later runs.")
        cached_path = hf_hub_download(source, "model.safetensors")
    return load_file(cached_path)
