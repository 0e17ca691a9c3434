"""Simulate an annotator who reveals the true label of each chosen slice, and score the resulting models.

    python -m tests.benchmarks.annotator TASKS/abdomen.full.json OUT [--seeds 0 1 2] [--steps 300]

The datalist must have a whole label for every training case. Each result is a file in OUT, so a repeated command
continues, and processes with different seeds or tasks can share OUT. The table covers all seeds that OUT holds.
"""

import argparse
import json
import logging
import shutil
import tempfile
from collections import defaultdict
from functools import cache
from pathlib import Path
from statistics import mean, stdev

import numpy as np

from leanseg.bundle.auto import choose_bundle_for_images
from leanseg.bundle.files import load_predictor
from leanseg.commands.train import train_model
from leanseg.data import find_cases
from leanseg.engine.devices import choose_device
from leanseg.engine.selection.features import get_slice_axis
from leanseg.engine.selection.ranking import SampleRanker
from leanseg.errors import logger
from leanseg.io import get_mask_suffix, read_label, write_mask, write_text
from leanseg.report.tables import format_markdown_table
from tests.helpers import compute_dice

STRATEGIES = ("suggest", "diversity", "random")
IGNORE_CODE = 255


@cache
def read_case(case):
    """Return a case's image and its ``(k, j, i)`` label codes."""
    scan, _ = case.read(warn=False)
    return scan, read_label(case.label, scan).data[0].astype(np.uint8)


def split_pool(cases, options, seed):
    """Return the pool and the scored cases. Tuning patients are the same for all seeds, and are not in the pool."""
    pool, scored = cases.training, cases.test
    if options.split == "tuning":
        patients = sorted({case.patient or case.name for case in pool})
        held_out = set(np.random.default_rng(0).permutation(patients)[: round(0.3 * len(patients))])
        scored = [case for case in pool if (case.patient or case.name) in held_out]
        pool = [case for case in pool if case not in scored]
    return sample_cases(pool, options.pool, seed), sample_cases(scored, options.scored, 0)


def sample_cases(cases, max_count, seed):
    return [cases[index] for index in sorted(np.random.default_rng(seed).permutation(len(cases))[:max_count])]


def group_by_case(pool, slices):
    indices = defaultdict(list)
    for case_index, slice_index in slices:
        indices[pool[case_index]].append(slice_index)
    return dict(indices)


def choose_random_slices(pool, count, seed):
    """Return the first ``count`` of a random order of all ``(case index, slice index)`` pairs."""
    scans = [read_case(case)[0] for case in pool]
    slices = [[number, index] for number, scan in enumerate(scans) for index in range(scan.shape[get_slice_axis(scan)])]
    return np.random.default_rng(seed).permutation(slices)[:count].tolist()


def extend_slices(ranker, pool, slices, count, predictor=None):
    suggestions = ranker.rank_slices(pool, count - len(slices), group_by_case(pool, slices), predictor)
    return slices + [[pool.index(item.case), item.index] for item in suggestions]


def write_datalist(directory, cases, pool, slices, test_cases=()):
    """Write labels that reveal only ``slices``, and a datalist in which the rest of the pool is unlabeled."""

    def describe_case(case, label=None):
        return {"image": list(map(str, case.image)), "label": label and str(label), "patient": case.patient}

    labeled_slices, training = group_by_case(pool, slices), []
    for case, indices in labeled_slices.items():
        scan, codes = read_case(case)
        partial, axis = np.full_like(codes, IGNORE_CODE), get_slice_axis(scan)
        np.moveaxis(partial, axis, 0)[indices] = np.moveaxis(codes, axis, 0)[indices]
        name = f"labels/{pool.index(case)}{get_mask_suffix(scan)}"
        write_mask(partial, scan, directory / name)
        training.append(describe_case(case, name))
    names = {code: cases.classes.names[index] for code, index in cases.classes.code_to_index.items()}
    content = {
        "modality": cases.modality,
        "labels": names | {IGNORE_CODE: "ignore"},
        "training": training,
        "unlabeled": [describe_case(case) for case in pool if case not in labeled_slices],
        "test": [describe_case(case, case.label) for case in test_cases],
    }
    write_text(directory / "dataset.json", json.dumps(content, indent=1))
    return directory / "dataset.json"


