"""Load a trained bundle as a callable that segments files and in-memory images."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..bundle.files import load_predictor
from ..data.labels.schema import normalize_name
from ..engine.inference.predictor import Predictor
from ..engine.inference.quality_checks import run_quality_checks
from ..errors import InputError
from ..io import combine_channels
from .model_inputs import ArrayLayout, convert_input


@dataclass(frozen=True)
class Segmentation:
    """The result of calling a :class:`Model`.

    Attributes:
        mask: label codes or instance ids, with the type, axis order and geometry of the input.
        volumes: the size of each foreground class by name, in ``volume_unit``.
        volume_unit: ``"ml"`` for a volume and ``"px"`` for a 2D image.
        instance_count: the number of objects, or ``None`` if the model does not separate instances.
        confidence: the Dice score that the model's own probabilities predict, from 0 to 1.
        quality_flags: one sentence for each way in which the image or mask differs from the training data.
    """

    mask: Any
    volumes: dict[str, float]
    volume_unit: str
    instance_count: int | None
    confidence: float
    quality_flags: list[str]


class Model:
    """A trained model with its preprocessing and postprocessing. Create one with :func:`load_model`.

    Attributes:
        plan: the bundle's ``plan.json``.
        label_codes: the mask value of each class by name.
        channel_names: the input channels in order; empty if the training data did not name them.
    """

    def __init__(self, predictor: Predictor) -> None:
        self._predictor, self.plan = predictor, predictor.plan
        self.label_codes = dict(zip(self.plan.classes.names, self.plan.classes.output_codes.tolist(), strict=True))
        self.channel_names = self.plan.channel_names

    def __call__(
        self,
        image: Any,
        *,
        spacing: Sequence[float] | None = None,
        orientation: str | None = None,
        affine: Any = None,
        channel_axis: int | None = None,
    ) -> Segmentation:
        """Segment one image, which is not modified.

        Args:
            image: a path, a SimpleITK or nibabel image, a ``MetaTensor``, or a NumPy array or tensor. Channels may
                also be given as a list of these in the model's order, or as a mapping from channel name to image;
                the mask then matches the model's first channel. A 2D array is ``(rows, columns)``, and a 2D
                ``MetaTensor`` is ``(columns, rows)``, as MONAI's ``LoadImage`` returns it.
            spacing: for a 3D array, the millimeters between voxels along each spatial axis, in the array's order.
            orientation: with ``spacing``, the anatomical direction in which each array index increases, as nibabel's
                axis codes. The default is ``"RAS"``, which adds a quality flag. An axial DICOM series stacked as
                ``(slices, rows, columns)`` from foot to head is ``"SPL"``.
            affine: instead of ``spacing``, the 4 x 4 matrix from array indices to RAS millimeters.
            channel_axis: the channel axis of an array or tensor. Needed only if its shape is ambiguous.

        Raises:
            InputError: the image does not suit the model, or its geometry or axis order is undetermined.
        """
        layout = ArrayLayout(spacing, orientation, affine, channel_axis)
        inputs = [convert_input(channel, self.plan, layout) for channel in self._list_channels(image)]
        scan = combine_channels([converted.scan for converted in inputs])
        if isinstance(image, Mapping):
            scan = replace(scan, channel_names=self.channel_names)
        prediction = self._predictor(scan)
        voxel_volume = 1 if scan.is_2d else scan.voxel_size / 1000
        return Segmentation(
            mask=inputs[0].convert_mask(prediction.mask),
            volumes={name: count * voxel_volume for name, count in prediction.region_sizes.items()},
            volume_unit="px" if scan.is_2d else "ml",
            instance_count=prediction.plan.task.count_instances(prediction.labels),
            confidence=prediction.confidence,
            quality_flags=run_quality_checks(prediction),
        )

    def _list_channels(self, image: Any) -> list[Any]:
        """Return the separately given channels in the model's order, or a list with the single image."""
        if isinstance(image, Mapping):
            if not self.channel_names:
                raise InputError("The model's channels have no names. Pass the image itself, or a list of channels.")
            expected_names = [normalize_name(name) for name in self.channel_names]
            given_names = [normalize_name(str(name)) for name in image]
            if sorted(given_names) != sorted(expected_names) or len(set(expected_names)) < len(expected_names):
                raise InputError(
                    f"Received the channels {list(image)}, but the model takes {list(self.channel_names)}."
                )
            images = dict(zip(given_names, image.values(), strict=True))
            return [images[name] for name in expected_names]
        if not isinstance(image, list | tuple):
            return [image]
        if len(image) != self.plan.channels:
            raise InputError(
                f"Received a list of {len(image)} images, but a list holds the channels of one image, and the model "
                f"takes {self.plan.channels}. Call the model once for each image."
            )
        return list(image)


def load_model(bundle: str | Path, device: str = "auto") -> Model:
    """Load a trained model. Only the plan and the weights are read: no config or code of the bundle runs.

    Args:
        bundle: a name from ``leanseg list``, or a trained bundle's directory or zip.
        device: ``auto``, ``cpu``, ``cuda`` or ``cuda:N``.
    """
    return Model(load_predictor(bundle, device))
