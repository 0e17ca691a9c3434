"""The directory layouts of public data sets as they are downloaded."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    """Patterns for a scan's path, without its suffix. They match the end of the path and ignore case.

    Files whose ``id`` groups are equal belong to one case. In ``image``, the group ``patient`` marks the patient and
    ``channel`` orders the channels. ``validation`` and ``test`` are searched in an image's path to select the
    official split. ``channels`` names the channels.
    """

    name: str
    image: str
    label: str
    classes: dict[int, str]
    mask: str | None = None
    validation: str | None = None
    test: str | None = None
    modality: str | None = None
    instances: bool = False
    channels: tuple[str, ...] = ()


_VESSEL = {1: "vessel"}
_ORGANS = {63: "liver", 126: "right kidney", 189: "left kidney", 252: "spleen"}

# fmt: off
LAYOUTS = (
    Layout("LiTS", r"(volume-|(?=test-volume-))(?P<id>(test-volume-)?\d+)", r"segmentation-(?P<id>\d+)",
           {1: "liver", 2: "liver"}, test=r"test-volume-\d+$", modality="CT"),
    Layout("CHAOS CT", r"CT/(?P<id>(?P<patient>\d+))/DICOM_anon", r"CT/(?P<id>\d+)/Ground",
           {1: "liver"}, test=r"Test_Sets/", modality="CT"),
    Layout("CHAOS MR", r"(?P<id>(?P<patient>\d+)/T(1DUAL|2SPIR))/DICOM_anon(/(In|Out)Phase)?",
           r"(?P<id>\d+/T(1DUAL|2SPIR))/Ground", _ORGANS, test=r"Test_Sets/", modality="MR"),
    Layout("DRIVE", r"images/(?P<id>\d+)_(training|test)", r"1st_manual/(?P<id>\d+)_manual1",
           _VESSEL, mask=r"mask/(?P<id>\d+)_(training|test)_mask", test=r"_test$", modality="fundus"),
    Layout("STARE", r"(?P<id>im\d{4})", r"(?P<id>im\d{4})\.ah", _VESSEL, modality="fundus"),
    Layout("CHASE_DB1", r"Image_(?P<id>(?P<patient>\d\d)[LR])", r"Image_(?P<id>\d\d[LR])_1stHO",
           _VESSEL, test=r"Image_1[1-4][LR]$", modality="fundus"),
    Layout("HRF", r"images/(?P<id>\d\d_(h|g|dr))", r"manual1/(?P<id>\d\d_(h|g|dr))",
           _VESSEL, mask=r"mask/(?P<id>\d\d_(h|g|dr))_mask", modality="fundus"),
    Layout("GlaS", r"(?P<id>(train|test[AB])_\d+)", r"(?P<id>(train|test[AB])_\d+)_anno",
           {1: "gland"}, test=r"test[AB]_\d+$", modality="histology", instances=True),
    Layout("CRAG", r"(train|valid)/Images/(?P<id>(train|test)_\d+)",
           r"(train|valid)/Annotation/(?P<id>(train|test)_\d+)",
           {1: "gland"}, test=r"valid/Images/[^/]+$", modality="histology", instances=True),
    Layout("REFUGE", r"(image|[^/]*400(/(Non-)?Glaucoma)?)/(?P<id>[gnVT]\d{4})",
           r"(mask|GT|Disc_Cup_Masks)(/(Non-Glaucoma|Glaucoma|G|N))?/(?P<id>[gnVT]\d{4})",
           {0: "optic cup", 128: "optic rim", 255: "background"},
           validation=r"V\d{4}$", test=r"T\d{4}$", modality="fundus"),
    Layout("ACDC", r"patient\d+/(?P<id>(?P<patient>patient\d+)_frame\d+)", r"(?P<id>patient\d+_frame\d+)_gt",
           {1: "right ventricle", 2: "myocardium", 3: "left ventricle"},
           test=r"testing/patient\d+/[^/]+$", modality="MR"),
    Layout("MS-CMRSeg", r"(?P<id>(?P<patient>patient\d+))_C0", r"(?P<id>patient\d+)_C0_manual",
           {200: "myocardium", 500: "left ventricle", 600: "right ventricle"}, modality="MR"),
    Layout("iSeg", r"(?P<id>(?P<patient>subject-\d+))-T(?P<channel>[12])", r"(?P<id>subject-\d+)-label",
           {10: "cerebrospinal fluid", 150: "grey matter", 250: "white matter"}, test=r"Testing/[^/]+$", modality="MR",
           channels=("T1", "T2")),
)
# fmt: on
