"""Train each bundle on its task, score the test cases, and measure how well confidence ranks them.

    python -m tests.benchmarks.accuracy TASKS OUT [--minutes 10] [--only liver retina] [--bundle NAME]

TASKS is a directory of datalists named liver.json, abdomen.json and so on.
A task that is already in OUT is not trained again.
"""

import argparse
import json
import re
from collections import defaultdict
from pathlib import Path
from statistics import mean

from scipy.stats import spearmanr

from leanseg.bundle.catalog import find_bundle
from leanseg.report.tables import format_markdown_table
from tests.benchmarks.measure import measure_command
from tests.helpers import read_csv_rows

TASKS = {
    "liver": "cfcn_liver_ct",
    "abdomen": "c2fcn_abdomen_mr",
    "retina": "jointloss_retina_fundus",
    "hippocampus": "convcaps_hippocampus_mr",
    "glands": "prs2_gland_histology",
    "coronary": "cscada_coronary_xa",
    "cardiac": "cscada_cardiac_mr",
}


def benchmark_task(task, bundle, datalist, directory, minutes):
    def run_monai(run_id, config, output, *extra_arguments):
        return measure_command(
            "-m",
            "monai.bundle",
            "run",
            run_id,
            "--config_file",
            config,
            "--datalist",
            datalist,
            "--output_dir",
            output,
            *extra_arguments,
        )

    run, record = directory / "bundle", directory / "training.json"
    if not record.exists():
        record.write_text(
            json.dumps(run_monai("training", find_bundle(bundle) / "configs/train.yaml", run, "--max_minutes", minutes))
        )
    seconds, peak, log = json.loads(record.read_text())
    run_monai("inference", run / "configs/inference.yaml", directory / "masks")
    run_monai("evaluation", run / "configs/evaluate.yaml", directory / "scores")

    objects, by_case = (directory / "scores/objects.csv").exists(), defaultdict(list)
    column = "object_dice" if objects else "dice"
    for row in read_csv_rows(directory / "scores" / ("object_cases.csv" if objects else "cases.csv")):
        by_case[row["case"]] += [float(row[column])] if row[column] else []
    dice = {case: mean(values) for case, values in by_case.items()}
    checks = {row["case"]: row for row in read_csv_rows(directory / "masks/volumes.csv")}
    groups = [[dice[case] for case in dice if bool(checks[case]["to_check"]) == flagged] for flagged in (True, False)]
    return {
        "task": task,
        "Dice": float(read_csv_rows(directory / "scores/objects.csv")[0][column]) if objects else mean(dice.values()),
        "steps": int(re.search(r"after (\d+) steps", log)[1]),
        "seconds": round(seconds),
        "peak GB": round(peak, 1),
        "Spearman": float(spearmanr([float(checks[case]["confidence"]) for case in dice], list(dice.values()))[0]),
        "flagged": f"{len(groups[0])} of {len(dice)}",
        **{
            name: mean(group) if group else float("nan")
            for name, group in zip(("Dice flagged", "Dice others"), groups, strict=True)
        },
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("tasks", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--only", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--bundle", help="in place of each task's own")
    arguments = parser.parse_args()
    table = []
    for name in arguments.only:
        (arguments.out / name).mkdir(parents=True, exist_ok=True)
        bundle = arguments.bundle or TASKS[name]
        table.append(
            benchmark_task(name, bundle, arguments.tasks / f"{name}.json", arguments.out / name, arguments.minutes)
        )
    print(format_markdown_table(table))
