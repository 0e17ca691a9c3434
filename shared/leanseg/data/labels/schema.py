"""The label schema: the mapping between label codes, class names and class indices."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, SerializerFunctionWrapHandler, model_serializer, model_validator

from ...errors import InputError, logger, make_unknown_name_error
from ...limits import MAX_CLASSES, MAX_CODE
from .label import apply_lookup_table

BACKGROUND = "background"
FOREGROUND = "foreground"
IGNORE = "ignore"


def normalize_name(name: str) -> str:
    """Return a comparison key for ``name`` that ignores case, repeated spaces and underscores."""
    return " ".join(name.replace("_", " ").split()).casefold()


def match_names(names: Collection[str], known_names: Iterable[str], kind: str) -> list[str]:
    """Return the entry of ``known_names`` for each name, or raise an error that suggests the nearest one."""
    by_key = {normalize_name(name): name for name in known_names}
    for name in names:
        if normalize_name(name) not in by_key:
            raise make_unknown_name_error(kind, name, by_key)
    return list(dict.fromkeys(by_key[normalize_name(name)] for name in names))


class LabelSchema(BaseModel):
    """Classes in the order of the network's outputs, background first.

    Attributes:
        names: the name of each class.
        codes: the label values that make up each class, lowest first. Predictions carry the lowest.
        instances: labels and predictions hold one id per object of the single foreground class.
        colours: the code of each ``#rrggbb`` color in color masks.
        ignore: the label values that mark unlabeled voxels.
        regions: the class indices of each region, if any region is a union of classes. See :meth:`get_regions`.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    names: tuple[str, ...] = Field(min_length=2, max_length=MAX_CLASSES + 1)
    codes: tuple[Annotated[tuple[Annotated[int, Field(ge=0, le=MAX_CODE)], ...], Field(min_length=1)], ...]
    instances: bool = False
    colours: dict[str, int] = Field(default_factory=dict)
    ignore: tuple[Annotated[int, Field(ge=0, le=MAX_CODE)], ...] = ()
    regions: dict[str, Annotated[tuple[int, ...], Field(min_length=1)]] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_lengths(self) -> Self:
        if len(self.names) != len(self.codes):
            raise ValueError(f"names has {len(self.names)} entries, but codes has {len(self.codes)}")
        if not all(0 < index < len(self) for indices in self.regions.values() for index in indices):
            raise ValueError(f"regions must hold class indices from 1 to {len(self) - 1}")
        return self

    @model_serializer(mode="wrap")
    def _omit_unused_fields(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {key: value for key, value in serialize(self).items() if value or key not in ("ignore", "regions")}

    def __len__(self) -> int:
        return len(self.names)

    @classmethod
    def from_table(
        cls, table: Mapping[int, str], instances: bool = False, colours: Mapping[str, int] = {}
    ) -> "LabelSchema":
        """Create a schema from the name of each code.

        Args:
            table: code to class name. Codes that share a name are one class. Code 0 is the default background.
                Codes named ``ignore`` mark unlabeled voxels.
            instances: labels hold one id per object.
            colours: the code of each ``#rrggbb`` color.
        """
        codes_by_name: dict[str, list[int]] = {BACKGROUND: []}
        names = {BACKGROUND: BACKGROUND}
        for code, name in sorted(table.items()):
            if not 0 <= code <= MAX_CODE:
                raise InputError(f"the label code {code} lies outside 0 to {MAX_CODE}.")
            codes_by_name.setdefault(normalize_name(name), []).append(code)
            names.setdefault(normalize_name(name), " ".join(name.split()))
        ignore = tuple(codes_by_name.pop(IGNORE, ()))
        if 0 in ignore and not codes_by_name[BACKGROUND]:
            raise InputError("code 0 is named 'ignore', so another code must be named 'background'.")
        if not codes_by_name[BACKGROUND]:  # some tables call it "bg" or "Clear Label"
            background_name = normalize_name(table.get(0, ""))
            codes_by_name[BACKGROUND] = codes_by_name.pop(background_name, [0])
        elif 0 not in table:
            codes_by_name[BACKGROUND].insert(0, 0)
        if instances and ignore and len(codes_by_name) == 1:
            names["object"], codes_by_name["object"] = "object", [min({*range(1, len(table) + 2)} - set(table))]
        if not 2 <= len(codes_by_name) <= MAX_CLASSES + 1:
            raise InputError(
                f"{len(codes_by_name) - 1} classes besides the background; 1 to {MAX_CLASSES} are possible."
            )
        if instances and len(codes_by_name) > 2:
            raise InputError(f"instance labels have one class besides the background, not {len(codes_by_name) - 1}.")
        codes = tuple(tuple(group) for group in codes_by_name.values())
        class_names = tuple(names[key] for key in codes_by_name)
        return cls(names=class_names, codes=codes, instances=instances, colours=dict(colours), ignore=ignore)

    @classmethod
    def from_regions(
        cls,
        regions: Mapping[str, Collection[int]],
        table: Mapping[int, str] = {},
        colours: Mapping[str, int] = {},
        merge_codes: bool = False,
    ) -> "LabelSchema":
        """Create a schema with one class for each code, named after the smallest region that contains the code.

        Args:
            regions: the codes of each foreground region.
            table: the names of the other codes, which are ``background`` or ``ignore``.
            colours: the code of each ``#rrggbb`` color.
            merge_codes: whether codes that are in the same regions form one class.
        """
        by_size = sorted(regions, key=lambda name: len(regions[name]))
        groups: dict[tuple[tuple[str, ...], int], list[int]] = {}
        for code in sorted(set().union(*regions.values())):
            if code in table:
                raise InputError(f"the label code {code} is '{table[code]}', and is also part of a region.")
            memberships = tuple(name for name in by_size if code in regions[name])
            groups.setdefault((memberships, 0 if merge_codes else code), []).append(code)
        names: dict[int, str] = {}
        for (memberships, _), codes in sorted(groups.items(), key=lambda item: len(item[0][0])):
            name = memberships[0]
            names |= dict.fromkeys(codes, f"{name} ({codes[0]})" if name in names.values() else name)
        schema = cls.from_table({**table, **names}, colours=colours)
        indices = {name: {schema.code_to_index[code] for code in codes} for name, codes in regions.items()}
        if any(0 in region for region in indices.values()):
            raise InputError("a region contains the background code 0.")
        return schema.replace_regions(indices)

    @classmethod
    def from_codes(cls, codes: Iterable[int]) -> "LabelSchema":
        """Create a schema with a generated class name for each nonzero code."""
        foreground_codes = sorted(set(codes) - {0})
        return cls.from_table(
            {code: FOREGROUND if len(foreground_codes) == 1 else f"class {code}" for code in foreground_codes}
        )

    @property
    def is_unnamed(self) -> bool:
        """Whether all class names are generated ones."""
        classes = zip(self.names[1:], self.codes[1:], strict=True)
        return all(name in (FOREGROUND, f"class {codes[0]}") for name, codes in classes)

    @property
    def code_to_index(self) -> dict[int, int]:
        """The class index of each label code."""
        return {code: index for index, codes in enumerate(self.codes) for code in codes}

    @property
    def output_codes(self) -> np.ndarray:
        """The label code that predictions use for each class index."""
        codes = [min(codes) for codes in self.codes]
        return np.array(codes, np.min_scalar_type(max(codes)))

    def to_class_indices(self, values: np.ndarray) -> np.ndarray:
        """Return class indices for a label's or a prediction's ``values``, which may be instance ids."""
        return np.minimum(values, 1).astype(np.int16 if values.min() < 0 else np.uint8) if self.instances else values

    def to_label_codes(self, values: np.ndarray) -> np.ndarray:
        """Return what a mask file holds for the class indices or instance ids ``values``. Ids are not copied."""
        return values if self.instances else apply_lookup_table(self.output_codes, values)

    def describe_label_codes(self) -> str:
        """Return the meaning of a mask file's values, such as ``0 = background, 6 = liver``."""
        if self.instances:
            return "one id per object"
        return ", ".join(f"{code} = {name}" for code, name in zip(self.output_codes, self.names, strict=True))

    def get_regions(self) -> dict[str, tuple[int, ...]]:
        """Return the class indices of each region that is scored and reported. By default, each class is a region."""
        return self.regions or {name: (index,) for index, name in enumerate(self.names) if index}

    def replace_regions(self, regions: Mapping[str, Collection[int]]) -> "LabelSchema":
        """Return a copy with the class indices ``regions``, which are stored only if they differ from the default."""
        indices = {name: tuple(sorted(region)) for name, region in regions.items()}
        plain = self.model_copy(update={"regions": {}})
        return plain if indices == plain.get_regions() else self.model_copy(update={"regions": indices})

    def get_enclosing_classes(self, index: int) -> tuple[int, ...]:
        """Return the union of the regions that contain the class ``index``."""
        return tuple(sorted({index}.union(*(region for region in self.regions.values() if index in region))))

    def select_regions(self, names: Sequence[str]) -> "LabelSchema":
        """Return a schema with only the regions ``names``. The codes of all other classes become background.

        Without ``names``, or for instances, whose only class holds every structure, the schema is unchanged.
        """
        if not names or self.instances:
            return self
        regions = self.get_regions()
        selected = {
            name: [code for index in regions[name] for code in self.codes[index]]
            for name in match_names(names, regions, "structure")
        }
        if len(selected) == len(regions):
            return self
        other_codes = set(self.code_to_index).difference(*selected.values())
        table = dict.fromkeys(other_codes, BACKGROUND) | dict.fromkeys(self.ignore, IGNORE)
        return self.from_regions(selected, table, self.colours, merge_codes=True)

    def match_classes(self, other: "LabelSchema", description: str) -> np.ndarray:
        """Return each class's index in ``other``, or 0 if it has no match.

        Args:
            other: the model's schema. Classes match by name, or by code if either schema has no names.
            description: the subject of messages about this schema, such as ``The labels``.
        """
        if self.is_unnamed or other.is_unnamed:
            is_binary = len(self) == len(other) == 2
            indices = [0, 1] if is_binary else [0, *(other.code_to_index.get(codes[0], 0) for codes in self.codes[1:])]
        else:
            index_by_name = {normalize_name(name): index for index, name in enumerate(other.names)}
            regions = sorted(self.regions.items(), key=lambda item: len(item[1]))
            indices = []
            for index, name in enumerate(self.names):  # a class without a match counts as the region around it
                keys = map(normalize_name, (name, *(key for key, region in regions if index in region)))
                indices.append(next((index_by_name[key] for key in keys if key in index_by_name), 0))
        if not any(indices):
            raise InputError(
                f"{description}: its classes ({', '.join(self.names[1:])}) share no name with the model's "
                f"({', '.join(other.names[1:])}). Give corresponding classes the same name."
            )
        if ignored := [name for name, index in zip(self.names[1:], indices[1:], strict=True) if not index]:
            logger.warning(f"{description}: the model has no class {', '.join(ignored)}; counted as background.")
        return np.array(indices, np.uint8)
