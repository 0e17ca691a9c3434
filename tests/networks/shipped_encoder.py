"""Write the shipped encoder weights from timm's checkpoint: ``python -m tests.networks.shipped_encoder``."""

from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save

from leanseg.networks.imagenet import SHIPPED_BLOCKS, SHIPPED_WEIGHTS
from leanseg.networks.resnet import ResNetEncoder


def serialize_shipped_encoder():
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    state = ResNetEncoder(3, blocks=SHIPPED_BLOCKS).state_dict()
    return save({key: weights[key].half() for key, value in state.items() if value.is_floating_point()})


if __name__ == "__main__":
    SHIPPED_WEIGHTS.write_bytes(serialize_shipped_encoder())
