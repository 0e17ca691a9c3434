import numpy as np

from leanseg.data import LabelSchema
from leanseg.data.planning.plan import Postprocessing
from leanseg.data.planning.task import InstanceTask, RegionTask

REGIONS = RegionTask(LabelSchema.from_table({6: "liver"}), Postprocessing())
INSTANCES = InstanceTask(LabelSchema.from_table({1: "gland"}, instances=True), Postprocessing())


def test_transformed_instances_keep_their_boundaries_and_are_renumbered():
    labels, indices = np.array([[[1, 0, 0, 2, 3, 0]]]), np.array([[[0, 0, 1, 1, 1, 1]]])
    assert INSTANCES.update_labels(labels, indices).tolist() == [[[0, 0, 1, 1, 2, 2]]]
    assert INSTANCES.update_labels(0 * labels, indices).tolist() == indices.tolist()
    assert REGIONS.update_labels(labels.clip(0, 1), indices).tolist() == indices.tolist()


def test_only_an_instance_model_separates_touching_objects():
    labels, indices = np.array([[[1, 2, 0, 3]]]), np.array([[[1, 1, 0, 1]]])
    assert INSTANCES.number_instances(labels, indices).tolist() == [[[1, 2, 0, 3]]]
    assert REGIONS.number_instances(indices, indices).tolist() == [[[1, 1, 0, 2]]]


def test_masks_hold_label_codes_or_instance_ids():
    assert REGIONS.classes.to_label_codes(np.array([[[0, 1]]])).tolist() == [[[0, 6]]]
    assert INSTANCES.classes.to_label_codes(np.array([[[0, 300]]])).tolist() == [[[0, 300]]]
    assert REGIONS.classes.describe_label_codes() == "0 = background, 6 = liver"
