"""The plan: everything that prediction needs besides the weights, stored as JSON."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    model_validator,
)

from ...errors import InputError
from ...transforms.intensity import INTENSITY_NORMALIZATIONS, IntensityNormalization
from ...transforms.orientation import Plane
from ..discovery.datalist import read_json
from ..labels.schema import LabelSchema
from .task import InstanceTask, RegionTask, VesselTask

PLAN_FORMAT = 2


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class ComponentConfig(_FrozenModel):
    """A network or intensity normalization, given by its name and its JSON arguments."""

    name: str
    args: dict[str, Any] = Field(default_factory=dict)


class Postprocessing(_FrozenModel):
    """The conversion of probabilities to a mask. Lengths and areas are in pixels of the target grid.

    Attributes:
        keep_largest: the indices of the classes of which only the largest connected component is kept.
        threshold: for two classes, the minimum probability of a foreground pixel.
        smallest_object: the minimum instance size; smaller instances are removed.
        margin: the radius by which instances are eroded in training and dilated in prediction.
        opening: the side of the square for a morphological opening of the instance mask.
        block_averaging: whether probabilities on a grid that is twice as fine as the scan's are averaged in blocks.
    """

    keep_largest: tuple[PositiveInt, ...] = ()
    threshold: float = Field(default=0.5, gt=0, lt=1)
    smallest_object: float = Field(default=0, ge=0)
    margin: int = Field(default=0, ge=0, le=32)
    opening: int = Field(default=0, ge=0, le=64)
    block_averaging: bool = False


class TrainingSetStats(_FrozenModel):
    """Statistics of the training cases, which the quality checks compare new scans with.

    Attributes:
        profile: the minimum and maximum of each decile of the normalized intensities.
        width: the range of the image width on the target grid, in pixels.
        sizes: the size range of each region, in milliliters or in percent of a 2D image. It is (0, 0) if no
            training label has the whole region.
        confidence: the model's median confidence on its validation or training cases.
    """

    profile: tuple[tuple[float, float], ...] = Field(min_length=9, max_length=9)
    width: tuple[float, float]
    sizes: tuple[tuple[float, float], ...]
    confidence: float


class Plan(_FrozenModel):
    """A model's preprocessing, network and postprocessing. ``docs/plan.md`` explains each field."""

    format_version: Annotated[int, AfterValidator(lambda _: PLAN_FORMAT)] = PLAN_FORMAT
    classes: LabelSchema
    modality: str | None = None
    pictures: bool
    channels: PositiveInt
    channel_names: tuple[str, ...] = ()
    colour: Literal["none", "rgb", "grey", "green"] = "none"
    plane: Plane | Literal["acquired"] = "axial"
    spacing_mm: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    picture_scale: PositiveFloat | None = None
    field_pixels: PositiveFloat | None = None
    field_of_view: bool = False
    context: int = Field(default=0, ge=0, le=8)
    patch: tuple[Annotated[int, Field(ge=8, le=4096)], ...] = Field(min_length=2, max_length=3)
    intensity: ComponentConfig
    network: ComponentConfig | None = None
    overlap: float | None = Field(default=None, ge=0, le=0.9)
    mirroring: bool = True
    flip_average: bool = False
    postprocessing: Postprocessing = Postprocessing()
    protocol: Literal["regions", "vessels"] = "regions"
    reference: TrainingSetStats | None = None

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if not ((self.picture_scale or self.field_pixels) if self.pictures else self.spacing_mm):
            raise ValueError("volumes need spacing_mm, and 2D images need picture_scale or field_pixels")
        if any(index >= len(self.classes) for index in self.postprocessing.keep_largest):
            raise ValueError("keep_largest names a class that does not exist")
        if self.reference and len(self.reference.sizes) != len(self.classes.get_regions()):
            raise ValueError("reference needs the sizes of every class")
        if len(self.channel_names) not in (0, self.channels):
            raise ValueError(f"channel_names has {len(self.channel_names)} names, but channels is {self.channels}")
        try:
            self.build_normalization()
        except (KeyError, TypeError) as error:
            raise ValueError(
                f"intensity must be one of {', '.join(INTENSITY_NORMALIZATIONS)} with its arguments"
            ) from error
        return self

    @property
    def task(self) -> RegionTask:
        """The behavior that differs between regions, instances and vessels."""
        task_type = InstanceTask if self.classes.instances else VesselTask if self.protocol == "vessels" else RegionTask
        return task_type(self.classes, self.postprocessing)

    @property
    def spatial_dims(self) -> int:
        return len(self.patch)

    @property
    def in_channels(self) -> int:
        """The network's input channel count, which includes the context slices."""
        return self.channels * (2 * self.context + 1)

    def build_normalization(self) -> IntensityNormalization:
        return INTENSITY_NORMALIZATIONS[self.intensity.name](**self.intensity.args)

    def compute_comparable_size(self, voxel_count: int, total_count: int, voxel_size: float) -> float:
        """Return a structure's volume in milliliters or, in a 2D image of ``total_count`` pixels, its percentage."""
        return 100 * voxel_count / total_count if self.pictures else voxel_count * voxel_size / 1000

    def describe(self) -> str:
        """Return a one-line summary."""
        if self.spacing_mm:
            grid = f"{self.plane} slices, {' x '.join(f'{step:.3g}' for step in self.spacing_mm[::-1])} mm"
        else:
            grid = (
                f"2D images at {self.picture_scale:g} of their size"
                if self.picture_scale
                else f"{self.field_pixels:g} pixels across"
            )
        intensity = f"{self.intensity.name}({', '.join(map(str, self.intensity.args.values()))})"
        patch = " x ".join(map(str, self.patch[::-1]))
        return f"{', '.join(self.classes.names[1:])}; {grid}; patches of {patch}; {intensity}."

    def to_json(self) -> str:
        """Return JSON with one field per line."""
        lines = (self.model_dump_json(include={name})[1:-1] for name in type(self).model_fields)
        return "{\n  " + ",\n  ".join(lines) + "\n}\n"

    @classmethod
    def load(cls, path: Path) -> "Plan":
        """Read and validate a ``plan.json``."""
        content = read_json(path)
        check_format(path, content.get("format_version") if isinstance(content, dict) else None, PLAN_FORMAT)
        try:
            return cls.model_validate(content)
        except ValidationError as error:
            detail = error.errors()[0]
            raise InputError(f"{path}: {'.'.join(map(str, detail['loc'])) or 'plan'}: {detail['msg']}.") from error


def check_format(path: Path, version: object, max_version: int) -> None:
    """Raise ``InputError`` unless the ``version`` of the file ``path`` is an integer up to ``max_version``."""
    if not isinstance(version, int):
        raise InputError(f"{path}: has no format_version, so leanseg did not write it.")
    if version > max_version:
        raise InputError(f"{path}: has format {version}, and this leanseg reads up to {max_version}. Upgrade leanseg.")
