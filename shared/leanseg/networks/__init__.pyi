from .blocks import get_encoder_parameters
from .build import build_network, describe_network
from .convcaps import ConvCaps
from .deeplab import DeepLabV3Plus
from .domains import ProjectionHead
from .ema import ExponentialMovingAverage
from .fusion import FusionNet
from .paired import ABDOCS, C2FCN, C2FCNPlus, SiamFCN
from .registry import register_network
from .stock import BasicUNet
from .unet import ResUNet, UNet
from .vessel import SimpleFCN, TwoHeads, VesselUNet

__all__ = [
    "ABDOCS",
    "C2FCN",
    "BasicUNet",
    "C2FCNPlus",
    "ConvCaps",
    "DeepLabV3Plus",
    "ExponentialMovingAverage",
    "FusionNet",
    "ProjectionHead",
    "ResUNet",
    "SiamFCN",
    "SimpleFCN",
    "TwoHeads",
    "UNet",
    "VesselUNet",
    "build_network",
    "describe_network",
    "get_encoder_parameters",
    "register_network",
]
