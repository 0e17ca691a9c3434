"""Time leanseg beside its peers, both sides in the same run, and print the tables of docs/performance.md.

    python -m tests.benchmarks.speed OUT [--tasks TASKS] [--models MODELS] [--nnunet ITS_PYTHON] [--only PART ...]

Without TASKS, a directory of datalists named liver.json and so on, steps are timed on generated data.
"""

import argparse
import contextlib
import io
from pathlib import Path

from leanseg.report.tables import format_markdown_table
from tests.benchmarks import agreement, gpu, latency, nnunet, scoring, steps
from tests.benchmarks.accuracy import TASKS

PARTS = {
    "stock": steps.compare_with_stock,
    "overhead": steps.measure_overhead,
    "literal": steps.compare_with_reference,
    "metrics": scoring.compare_metrics,
    "start": latency.time_startup,
    "commands": latency.time_commands,
    "agreement": agreement.compare_masks,
    "prediction": nnunet.compare_prediction,
    "dice": nnunet.compare_time_to_dice,
    "gpu_steps": gpu.profile_steps,
    "gpu_prediction": gpu.time_prediction,
}
REQUIRED_OPTIONS = {"commands": ["models"], "agreement": ["models", "tasks"]}
REQUIRED_OPTIONS |= {"prediction": ["models", "tasks", "nnunet"], "dice": ["tasks", "nnunet"]}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=lambda text: Path(text).absolute())
    parser.add_argument("--tasks", type=lambda text: Path(text).absolute())
    parser.add_argument("--nnunet", help="the Python of an environment with nnunetv2")
    parser.add_argument("--minutes", type=float, default=10, help="for which nnU-Net trains")
    parser.add_argument("--models", type=Path, help="the accuracy benchmark's OUT, with a trained bundle for each task")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--float32", action="store_true", help="time steps as a CPU without bfloat16 takes them")
    parser.add_argument("--only", nargs="+", choices=PARTS, default=[p for p in PARTS if not p.startswith("gpu")])
    parser.add_argument("--task_names", nargs="+", choices=TASKS, default=list(TASKS))
    options = parser.parse_args()
    options.model = lambda task: options.models.absolute() / task / "bundle"
    for name in options.only:
        if missing := [f"--{option}" for option in REQUIRED_OPTIONS.get(name, ()) if not getattr(options, option)]:
            print(f"## {name}\n\nSkipped: it needs {' and '.join(missing)}.\n")
            continue
        with contextlib.redirect_stdout(io.StringIO()):
            rows = list(PARTS[name](options))
        print(f"## {name}\n\n{format_markdown_table(rows)}\n".replace("\\`", "`"), flush=True)
