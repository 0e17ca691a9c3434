"""Make the shipped weights: run the command in each model card, then put the result into its bundle.

    python -m tests.benchmarks.release TASKS OUT [--only liver retina]

TASKS is a directory of datalists named liver.full.json, abdomen.full.json and so on.
A run that OUT already holds is continued, or taken as it is if it has finished.
"""

import argparse
import json
import re
import shlex
from pathlib import Path

from leanseg.bundle.card import build_metadata, replace_section
from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import CARD, METADATA, PLAN, WEIGHTS, load_plan
from leanseg.cli import main
from leanseg.commands.evaluate import HEADLINE_TABLES, evaluate_model
from leanseg.engine.weights import load_tensors, save_tensors
from leanseg.report.tables import format_markdown_table
from tests.benchmarks.accuracy import TASKS
from tests.bundle.shipped import (
    SUMMARY_DIRECTORY,
    read_training_command,
    summarize_phantom_output,
    summarize_test_scan_mask,
)


def read_section(root, title):
    return re.search(rf"(?ms)^## {title}\n(.*?)(?=^## |\Z)", (root / CARD).read_text("utf-8"))[1].strip()


def train_bundle(root, tasks, run):
    if not (run / CARD).is_file() or "UNFINISHED" in read_section(run, "Training"):
        words = shlex.split(read_training_command(root))[1:]
        main([*(str(run) if word == "RUN" else word.replace("TASKS/", f"{tasks}/") for word in words), "--resume"])


def install_weights(run, root):
    """Codes that the training data used for other structures are dropped: in other data they mean something else."""
    weights = load_tensors(run / WEIGHTS)
    (root / WEIGHTS).parent.mkdir(exist_ok=True)
    save_tensors({k: v.half() if v.is_floating_point() else v for k, v in weights.items()}, root / WEIGHTS)
    plan = load_plan(run)
    classes = plan.classes.model_copy(update={"codes": ((0,), *plan.classes.codes[1:])})
    (root / PLAN).write_text(plan.model_copy(update={"classes": classes}).to_json())
    metadata = json.loads((root / METADATA).read_bytes())
    metadata["network_data_format"] = build_metadata(metadata, plan)["network_data_format"]
    (root / METADATA).write_text(json.dumps(metadata, indent=2, ensure_ascii=False) + "\n", "utf-8")


def update_card(run, root, datalist):
    """Write the run and the half-precision model's test scores into the card."""
    tables = evaluate_model(root, datalist, run / "training" / "test").tables
    scores = "\n\n".join(format_markdown_table(tables[name]) for name in HEADLINE_TABLES if name in tables)
    command, card = f"```sh\n{read_training_command(root)}\n```", (root / CARD).read_text("utf-8")
    card = replace_section(card, "Training", f"{command}\n\n{read_section(run, 'Training')}")
    card = replace_section(card, "Scores", f"On the test cases, from `leanseg evaluate`.\n\n{scores}")
    (root / CARD).write_text(card, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--data", type=Path, help="the public samples; by default 'data' beside TASKS")
    arguments = parser.parse_args()
    for task in arguments.only:
        name, directory = TASKS[task], arguments.out / task
        bundle = find_bundle(name)
        train_bundle(bundle, arguments.tasks, directory)
        install_weights(directory, bundle)
        update_card(directory, bundle, arguments.tasks / f"{task}.full.json")
        data = arguments.data or arguments.tasks.parent / "data"
        summary = {"generated": summarize_phantom_output(name), "real": summarize_test_scan_mask(name, data)}
        SUMMARY_DIRECTORY.mkdir(exist_ok=True)
        (SUMMARY_DIRECTORY / f"{name}.json").write_text(json.dumps(summary) + "\n")
