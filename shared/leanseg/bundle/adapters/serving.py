"""The reader, network and predictor as MONAI components, for MONAI Label and other pipelines."""

from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai.config import KeysCollection
from monai.data import MetaTensor
from monai.inferers import Inferer
from monai.transforms import MapTransform
from torch import nn

from ...data.discovery.datalist import read_json
from ...errors import InputError, logger
from ...io import read_image
from ...networks import build_network
from ..config.location import get_bundle_directory
from ..files import METADATA, WEIGHTS, load_plan, load_plan_and_network
from .meta_tensors import convert_to_meta_tensor, convert_to_monai_order, convert_to_scan
from .monai_label.viewer_grid import get_ignored_orientation
from .pipeline import Pipeline, PipelinePredictor


class LoadScand(MapTransform):
    """Read each key's path with leanseg's readers into a ``MetaTensor`` and a ``<key>_meta_dict``.

    The tensor is ``(channels, i, j, k)`` for a volume and ``(channels, columns, rows)`` for a 2D image.
    """

    def __init__(self, keys: KeysCollection, allow_missing_keys: bool = False) -> None:
        super().__init__(keys, allow_missing_keys)  # config validation reads this signature, not that of __new__

    def __call__(self, data: Mapping[Hashable, Any]) -> dict[Hashable, Any]:
        result = dict(data)
        is_monai_label_request = "image_path" in data
        for key in self.key_iterator(result):
            scan = read_image(result[key])
            exif_orientation = get_ignored_orientation(scan.path) if is_monai_label_request and scan.is_2d else 1
            result[key] = image = convert_to_meta_tensor(scan, exif_orientation)
            result[f"{key}_meta_dict"] = image.meta | {"affine": image.meta["original_affine"]}
            if scan.is_2d and not result.get("result_extension"):  # MONAI Label would write a JPEG's mask as a JPEG
                result["result_extension"] = ".png"
        return result


class PlanInferer(Inferer):
    """Normalize, resample and segment one image as the bundle's plan specifies.

    Args:
        bundle_root: the bundle directory.
        metadata: the config's ``@_meta_``, which identifies the bundle if ``bundle_root`` is not set.
        pipeline: stock components to apply in addition.
    """

    def __init__(
        self, bundle_root: str | Path | None = None, metadata: Any = None, pipeline: Pipeline | None = None
    ) -> None:
        self.bundle_root, self._metadata, self.pipeline = bundle_root, metadata, pipeline or Pipeline()

    def __call__(self, inputs: MetaTensor, network: nn.Module, *_: Any, **__: Any) -> torch.Tensor:
        """Return the uint8 class indices, ``(1, *spatial)``, for a batch of one image from :class:`LoadScand`.

        All instances have the index 1, with a gap of one pixel between those that touch.
        """
        if len(inputs) != 1:
            raise ValueError(f"PlanInferer takes a batch of 1 image, but received {len(inputs)}.")
        image = inputs[0]
        plan = load_plan(get_bundle_directory(self.bundle_root, self._metadata))  # retraining may have replaced it
        scan = convert_to_scan(image)
        labels = PipelinePredictor(plan, network, inputs.device, self.pipeline)(scan).labels
        labels = plan.task.convert_to_separated_indices(labels)
        mask = convert_to_monai_order(labels[None], scan.is_2d, image.meta.get("exif_orientation", 1))
        return torch.from_numpy(np.array(mask, np.uint8, order="C"))


def load_network(bundle_root: str | Path | None = None, metadata: Any = None) -> nn.Module:
    """Return a config's ``network_def`` with its weights, so that a non-strict loader cannot leave it untrained.

    MONAI's ``load``, ``ckpt_export`` and ``verify_net_in_out`` do not tell a config its directory, and load the weights
    themselves. For them, and for a bundle without weights, the result is the untrained network of the metadata.

    Args:
        bundle_root: the bundle directory.
        metadata: the config's ``@_meta_``, which identifies the bundle if ``bundle_root`` is not set.
    """
    root = find_bundle_directory(bundle_root, metadata)
    if root and (root / WEIGHTS).is_file():
        return load_plan_and_network(root)[1]
    if root:
        logger.warning(f"{root}: this bundle has no trained weights, so its network is untrained and cannot predict.")
    else:
        logger.info(f"bundle_root is not set, so network_def is untrained until the caller loads {WEIGHTS}.")
    data_format = (read_json(root / METADATA) if root else metadata)["network_data_format"]
    if not data_format.get("architecture"):
        raise InputError(f"{METADATA} names no architecture. Set bundle_root to the directory of a trained bundle.")
    image, pred = data_format["inputs"]["image"], data_format["outputs"]["pred"]
    spatial_dims = len(image["spatial_shape"])
    return build_network(data_format["architecture"], spatial_dims, image["num_channels"], pred["num_channels"]).eval()


def find_bundle_directory(bundle_root: str | Path | None, metadata: Any) -> Path | None:
    """Return the bundle directory, or ``None`` if only ``metadata`` is known of the bundle."""
    try:
        return get_bundle_directory(bundle_root, metadata)
    except InputError:
        if not metadata:
            raise
        return None