def score_model(predictor, cases):
    """Return the mean over cases of the mean Dice of the structures that the label contains."""
    scores = []
    for scan, codes in map(read_case, cases):
        mask = predictor(scan).mask
        scores.append(mean(compute_dice(mask == code, codes == code) for code in np.unique(codes[codes > 0])))
    return mean(scores)


def run_seed(cases, options, seed, ranker, directory):
    """Run each strategy's rounds. ``suggest`` and ``diversity`` share the first round, in which no model exists."""
    pool, scored = split_pool(cases, options, seed)
    bundle = options.bundle or choose_bundle_for_images(pool, len(cases.classes) - 1)
    settings = {"validation_fraction": 0, "max_steps": options.steps, "seed": seed, "device": options.device}
    settings |= dict(setting.split("=", 1) for setting in options.set)
    for strategy in options.strategies:
        slices, run = [], None
        for count in options.counts:
            name = "diversity" if strategy == "suggest" and run is None else strategy
            previous_run, run = run, directory / f"seed{seed}" / f"{name}{count}"
            result_path = run.with_name(f"{strategy}{count}.json")
            if not run.with_suffix(".json").exists():
                if strategy == "random":
                    slices = choose_random_slices(pool, count, seed)
                else:
                    predictor = load_predictor(previous_run, options.device) if name == "suggest" else None
                    slices = extend_slices(ranker, pool, slices, count, predictor)
                shutil.rmtree(run, ignore_errors=True)
                with tempfile.TemporaryDirectory() as data:
                    train_model(bundle, write_datalist(Path(data), cases, pool, slices), run, **settings)
                shutil.rmtree(run / "training")
                dice = score_model(load_predictor(run, options.device), scored)
                write_text(run.with_suffix(".json"), json.dumps({"slices": slices, "dice": dice}))
            result = json.loads(run.with_suffix(".json").read_text())
            write_text(result_path, json.dumps(result))
            slices = result["slices"]
            print(f"seed {seed}, {strategy}, {count} slices: Dice {result['dice']:.3f}", flush=True)


def format_results(directory, counts):
    """Return a Markdown table of the mean and standard deviation of Dice over the seeds."""

    def format_cell(strategy, count):
        scores = [json.loads(path.read_text())["dice"] for path in directory.glob(f"seed*/{strategy}{count}.json")]
        deviation = f" ± {stdev(scores):.3f}" if len(scores) > 1 else ""
        return f"{mean(scores):.3f}{deviation} (n={len(scores)})" if scores else "-"

    rows = [
        {"Strategy": strategy, **{f"{count} slices": format_cell(strategy, count) for count in counts}}
        for strategy in STRATEGIES
    ]
    return f"{directory.name}\n\n{format_markdown_table(rows)}"


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("datalist", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--strategies", nargs="+", choices=STRATEGIES, default=STRATEGIES)
    parser.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2], help="with none, only print the table")
    parser.add_argument("--counts", nargs="+", type=int, default=[10, 20, 40], help="the total after each round")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--bundle", help="by default, the choice of auto")
    parser.add_argument("--pool", type=int, help="the number of scans to choose from, sampled for each seed")
    parser.add_argument("--split", choices=("test", "tuning"), default="test", help="the cases to score")
    parser.add_argument("--scored", type=int, help="the maximum number of cases to score")
    parser.add_argument("--set", nargs="+", default=[], metavar="NAME=VALUE", help="further training settings")
    parser.add_argument("--write-datalist", type=int, metavar="COUNT", help="only write COUNT slices' labels to OUT")
    return parser.parse_args()


def main():
    options = parse_arguments()
    logger.setLevel(logging.ERROR)
    cases, ranker = find_cases(options.datalist), SampleRanker(choose_device(options.device))
    if options.write_datalist:
        pool, scored = split_pool(cases, options, options.seeds[0])
        print(write_datalist(options.out, cases, pool, extend_slices(ranker, pool, [], options.write_datalist), scored))
        return
    parts = [f"{name}={value}" for name in ("steps", "bundle", "pool", "scored") if (value := getattr(options, name))]
    rounds = "+".join(map(str, options.counts))
    directory = options.out / ",".join([options.datalist.stem, options.split, rounds, *parts, *options.set])
    for seed in options.seeds:
        run_seed(cases, options, seed, ranker, directory)
    print(format_results(directory, options.counts))


if __name__ == "__main__":
    main()
