"""Prediction, and the time to a given Dice, beside nnU-Net with its own plan."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from statistics import mean

import numpy as np

from leanseg.bundle import load_predictor
from leanseg.commands.evaluate import evaluate_model
from leanseg.data import find_cases
from leanseg.engine.devices import choose_device
from leanseg.io import write_mask
from tests.benchmarks.accuracy import TASKS
from tests.benchmarks.measure import measure_command, time_functions
from tests.helpers import compute_dice, load_array, save_json, save_volume

DICE = 0.842  # what nnU-Net reached on hippocampus in ten minutes on two cores when the target was set


def run_nnunet(task, options, minutes=0):
    """Returns its data set's directory, which then has ``masks`` and each case's ``seconds.json``."""
    number, cases = list(TASKS).index(task) + 1, find_cases(options.tasks / f"{task}.json")
    shutil.rmtree(options.out / "nnunet", ignore_errors=True)
    raw = options.out / "nnunet/raw" / f"Dataset{number:03}_{task}"
    for split, group in (("Tr", cases.training), ("Ts", cases.test)):
        for index, case in enumerate(group):
            scan = case.read()[0]
            affine = np.diag([1, 1, 999, 1]) if scan.is_2d else np.diag([*scan.spacing[::-1], 1])
            for channel, values in enumerate(scan.data):
                save_volume(raw / f"images{split}/{index:03}_{channel:04}.nii.gz", values.T, affine)
            label = case.read_label(scan, cases.classes).values.clip(max=len(cases.classes) - 1).astype(np.uint8)
            save_volume(raw / f"labels{split}/{index:03}.nii.gz", label.T, affine)
    description = {
        "channel_names": dict.fromkeys(range(len(scan.data)), cases.modality or "image"),
        "labels": {name: index for index, name in enumerate(cases.classes.names)},
        "numTraining": len(cases.training),
        "file_ending": ".nii.gz",
    }
    save_json(raw / "dataset.json", description)
    directories = {f"nnUNet_{name}": str(options.out / "nnunet" / name) for name in ("raw", "preprocessed", "results")}
    workers = {"nnUNet_n_proc_DA": str(min(12, os.cpu_count() // 2))}
    arguments = [number, "3d_fullres" if task == "hippocampus" else "2d", minutes, choose_device(options.device).type]
    with (raw / "log.txt").open("w") as log:
        command = [options.nnunet, "-P", Path(__file__).with_name("nnunet_side.py"), *map(str, arguments)]
        subprocess.run(command, env=os.environ | directories | workers, stdout=log, stderr=log, check=True)
    return raw


def compare_prediction(options):
    """nnU-Net is timed without its start-up, on as many cases as take it eight seconds. Its weights do not matter."""
    for task in options.task_names:
        times = json.loads((run_nnunet(task, options) / "seconds.json").read_text())
        datalist, bundle, out = options.tasks / f"{task}.json", options.model(task), options.out / "masks" / task
        cases, predictor = find_cases(datalist).test, load_predictor(bundle, options.device)
        whole = measure_command("-m", "leanseg", "predict", bundle, datalist, out, "--device", options.device)[0]

        def predict_same_cases(cases=cases, times=times, predictor=predictor, out=out):
            for case in cases[: len(times)]:
                result = predictor(*case.read())
                write_mask(result.mask, result.scan, out / ("one.png" if result.scan.is_2d else "one.nii.gz"))

        case_seconds = time_functions(predict_same_cases, min_seconds=1)[0] / len(times)
        row = {
            "task": f"`{task}`",
            "nnU-Net, a case": f"{mean(times):.1f} s",
            "leanseg, a case": f"{case_seconds:.2f} s",
        }
        yield row | {
            "ratio": f"{mean(times) / case_seconds:.0f}x",
            "whole command": f"{whole:.1f} s for {len(cases)}",
            "its ratio": f"{mean(times) * len(cases) / whole:.1f}x",
        }


def compare_time_to_dice(options):
    """Compare the time of nnU-Net's training steps with that of leanseg's whole command."""
    raw = run_nnunet("hippocampus", options, options.minutes)
    pairs = [(load_array(path), load_array(raw / "labelsTs" / path.name)) for path in (raw / "masks").glob("*.nii.gz")]
    peer_value = mean(compute_dice(y_pred == index, y_true == index) for y_pred, y_true in pairs for index in (1, 2))
    yield {"what": "nnU-Net", "seconds": round(60 * options.minutes), "test Dice": peer_value, "ratio": ""}
    datalist, run = options.tasks / "hippocampus.json", options.out / "hippocampus"
    for minutes in (0.5, 0.75, 1, 1.5, 2, 3):
        settings = "--max_minutes", minutes, "--device", options.device, "--overwrite"
        seconds = measure_command("-m", "leanseg", "train", TASKS["hippocampus"], datalist, run, *settings)[0]
        summary = evaluate_model(run, datalist, options.out / "scores").tables["summary"]
        leanseg_value = next(row["dice"] for row in summary if row["class"] == "all classes")
        ratio = f"{60 * options.minutes / seconds:.1f}x"
        yield {
            "what": f"leanseg, `--max_minutes {minutes}`",
            "seconds": round(seconds),
            "test Dice": leanseg_value,
            "ratio": ratio,
        }
        if leanseg_value >= max(peer_value, DICE):
            break
