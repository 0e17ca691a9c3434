import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy.stats import ttest_rel

from leanseg.cli import main
from leanseg.commands import compare
from leanseg.commands.evaluate import evaluate_model
from leanseg.data import find_cases
from leanseg.data.phantoms import write_phantoms
from leanseg.data.planning.fingerprint import analyze_dataset
from leanseg.data.planning.folds import make_folds
from leanseg.metrics.paired import PairedDifference
from leanseg.report.comparison import Comparison
from tests.helpers import read_csv_rows, save_json

SMALL_RUN_FLAGS = ["--max_steps", "3", "--planner.patch", "32", "--pretrained", "false", "--device", "cpu"]


@given(st.integers(0, 999), st.integers(2, 40))
def test_the_interval_is_that_of_a_paired_t_test(seed, count):
    first, second = np.random.default_rng(seed).random((2, count))
    difference = PairedDifference.from_samples(first, second)
    assert (difference.low, difference.high) == pytest.approx(tuple(ttest_rel(first, second).confidence_interval()))


@pytest.mark.parametrize(
    ("differences", "conclusion"),
    [
        ([0.04, 0.05, 0.06], "A was better than B: +0.050 Dice over 3 patients (95% interval +0.025 to +0.075)."),
        ([-0.04, -0.05, -0.06], "A was worse than B: -0.050 Dice over 3 patients (95% interval -0.075 to -0.025)."),
        (
            [0, 0.05, 0.1],
            "A was not clearly different from B: +0.050 Dice over 3 patients (95% interval -0.074 to +0.174).",
        ),
    ],
)
def test_worked_example_in_which_seeds_are_not_counted_as_patients(differences, conclusion):
    scores = [
        {"arm": arm, "labels": "all", "seed": seed, "patient": patient, "steps": 1, "seconds": 1}
        | {"dice": 0.5 + patient / 10 + (difference + 0.1 * seed) * (arm == "A")}
        for arm, seed, (patient, difference) in itertools.product("AB", (-1, 1), enumerate(differences))
    ]
    assert Comparison(scores).format_conclusions() == [conclusion]


@pytest.mark.parametrize(("kind", "count"), [("2", 2), ("loo", 4), ("9", 4)])
def test_no_image_of_a_held_out_patient_is_trained_on(tmp_path, kind, count):
    files = find_cases(write_phantoms(tmp_path, "vessels", labeled_count=9, test_count=0)).training
    entries = [{"image": str(c.image[0]), "label": str(c.label), "patient": f"p{n % 4}"} for n, c in enumerate(files)]
    unlabeled = [{"image": entry["image"], "patient": entry["patient"]} for entry in entries[7:]]
    cases = find_cases(save_json(tmp_path / "list.json", {"training": entries[:7], "unlabeled": unlabeled}))
    folds = list(make_folds(analyze_dataset(cases), kind))
    scored = [[case for group in fold.scored.values() for case in group] for fold in folds]
    assert len(folds) == count and sorted(c.name for group in scored for c in group) == [c.name for c in files[:7]]
    for fold, held_out in zip(folds, scored, strict=True):
        one_patient, all_patients = fold.get_training_cases(1), fold.get_training_cases()
        assert len({case.patient for case in one_patient.training}) == 1 and len(one_patient) == len(all_patients)
        assert not any(case.label for case in one_patient.unlabeled)
        assert not {case.patient for case in one_patient.training + one_patient.unlabeled} & {
            case.patient for case in held_out
        }


def test_an_interrupted_comparison_continues_and_can_be_extended(phantoms, tmp_path, monkeypatch, capsys):
    command = ["compare", "cfcn_liver_ct", str(phantoms["abdomen"]), str(tmp_path), "--folds", "2", *SMALL_RUN_FLAGS]
    train, trained = compare.run_workflow, []

    def record_and_train(config, cases):
        trained.append((config.entries["variant"], sorted(case.name for case in cases.training)))
        if len(trained) == 3:
            raise KeyboardInterrupt
        return train(config, cases)

    monkeypatch.setattr(compare, "run_workflow", record_and_train)
    with pytest.raises(SystemExit):
        main(command)
    main(command)
    assert [variant for variant, _ in trained] == ["default", "baseline", "default", "default", "baseline"]
    assert trained[0][1] == trained[1][1] != trained[3][1] == trained[4][1]
    assert [(row["arm"], row["patients"], row["steps"]) for row in read_csv_rows(tmp_path / "summary.csv")] == [
        ("cfcn_liver_ct", "3", "3"),
        ("baseline", "3", "3"),
    ]
    assert (tmp_path / "verdict.txt").read_text() in capsys.readouterr().out
    assert Image.open(tmp_path / "comparison.png").size == (1000, 400)

    main([*command, "--against", "baseline,c2fcn_abdomen_mr"])
    assert len(trained) == 7 and len(read_csv_rows(tmp_path / "scores.csv")) == 9
    (tmp_path / "verdict.txt").write_text("My notes.")
    with pytest.raises(SystemExit, match=r"verdict\.txt: was modified"):
        main(command)
    with pytest.raises(SystemExit, match="other budget"):
        main([*command, "--max_steps", "4"])
    with pytest.raises(SystemExit, match="other settings"):
        main([*command, "--learning_rate", "1e-4"])


def test_scores_on_test_cases_are_those_of_evaluate(phantoms, tmp_path):
    data, out = phantoms["glands"], tmp_path / "out"
    main(
        [
            "compare",
            "prs2_gland_histology",
            str(data),
            str(out),
            "--folds",
            "test",
            "--labels",
            "1,3",
            *SMALL_RUN_FLAGS,
            "--max_steps",
            "25",
        ]
    )
    tables = evaluate_model(out / "runs/baseline/labels-3_seed-0_fold-1", data, tmp_path / "scores").tables
    assert [(row["labels"], row["arm"]) for row in read_csv_rows(out / "summary.csv")][-1] == ("3", "baseline")
    assert (
        0
        < float(read_csv_rows(out / "summary.csv")[-1]["dice"])
        == pytest.approx(tables["objects"][1]["object_dice"], abs=1e-5)
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--against basline", "Did you mean 'baseline'"),
        ("--against default", "differ in name"),
        ("--folds 1", "--folds 1: needs a whole number from 2"),
        ("--labels 3", "only 2 labeled cases"),
        ("--seeds two", "--seeds two"),
        ("--overwrite", "not a setting of a comparison"),
        ("--against convcaps_hippocampus_mr --pairs.teeth 2", "pairs#teeth"),
    ],
)
def test_invalid_options_are_refused_before_any_training(phantoms, tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["compare", "cfcn_liver_ct", str(phantoms["abdomen"]), str(tmp_path / "out"), *flags.split()])
    assert not (tmp_path / "out").exists()


def test_directory_with_other_files_is_refused(phantoms):
    with pytest.raises(SystemExit, match="is not a comparison"):
        main(["compare", "cfcn_liver_ct", str(phantoms["abdomen"]), str(phantoms["abdomen"])])
