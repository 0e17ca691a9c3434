"""Find the standard code of a structure name in the DICOM context groups of segmented properties."""

import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from .derived import make_item

# The context group of each category. A later category takes precedence.
_CONTEXT_GROUPS = {"Tissue": 7191, "AnatomicalStructure": 7192, "MorphologicallyAbnormalStructure": 7194}
_SIDES = {"left": "Left", "l": "Left", "lt": "Left", "right": "Right", "r": "Right", "rt": "Right"}
_WORD_SYNONYMS = {
    **dict.fromkeys(("tumor", "tumour", "tumors", "tumours"), "neoplasm"),
    "lesions": "lesion",
    "oedema": "edema",
    "oesophagus": "esophagus",
    "haemorrhage": "hemorrhage",
    "grey": "gray",
}
_NAME_SYNONYMS = {
    **dict.fromkeys(("vessel", "vessels"), "bloodvessel"),
    **dict.fromkeys(("lvcavity", "leftventriclecavity", "leftheartventricle"), "leftventricle"),
    **dict.fromkeys(("rvcavity", "rightventriclecavity", "rightheartventricle"), "rightventricle"),
    **dict.fromkeys(("myo", "heartmyocardium"), "myocardium"),
    **dict.fromkeys(("ivc", "postcava"), "inferiorvenacava"),
    **{f"{name}s": name for name in ("kidney", "lung", "rib", "lymphnode", "seminalvesicle")},
    **{name: f"{name}gland" for name in ("adrenal", "parotid", "submandibular")},
    **{f"{name}gland": name for name in ("thyroid", "prostate", "pituitary")},
    "urinarybladder": "bladder",
    "smallbowel": "smallintestine",
    "bone": "bonetissue",
    "muscle": "muscletissue",
    "fat": "adiposetissue",
}
# Class names that often mean something other than the standard concept, such as the head of the hippocampus.
_AMBIGUOUS_NAMES = {
    *("ventricle", "head", "neck", "back", "wall", "media", "normal", "cingulum", "calyx", "extremity"),
    *("stripe", "hiatus", "cardiacseptumprosthesis"),
}
# Structures of which "left" and "right" name one of a pair, unlike a lobe of the liver.
_PAIRED_NAMES = {
    *("kidney", "adrenalgland", "ureter", "renalartery", "renalvein", "lung", "breast", "ovary", "testis"),
    *("hippocampus", "amygdala", "thalamus", "putamen", "caudatenucleus", "globuspallidus", "lateralventricle"),
    *("eye", "eyeball", "parotidgland", "submandibulargland", "seminalvesicle", "rib"),
    *("femur", "fibula", "patella", "humerus", "scapula", "clavicle", "iliacartery", "iliacvein"),
    *("carotidartery", "commoncarotidartery", "internalcarotidartery", "subclavianartery", "vertebralartery"),
}


@dataclass(frozen=True)
class StructureCodes:
    """The ``pydicom.sr.coding.Code`` values that describe a structure.

    Attributes:
        category: the segmented property category.
        type: the segmented property type.
        laterality: the side of ``region`` if there is one, and otherwise of ``type``.
        region: the organ of an abnormality, as in "liver tumor".
    """

    category: Any
    type: Any
    laterality: Any = None
    region: Any = None


def find_structure_codes(name: str) -> StructureCodes:
    """Return the codes of a name such as ``kidney_right``. Unless the whole name matches, the type is "Tissue"."""
    from pydicom.sr.codedict import codes

    words = re.findall(r"[^\W_]+|[^\s_.()-]", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower())
    words = [_WORD_SYNONYMS.get(word, word) for word in words]
    if match := _match_with_side(words):
        return match
    finding, organ = _match_name(words[-1:]), _match_with_side(words[:-1])
    categories = [match.category.value for match in (finding, organ) if match]
    is_finding = categories == [codes.SCT.MorphologicallyAbnormalStructure.value, codes.SCT.AnatomicalStructure.value]
    if finding and organ and is_finding:
        return replace(finding, laterality=organ.laterality, region=organ.type)
    return StructureCodes(codes.SCT.Tissue, codes.SCT.Tissue)


def make_code_items(structure: StructureCodes, type_keyword: str) -> dict[str, list[Any]]:
    """Return the code sequences of a structure by keyword, with its type under ``type_keyword``."""

    def make_code_item(code: Any) -> Any:
        return make_item(CodeValue=code.value, CodingSchemeDesignator=code.scheme_designator, CodeMeaning=code.meaning)

    type_item = make_code_item(structure.type)
    sequences = {
        "SegmentedPropertyCategoryCodeSequence": [make_code_item(structure.category)],
        type_keyword: [type_item],
    }
    if structure.region is not None:
        region_item = make_code_item(structure.region)
        sequences["AnatomicRegionSequence"] = [region_item]
        if structure.laterality is not None:
            region_item.AnatomicRegionModifierSequence = [make_code_item(structure.laterality)]
    elif structure.laterality is not None:
        type_item.SegmentedPropertyTypeModifierCodeSequence = [make_code_item(structure.laterality)]
    return sequences


def _match_with_side(words: list[str]) -> StructureCodes | None:
    from pydicom.sr.codedict import codes

    sides, other_words = [_SIDES[word] for word in words if word in _SIDES], [w for w in words if w not in _SIDES]
    if len(sides) != 1:
        return _match_name(words)
    if match := _match_name(words) or _match_name([sides[0].lower(), *other_words]):
        return match
    if _get_key(other_words) in _PAIRED_NAMES and (match := _match_name(other_words)):
        return replace(match, laterality=getattr(codes.CID244, sides[0]))
    return None


def _get_key(words: list[str]) -> str:
    return _NAME_SYNONYMS.get("".join(words), "".join(words))


def _match_name(words: list[str]) -> StructureCodes | None:
    from pydicom.sr.codedict import codes
    from pydicom.sr.coding import Code

    key = _get_key(words)
    if key == "myocardium":  # in SNOMED CT, but in no context group of pydicom
        return StructureCodes(codes.SCT.AnatomicalStructure, Code("74281007", "SCT", "Myocardium"))
    if key in _AMBIGUOUS_NAMES or key not in _index_keywords():
        return None
    category, context_group, keyword = _index_keywords()[key]
    return StructureCodes(getattr(codes.CID7150, category), getattr(context_group, keyword))


@cache
def _index_keywords() -> dict[str, tuple[str, Any, str]]:
    """Return the category, context group and keyword of each concept, by its keyword in lower case."""
    from pydicom.sr.codedict import codes

    groups = {category: getattr(codes, f"CID{number}") for category, number in _CONTEXT_GROUPS.items()}
    return {
        keyword.lower(): (category, group, keyword) for category, group in groups.items() for keyword in group.dir()
    }
