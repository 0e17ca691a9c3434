"""Run the example in docs/adding-a-method.md."""

import re
import shlex
import sys
from pathlib import Path

from leanseg.cli import main
from tests.helpers import load_weights

PAGE = Path(__file__).parents[2] / "docs" / "adding-a-method.md"


def read_code_block(language):
    return re.search(rf"(?s)```{language}\n(.*?)```", PAGE.read_text("utf-8"))[1]


def test_the_example_method_trains_a_bundle_that_predicts_without_it(phantoms, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    Path("entropy_minimization.py").write_text(read_code_block("python"))
    Path("entropy.yaml").write_text(read_code_block("yaml"))
    command = read_code_block("sh").replace("DATA", shlex.quote(str(phantoms["vessels"])))
    settings = ["--max_steps", "3", "--planner.patch", "32", "--device", "cpu"]
    main([*shlex.split(command)[2:], *settings])
    main([*shlex.split(command.replace("RUN", "BASELINE"))[2:], *settings, "--variant", "baseline"])
    weights, baseline_weights = (load_weights(Path(name))["head.0.weight"] for name in ("RUN", "BASELINE"))
    assert weights.isfinite().all() and not weights.equal(baseline_weights)

    Path("entropy_minimization.py").unlink()
    del sys.modules["entropy_minimization"]
    main(["predict", "RUN", str(phantoms["vessels"] / "imagesTs"), "OUT"])
    assert len(list(Path("OUT").glob("*_seg.png"))) == 2
