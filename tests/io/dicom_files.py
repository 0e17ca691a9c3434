"""Synthetic DICOM files for the tests of reading, discovery and SEG writing."""

import json
import shutil
from importlib.resources import files

import numpy as np
import pydicom
from pydicom import uid
from pydicom.dataelem import RawDataElement

from tests.helpers import make_oblique_affine, save_series

VOLUME = np.random.default_rng(0).integers(-1000, 1000, (6, 8, 7))  # (i, j, k)
CORONAL = [1, 0, 0, 0, 0, -1]


def assert_equals_volume(scan, affine=None):
    np.testing.assert_array_equal(scan.data[0], VOLUME.T)
    np.testing.assert_allclose(scan.affine, make_oblique_affine() if affine is None else affine, atol=1e-4)


def make_item(**tags):
    dataset = pydicom.Dataset()
    dataset.update(tags)
    return dataset


def edit_tags(path, **tags):
    """Set tags in a file. ``None`` deletes a tag, and ``bytes`` are written without validation."""
    dataset = pydicom.dcmread(path)
    for keyword, value in tags.items():
        tag = pydicom.tag.Tag(keyword)
        if value is None:
            dataset.pop(tag, None)
        elif isinstance(value, bytes):
            value += b" " * (len(value) % 2)
            dataset[tag] = RawDataElement(tag, pydicom.datadict.dictionary_VR(tag), len(value), value, 0, False, True)
        else:
            setattr(dataset, keyword, value)
    dataset.save_as(path)
    return path


def copy_instance(source, name, **tags):
    """Copy a file within its directory under a new ``SOPInstanceUID``."""
    return edit_tags(shutil.copy(source, source.with_name(name)), SOPInstanceUID=uid.generate_uid(), **tags)


def remove_file_meta(path):
    dataset = pydicom.dcmread(path)
    dataset.preamble, dataset.file_meta = None, pydicom.dataset.FileMetaDataset()
    dataset.save_as(path, implicit_vr=True, little_endian=True)


def save_2d_dicom(path, pixels, photometric_interpretation="MONOCHROME2", bits_stored=None, **tags):
    """Save a ``(rows, columns[, 3])`` image without geometry, by default a radiograph."""
    dataset = make_item(SOPClassUID=uid.ComputedRadiographyImageStorage, Modality="CR")
    dataset.SeriesInstanceUID = uid.generate_uid()
    dataset.set_pixel_data(pixels, photometric_interpretation, 8 * pixels.itemsize)
    dataset.BitsStored = bits_stored or dataset.BitsStored
    dataset.HighBit = dataset.BitsStored - 1
    dataset.update(tags)
    dataset.save_as(path, enforce_file_format=True)
    return path


def save_multi_frame(directory, layout, **tags):
    """Save ``VOLUME`` as one file whose frames run against the slice normal, with its geometry stored by ``layout``."""
    slices = [pydicom.dcmread(file) for file in save_series(directory / "slices", VOLUME)[::-1]]
    positions = [item.ImagePositionPatient for item in slices]
    pixels = np.stack([item.pixel_array for item in slices])
    dataset, offsets = slices[0], (-2.9 * np.arange(len(slices))).round(4).tolist()
    orientation = dataset.ImageOrientationPatient
    if layout == "enhanced":
        dataset.SOPClassUID = uid.EnhancedCTImageStorage
        dataset.SharedFunctionalGroupsSequence = [
            make_item(
                PlaneOrientationSequence=[make_item(ImageOrientationPatient=orientation)],
                PixelMeasuresSequence=[make_item(PixelSpacing=dataset.PixelSpacing)],
            )
        ]
        dataset.PerFrameFunctionalGroupsSequence = []
        for index, position in enumerate(positions):
            slope, intercept = 0.5 ** (index % 3), -2000 - 100 * index
            pixels[index] = (pixels[index] + 100 * index) / slope
            groups = make_item(
                PlanePositionSequence=[make_item(ImagePositionPatient=position)],
                PixelValueTransformationSequence=[make_item(RescaleSlope=slope, RescaleIntercept=intercept)],
            )
            dataset.PerFrameFunctionalGroupsSequence.append(groups)
        del dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing
    elif layout == "detector":
        dataset.SOPClassUID, dataset.Modality = uid.NuclearMedicineImageStorage, "NM"
        dataset.ImageType, dataset.SpacingBetweenSlices = ["ORIGINAL", "PRIMARY", "RECON TOMO", "EMISSION"], -2.9
        dataset.SliceVector = list(range(1, len(slices) + 1))
        detector = make_item(ImagePositionPatient=positions[0], ImageOrientationPatient=orientation)
        dataset.DetectorInformationSequence = [detector]
        del dataset.ImagePositionPatient, dataset.ImageOrientationPatient
    else:
        dataset.SOPClassUID = uid.MultiFrameGrayscaleWordSecondaryCaptureImageStorage
        setattr(dataset, layout, -2.9 if layout == "SpacingBetweenSlices" else offsets)
    dataset.set_pixel_data(pixels, "MONOCHROME2", 16)
    dataset.save_as(directory / "frames.dcm", enforce_file_format=True)
    return edit_tags(directory / "frames.dcm", **tags)


def list_missing_attributes(dataset):
    """Return the type 1 and type 2 attributes that a dataset lacks, according to highdicom's copy of the standard."""
    directory = files("highdicom") / "_standard"
    iods, modules, attributes = (
        json.loads((directory / f"{name}_map.json").read_text())
        for name in ("sop_class_iod", "iod_module", "module_attribute")
    )
    missing = []
    for module in modules[iods[dataset.SOPClassUID]]:
        for attribute in attributes[module["key"]] if module["usage"] == "M" else ():
            parents, keyword = [dataset], attribute["keyword"]
            for sequence in attribute["path"]:
                parents = [item for parent in parents for item in parent.get(sequence, ())]
            for parent in parents if attribute["type"] in ("1", "2") else ():
                if keyword not in parent or (attribute["type"] == "1" and parent[keyword].is_empty):
                    missing.append("/".join([*attribute["path"], keyword]))
    return missing
