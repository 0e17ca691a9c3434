"""Derive the possible classes of each voxel from the regions that were outlined in a case."""

from collections.abc import Collection, Sequence

import numpy as np

from .label import Label
from .schema import BACKGROUND, LabelSchema, match_names, normalize_name

Region = frozenset[int]


def find_possible_classes(inside: Collection[Region], outlined: Collection[Region], class_count: int) -> Region:
    """Return the classes that a voxel can have.

    If no class fits the outlines, the innermost regions decide. A tumor that protrudes from its organ is then still
    tumor, and the overlap of two neighbors can be either of them.

    Args:
        inside: the class indices of each region whose outline contains the voxel.
        outlined: the class indices of each region that was outlined in the case.
        class_count: the number of classes, including the background.
    """
    all_classes = frozenset(range(class_count))
    outside = [region for region in outlined if region not in inside]
    if exact := all_classes.intersection(*inside).difference(*outside):
        return exact
    innermost = [region for region in inside if not any(other < region for other in inside)]
    candidates = [region.difference(*(other for other in outside if not region <= other)) for region in innermost]
    return frozenset().union(*candidates) or frozenset().union(*innermost) or all_classes


def restrict_to_outlined(
    label: Label, names: Sequence[str], classes: LabelSchema, allow_unknown: bool = False
) -> Label:
    """Return what a label shows if only some regions were outlined in it.

    Args:
        label: the label as it is stored.
        names: the name of each outlined region, or the label code of its class.
        classes: the label's schema.
        allow_unknown: whether a name that is not in ``classes`` is skipped instead of refused.
    """
    regions: dict[str, tuple[int, ...]] = {
        str(code): (index,) for code, index in classes.code_to_index.items() if index
    }
    regions |= {normalize_name(name): region for name, region in classes.get_regions().items()}
    keys = [key for key in map(normalize_name, names) if key != BACKGROUND and (key in regions or not allow_unknown)]
    outlined = [frozenset(regions[key]) for key in match_names(keys, regions, "class")]
    if classes.instances:
        return label.mark_unknown(np.array(not outlined))
    replacements = [
        find_possible_classes([region for region in outlined if index in region], outlined, len(classes))
        for index in range(len(classes))
    ]
    return label.map_classes(replacements, len(classes))
