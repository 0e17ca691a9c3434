"""Runs in nnU-Net's own environment: plan a data set, train for some minutes, and time the default prediction.

python nnunet_side.py NUMBER CONFIGURATION MINUTES DEVICE
"""

import json
import os
import sys
import time
from pathlib import Path

import torch
from nnunetv2.experiment_planning.plan_and_preprocess_api import extract_fingerprints, plan_experiments, preprocess
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

SAMPLE_SECONDS = 8


def main(number, configuration, minutes, device):
    torch.set_num_threads(os.cpu_count())
    raw = next(Path(os.environ["nnUNet_raw"]).glob(f"Dataset{number:03}_*"))  # noqa: SIM112
    planned = Path(os.environ["nnUNet_preprocessed"]) / raw.name  # noqa: SIM112
    extract_fingerprints([number], num_processes=1)
    plan_experiments([number])
    plans, dataset = (json.loads(path.read_text()) for path in (planned / "nnUNetPlans.json", raw / "dataset.json"))
    trainer = nnUNetTrainer(plans | {"continue_training": False}, configuration, "all", dataset, device)
    if minutes:
        preprocess([number], configurations=(configuration,), num_processes=(1,))
        trainer.on_train_start()
        trainer.network.train()
        started = time.monotonic()
        while (progress := (time.monotonic() - started) / 60 / minutes) < 1:
            trainer.lr_scheduler.step(progress * trainer.num_epochs)
            trainer.train_step(next(trainer.dataloader_train))
        for loader in (trainer.dataloader_train, trainer.dataloader_val):
            getattr(loader, "_finish", lambda: None)()
    else:  # to start, it only needs to see which format the preprocessed cases would have
        Path(trainer.preprocessed_dataset_folder).mkdir(exist_ok=True)
        Path(trainer.preprocessed_dataset_folder, "none.b2nd").touch()
        trainer.initialize()
    trainer.set_deep_supervision_enabled(False)

    predictor = nnUNetPredictor(device=device, perform_everything_on_device=device.type == "cuda", allow_tqdm=False)
    axes = trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()[-1]
    managers = trainer.plans_manager, trainer.configuration_manager
    predictor.manual_initialization(trainer.network, *managers, [trainer.network.state_dict()], dataset, "", axes)
    reader, times = trainer.plans_manager.image_reader_writer_class(), []
    (raw / "masks").mkdir(exist_ok=True)
    for first in sorted((raw / "imagesTs").glob("*_0000.nii.gz")):
        started, name = time.monotonic(), first.name.split("_")[0]
        image, properties = reader.read_images([str(path) for path in sorted(first.parent.glob(f"{name}_*"))])
        predictor.predict_single_npy_array(image, properties, output_file_truncated=str(raw / "masks" / name))
        times.append(time.monotonic() - started)
        if not minutes and sum(times) > SAMPLE_SECONDS:
            break
    (raw / "seconds.json").write_text(json.dumps(times))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]), torch.device(sys.argv[4]))
