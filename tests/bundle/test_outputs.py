import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leanseg.bundle.outputs import FileRecord, lock_directory, open_output_directory
from leanseg.errors import InputError


def write_output(root, name, text, source="a"):
    with open_output_directory(root) as outputs:
        with outputs.stage_file(name, FileRecord(kind="text", source=source)) as path:
            path.write_text(text)
        outputs.commit()


@given(st.lists(st.tuples(st.sampled_from(["user", "delete", "a", "b"]), st.sampled_from(["x.csv", "sub/ä.csv"]))))
def test_a_file_is_replaced_only_if_it_is_an_unchanged_output_of_the_same_source(operations):
    with tempfile.TemporaryDirectory() as directory:
        root, owners, expected = Path(directory), {}, {}
        (root / "sub").mkdir()
        for index, (actor, name) in enumerate(operations):
            if actor == "delete":
                (root / name).unlink(missing_ok=True)
                owners.pop(name, None), expected.pop(name, None)
                continue
            if actor == "user":
                (root / name).write_text(str(index))
            elif owners.get(name, actor) == actor:
                write_output(root, name, str(index), actor)
            else:
                with pytest.raises(InputError, match="not overwritten"):
                    write_output(root, name, str(index), actor)
                continue
            owners[name], expected[name] = actor, str(index)
        assert {path.relative_to(root).as_posix(): path.read_text() for path in root.rglob("*.csv")} == expected


def test_a_failure_before_the_commit_changes_nothing(tmp_path):
    write_output(tmp_path / "old", "x.csv", "old")
    for root in (tmp_path / "old", tmp_path / "new"):
        with pytest.raises(KeyError), open_output_directory(root) as outputs:
            with outputs.stage_file("x.csv", FileRecord(kind="text", source="a")) as path:
                path.write_text("new")
            raise KeyError
    assert [path.read_text() for path in tmp_path.rglob("*.csv")] == ["old"] and not (tmp_path / "new").exists()


def test_a_damaged_manifest_protects_every_file(tmp_path):
    write_output(tmp_path, "x.csv", "old")
    (tmp_path / ".leanseg/manifest.json").write_text("[1")
    with pytest.raises(InputError, match="not recorded"):
        write_output(tmp_path, "x.csv", "new")


def test_the_lock_excludes_another_process_until_that_is_killed(tmp_path):
    (tmp_path / ".leanseg").mkdir()
    code = "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
    arguments = [sys.executable, "-c", code, tmp_path / ".leanseg/lock"]
    with subprocess.Popen(arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(InputError, match="in use"), lock_directory(tmp_path):
            pass
        process.kill()
    write_output(tmp_path, "x.csv", "new")
    assert (tmp_path / "x.csv").read_text() == "new"
