"""The settings that every bundle has, with their types."""

from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from ...errors import InputError

PATH_SETTINGS = ("dataset_dir", "datalist", "source_data", "input", "output_dir", "init_from", "plan", "bundle_root")
LABEL_SETTINGS = ("empty_slices", "structures")


def _convert_to_text(value: Any) -> Any:
    """MONAI's command line parses a directory named 2024 as a number."""
    return value if isinstance(value, bool | list | tuple | dict) else str(value)


def _convert_to_path(value: Any) -> Any:
    """An empty string counts as unset."""
    text = _convert_to_text(value)
    if not isinstance(text, str):
        return text
    return Path(text).expanduser() if text else None


def _reject_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("Input should be a number")
    return value


Text = Annotated[str, BeforeValidator(_convert_to_text)]
PathSetting = Annotated[Path, BeforeValidator(_convert_to_path)]
Number = BeforeValidator(_reject_boolean)


class Settings(BaseModel):
    """The settings of every command.

    Attributes:
        consumed_entries: the other top-level config entries that the command reads.
    """

    consumed_entries: ClassVar[tuple[str, ...]] = (
        *("evaluator", "network_def", "preprocessing", "inferer", "postprocessing", "dataset"),
    )

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    dataset_dir: PathSetting | None = None
    datalist: PathSetting | None = None
    output_dir: PathSetting | None = None
    device: Text = "auto"

    @classmethod
    def parse(cls, values: dict[str, Any]) -> Self:
        """Validate ``values``. Strings such as ``false`` and ``1e-4`` are converted to the setting's type."""
        try:
            return cls.model_validate(
                {name: value for name, value in values.items() if value not in (None, "null", "None")}
            )
        except ValidationError as error:
            details = error.errors()[0]
            raise InputError(
                f"Setting {details['loc'][0]}={details['input']!r}: {details['msg'].removeprefix('Value error, ')}."
            ) from error

    def get_single_path(self, *names: str) -> Path:
        """Return the value of the one setting among ``names`` that is set."""
        values = [value for name in names if (value := getattr(self, name)) is not None]
        if len(values) != 1:
            raise InputError(f"Give {'only one of ' if values else ''}{' or '.join(f'--{name}' for name in names)}.")
        return values[0]


class InferenceSettings(Settings):
    """The settings of prediction."""

    input: PathSetting | None = None
    rtstruct: bool = False


class LabelSettings(Settings):
    """The settings of the commands that read labels. See ``Cases.apply_label_options``."""

    empty_slices: Literal["ignore", "background"] | None = None
    structures: Text | list[Text] | None = None


class TrainingSettings(LabelSettings):
    """The settings of training, which ``docs/settings.md`` describes."""

    consumed_entries = ("planner", "augment", "network", "method", "optimizer", "variants", "train", "validate")

    source_data: PathSetting | None = None
    max_minutes: Annotated[float, Number, Field(gt=0)] | None = None
    max_steps: Annotated[int, Number, Field(gt=0)] | None = None
    seed: Annotated[int, Number, Field(ge=0, lt=2**32)] = 0
    variant: Text = "default"
    init_from: Text | None = None
    pretrained: Annotated[Text | None, BeforeValidator(lambda name: None if str(name).lower() == "false" else name)] = (
        None
    )
    plan: PathSetting | None = None
    validation_fraction: float = Field(0.2, ge=0, lt=1)
    validate_from: Annotated[int, Number, Field(gt=0)] = 1
    self_training: bool = False
    amp: bool = True
    cuda_graphs: bool = True
    resume: bool = False
    overwrite: bool = False
