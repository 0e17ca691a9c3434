"""A run directory has one writer, and never loses a model or the user's text."""

import os
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.files import load_plan_and_network
from leanseg.bundle.outputs import lock_directory
from leanseg.bundle.runs.card_updates import merge_model_card
from leanseg.commands.train import train_model
from leanseg.errors import InputError, TrainingInterrupted
from tests.helpers import Killed, assert_same_weights, load_weights

CFCN = "cfcn_liver_ct"
SETTINGS = {"max_steps": 2, "planner#patch": 32, "amp": False, "device": "cpu", "variant": "baseline"}
SETTINGS["network"] = {"_target_": "UNet", "channels": [4, 8], "strides": [2]}
SEND_SIGTERM = {
    "imports": ["$from ignite.engine import Events", "$import signal"],
    "initialize": "$@train#trainer.add_event_handler(Events.STARTED, signal.raise_signal, signal.SIGTERM)",
}


@pytest.fixture(scope="module")
def finished_run(phantoms, tmp_path_factory):
    return train_model(CFCN, phantoms["abdomen"], tmp_path_factory.mktemp("run"), **SETTINGS).directory


@pytest.fixture
def run(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "run")


def test_second_training_into_a_locked_directory_is_refused(phantoms, tmp_path):
    with lock_directory(tmp_path), pytest.raises(InputError, match="in use by another"):
        train_model(CFCN, phantoms["abdomen"], tmp_path, **SETTINGS)


def test_overwrite_leaves_the_old_or_the_new_model_at_every_file_operation(run, phantoms, monkeypatch):
    user_files = [run / name for name in ("notes.txt", "models/mine.pt", "training/tensorboard/mine.txt")]
    for path in user_files:
        path.write_text("mine")
    (run / "docs/README.md").write_text("My card.")
    states = []

    def read_state():
        root = find_bundle(run)
        return tuple((root / name).read_bytes() for name in ("models/model.pt", "models/plan.json", "docs/README.md"))

    def observe(function):
        def observed_function(*args, **kwargs):
            function(*args, **kwargs)
            states.append(read_state())

        return observed_function

    old_state = read_state()
    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink"):
            patch.setattr(os, name, observe(getattr(os, name)))
        train_model(CFCN, phantoms["abdomen"], run, overwrite=True, init_from=run, seed=1, **SETTINGS)
    assert list(dict.fromkeys(states)) == [old_state, read_state()]
    assert find_bundle(run) == run and not (run / "training/replacement").exists()
    assert [path.read_text() for path in user_files] == ["mine"] * 3
    assert [path.read_text() for path in run.glob("training/replaced_card_*.md")] == ["My card."]


def test_interrupted_overwrite_keeps_the_old_model_and_resumes(run, phantoms, monkeypatch):
    old_weights, settings = load_weights(run), SETTINGS | {"init_from": run, "seed": 1}
    with pytest.raises(TrainingInterrupted):
        train_model(CFCN, phantoms["abdomen"], run, overlay=SEND_SIGTERM, overwrite=True, **settings)
    assert_same_weights(load_weights(run), old_weights)
    assert load_plan_and_network(run)[0].reference is not None
    assert load_plan_and_network(run / "training/replacement")[0].reference is None

    def kill(*_):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr("leanseg.bundle.runs.directory.copy_file", kill)
        train_model(CFCN, phantoms["abdomen"], run, resume=True, **settings)
    new_weights = load_plan_and_network(run)[1].state_dict()
    result = train_model(CFCN, phantoms["abdomen"], run, resume=True, **settings)
    assert result.steps == 2 and result.plan.reference is not None
    assert_same_weights(load_weights(run), new_weights)
    assert any(not new_weights[name].equal(old_weights[name]) for name in old_weights)


def test_resume_keeps_the_users_text_in_the_model_card(run, phantoms):
    path = run / "docs/README.md"
    edited = path.read_text().replace("## Scores\n", "Trained on ward 3.\n\n## Scores\n") + "\n## Contact\n\nRoom 12.\n"
    path.write_text(edited)
    train_model(CFCN, phantoms["abdomen"], run, resume=True, **SETTINGS | {"max_steps": 3})
    card = path.read_text()
    assert card.count("Trained on ward 3.") == 1 and card.endswith("## Contact\n\nRoom 12.\n")
    assert "3 steps" in card and "2 steps" not in card and "UNFINISHED" not in card


@given(st.integers(0, 8), st.sampled_from(["A note.", "## Notes", "| my | row |"]))
def test_merged_card_has_the_new_text_and_the_added_line(index, user_line):
    previous = "# Title\n\n## Training\n\n| steps | 2 |\n\n## Limits\n\nNone.\n"
    lines = previous.splitlines()
    lines.insert(index, user_line)
    merged = merge_model_card("\n".join(lines) + "\n", previous, previous.replace("| 2 |", "| 3 |"))
    assert merged.count(user_line) == merged.count("| steps | 3 |") == merged.count("None.") == 1
