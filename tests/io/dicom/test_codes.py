import pytest

from leanseg.io.dicom.codes import find_structure_codes

LEFT, RIGHT, KIDNEY, NEOPLASM, TISSUE = "7771000", "24028007", "64033007", "108369006", "85756007"


@pytest.mark.parametrize(
    ("names", "type_code", "laterality", "region"),
    [
        (["liver", "LIVER"], "10200004", None, None),
        (["spleen"], "78961009", None, None),
        (["kidney_right", "right kidney", "Kidney_R", "RightKidney", "kidney (right)"], KIDNEY, RIGHT, None),
        (["kidney", "kidneys"], KIDNEY, None, None),
        (["left ventricle", "heart_ventricle_left", "LV cavity"], "87878005", None, None),
        (["myocardium"], "74281007", None, None),
        (["Left-Hippocampus"], "5366008", LEFT, None),
        (["tumor", "Tumour"], NEOPLASM, None, None),
        (["left kidney tumor"], NEOPLASM, LEFT, KIDNEY),
        (["anterior", "head", "ventricle", "LV", "left liver", "non-tumor", "lung+liver"], TISSUE, None, None),
        (["liver vessel", "kidney 2", "left right kidney", "no tumor", "Leber ä", "left", ""], TISSUE, None, None),
    ],
)
def test_name_has_its_snomed_code_or_none(names, type_code, laterality, region):
    for name in names:
        codes = find_structure_codes(name)
        actual = [code and code.value for code in (codes.type, codes.laterality, codes.region)]
        assert actual == [type_code, laterality, region], name
