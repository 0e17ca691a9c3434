"""The examples and commands in the documentation run, and its links resolve."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from leanseg.bundle.catalog import find_bundle
from leanseg.bundle.config.parsing import Config, parse_overrides
from leanseg.bundle.config.settings import TrainingSettings
from leanseg.cli import main
from leanseg.data.discovery.datalist import parse_datalist
from tests.helpers import BUNDLES, run_python, train_briefly

ROOT = Path(__file__).parents[1]


def read_page(name):
    return (ROOT / "docs" / name).read_text("utf-8")


def test_the_example_datalist():
    cases = parse_datalist(json.loads(re.search(r"(?s)```json\n(.*?)```", read_page("data.md"))[1]), Path("list.json"))
    assert cases.describe_counts() == "1 training, 1 unlabeled, 1 source" and not cases.errors


@pytest.mark.parametrize("flags", re.findall(r"\| `(--(?:planner|network)\..*)` \|", read_page("methods/convcaps.md")))
def test_the_settings_for_the_capsule_papers_other_tasks(flags):
    arguments, root = shlex.split(flags), find_bundle("convcaps_hippocampus_mr")
    overrides = parse_overrides({name[2:]: value for name, value in zip(arguments[::2], arguments[1::2], strict=True)})
    config = Config.read(root, [root / "configs/paper.yaml"], overrides)
    config.parse_settings(TrainingSettings)
    assert config.build("planner").patch > 32 or config.build("network").keywords["shared_votes"] is False


def test_the_example_overlay_of_monai_components(phantoms, tmp_path):
    (tmp_path / "parts.yaml").write_text(re.search(r"(?s)```yaml\n(.*?)```", read_page("monai-parts.md"))[1])
    trainer = train_briefly("cfcn_liver_ct", phantoms["abdomen"], tmp_path / "run", overlay=tmp_path / "parts.yaml")
    assert trainer.optimizer.defaults["lr"] == 1e-3 and trainer.method.labeled.patch_transform is not None


def test_every_setting_and_variant_is_documented():
    assert [name for name in TrainingSettings.model_fields if f"`{name}`" not in read_page("settings.md")] == []
    variants = {variant for name in BUNDLES for variant in Config.read(find_bundle(name)).entries["variants"]}
    methods = "".join(path.read_text("utf-8") for path in ROOT.glob("docs/methods/*.md"))
    assert [name for name in variants if f"`{name}`" not in methods] == []


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda path: path.name)
def test_links_resolve(path):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", path.read_text("utf-8")):
        target_path = path.parent / target if target else path
        assert target_path.exists()
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target_path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w-]", "", title.lower().replace(" ", "-")) for title in titles]


@pytest.mark.parametrize(
    ("name", "program"), [("README.md", "leanseg"), ("README.md", "python"), ("docs/tutorial.md", "leanseg")]
)
def test_documented_commands_run(name, program, phantoms, tmp_path, monkeypatch):
    """Run the commands as written, with training limited to two steps."""
    monkeypatch.chdir(tmp_path)
    data = phantoms["abdomen"]
    for placeholder, source in {
        "DATA": data,
        "TEST_DATA": data,
        "SCAN_OR_DIRECTORY": data / "imagesTs",
        "bundles": ROOT / "bundles",
    }.items():
        shutil.copytree(source, placeholder)
    for line in re.findall(
        rf"(?m)^ *({program} .*)", "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / name).read_text("utf-8")))
    ):
        arguments = shlex.split(line, comments=True)[1:]
        arguments += ["--max_steps", "2"] * bool({"train", "training", "compare"} & set(arguments))
        if program == "leanseg":
            main(arguments)
        else:
            assert run_python(*arguments).returncode == 0
    assert len(list(Path("OUT").glob("*_seg.nii.gz"))) == 2 and Path("OUT/report.html").is_file()
