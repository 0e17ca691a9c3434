"""The label conversions of 3D Slicer's MONAI Label module 0.8.5, with SimpleITK in the place of Slicer's ITK."""

import json

import numpy as np
import SimpleITK as sitk


def import_segments(proposal_path, model_labels):
    """Return a mask for each name in ``model_labels``. The module uses their values only to sort the names."""
    array = sitk.GetArrayFromImage(sitk.ReadImage(proposal_path))
    names = [name for name in sorted(model_labels, key=model_labels.get) if name != "background"]
    return {name: array == position for position, name in enumerate(names, 1)}


def export_segments(segments, image_path, label_path):
    """Write ``segments`` on the image's grid, and return ``label_info``. A mask of ``None`` is an empty segment."""
    image = sitk.ReadImage(image_path)
    image = sitk.JoinSeries(image) if image.GetDimension() == 2 else image
    array, label_info = np.zeros(image.GetSize()[::-1], np.uint8), []
    for index, (name, mask) in enumerate(segments.items()):
        if name not in ("background", "foreground_scribbles", "background_scribbles"):
            label_info.append({"name": name, "idx": index + 1})
            if mask is not None:
                array[mask.reshape(array.shape)] = len(label_info)
    label = sitk.GetImageFromArray(array)
    label.CopyInformation(image)
    label_path.parent.mkdir(parents=True, exist_ok=True)
    sitk.WriteImage(label, label_path)
    return label_info


class Datastore:
    """A studies directory with the index that MONAI Label's local datastore writes."""

    def __init__(self, directory):
        self.directory, self.objects = directory, {}
        (directory / "labels/final").mkdir(parents=True)

    def add_study(self, source_path, name, segments=None):
        """Link an image into the directory, and submit ``segments`` for it as the module does."""
        suffix = "".join(source_path.suffixes)
        (self.directory / f"{name}{suffix}").symlink_to(source_path)
        self.objects[name] = {"image": {"ext": suffix, "info": {}}, "labels": {}}
        if segments is not None:
            label_info = export_segments(segments, source_path, self.get_label_path(name))
            self.record_label(name, ".nii.gz", {"label_info": label_info})
        self._write_index()

    def record_label(self, name, suffix, info):
        self.objects[name]["labels"]["final"] = {"ext": suffix, "info": info}
        self._write_index()

    def get_label_path(self, name, suffix=".nii.gz"):
        return self.directory / f"labels/final/{name}{suffix}"

    def get_datalist(self):
        """Return the list that MONAI Label passes to training, with symbolic links resolved."""
        return [
            {
                "image": str((self.directory / f"{name}{entry['image']['ext']}").resolve()),
                "label": str(self.get_label_path(name, entry["labels"]["final"]["ext"]).resolve()),
            }
            for name, entry in self.objects.items()
            if entry["labels"]
        ]

    def _write_index(self):
        index = {"images_dir": ".", "labels_dir": "labels", "objects": self.objects}
        (self.directory / "datastore_v2.json").write_text(json.dumps(index))
