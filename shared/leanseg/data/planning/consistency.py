"""Checks that compare the cases of a data set with each other. Each returns its error messages."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from ...errors import logger
from ..discovery.cases import Case

if TYPE_CHECKING:
    from .fingerprint import CaseFingerprint


def check_consistent_colors(fingerprints: Sequence["CaseFingerprint"]) -> list[str]:
    """Report palette indices that have different colors in different masks, and so do not identify a class."""
    first_uses: dict[int, tuple[str, Case]] = {}
    return [
        f"{fingerprint.case.label} is painted in {color} where {first_uses[code][1].label} has {first_uses[code][0]}. "
        "Give each color's code under 'colours' in the datalist."
        for fingerprint in fingerprints
        for code, color in (fingerprint.label.legend.items() if fingerprint.label else ())
        if first_uses.setdefault(code, (color, fingerprint.case))[0] != color
    ]


def check_consistent_channels(fingerprints: Sequence["CaseFingerprint"]) -> list[str]:
    """Report cases whose dimensionality or channel count differs from that of most cases."""
    has_color = any(fingerprint.is_color for fingerprint in fingerprints)

    def describe_type(fingerprint: "CaseFingerprint") -> str:
        count = fingerprint.channels
        if fingerprint.is_2d and (count == 1 or (count == 3 and has_color)) and len(fingerprint.case.image) == 1:
            return "a gray or color 2D image"
        return f"a {'2D image' if fingerprint.is_2d else 'volume'} with {count} channel{'s' * (count > 1)}"

    errors = []
    for expected_type, _ in Counter(map(describe_type, fingerprints)).most_common(1):
        for fingerprint in fingerprints:
            if (image_type := describe_type(fingerprint)) != expected_type:
                shape = " x ".join(map(str, (*fingerprint.orientations["axial"].shape[::-1], fingerprint.channels)))
                errors.append(
                    f"{fingerprint.case.image[0]}: is {image_type} ({shape}), but most cases are {expected_type}."
                )
    return errors


def check_data_leakage(sections: Mapping[str, Sequence["CaseFingerprint"]]) -> list[str]:
    """Report validation or test images, and known patients, that also occur in a section used for training.

    A group that is only inferred from paths gives a warning. Patients of the source set are not compared.
    """
    errors = []
    for scored_section, other_sections in (("test", ("training", "validation")), ("validation", ("training",))):
        by_digest = {scored.digest: scored.case for scored in sections[scored_section]}
        by_identity = {scored.identity: scored.case for scored in sections[scored_section] if scored.identity}
        by_group = {scored.patient: scored.case for scored in sections[scored_section]}
        suspected_pairs = []
        for section in (*other_sections, "unlabeled", "source"):
            for fingerprint in sections[section]:
                case = fingerprint.case
                subject = f"{case.image[0]}: this {section} case"
                if other := by_digest.get(fingerprint.digest):
                    errors.append(f"{subject} is also the {scored_section} case {other.image[0]}. Remove one.")
                elif section == "source":
                    continue
                elif other := by_identity.get(fingerprint.identity or ""):
                    errors.append(
                        f"{subject} is of patient '{case.patient}', who has a {scored_section} case too."
                        if case.patient
                        else f"{subject} has the DICOM patient ID of the {scored_section} case {other.image[0]}. "
                        "Remove one or, if they are different patients, give each its 'patient' in a datalist."
                    )
                elif section != "unlabeled" and (other := by_group.get(fingerprint.patient)):
                    suspected_pairs.append(f"{subject} and the {scored_section} case {other.image[0]}")
        if suspected_pairs:
            logger.warning(
                f"{suspected_pairs[0]} have similar paths and may be of one patient, which would inflate the "
                f"{scored_section} scores (such cases: {len(suspected_pairs)}). The split is used as given."
            )
    return errors
