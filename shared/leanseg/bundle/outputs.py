"""Output directories in which a command replaces only the files that it wrote itself."""

import hashlib
import json
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel, Field, TypeAdapter

from ..errors import InputError, raise_validation_errors
from ..io import write_text
from ..io.discover import get_format_suffix

STATE_DIRECTORY = ".leanseg"
"""The hidden subdirectory with the lock file, the manifest and the staged files."""
_MANIFEST = f"{STATE_DIRECTORY}/manifest.json"
_STAGING = f"{STATE_DIRECTORY}/staging"

FileStatus = Literal["missing", "unchanged", "modified", "foreign"]


class FileRecord(BaseModel):
    """The manifest entry of one output file.

    Attributes:
        kind: the type of output, such as ``mask`` or ``scores``.
        source: an identifier of the input. Only an output with the same ``source`` may replace the file.
        model: the digest of the model that produced the file, if any.
        details: JSON data that a later run of the same command needs.
        sha256: the digest of the file's content when it was written.
    """

    kind: str
    source: str = ""
    model: str = ""
    details: dict[str, Any] = Field(default_factory=dict)
    sha256: str = ""


_RECORDS = TypeAdapter(dict[str, FileRecord])


def compute_file_digest(path: Path) -> str:
    """Return the SHA-256 digest of a file's content."""
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def read_manifest(root: Path) -> dict[str, FileRecord]:
    """Return the records of ``root`` by relative POSIX path. Without a valid manifest, no file counts as an output."""
    try:
        records = _RECORDS.validate_python(json.loads((root / _MANIFEST).read_bytes()))
    except (OSError, ValueError):
        return {}
    return {name: record for name, record in records.items() if not Path(name).anchor and ".." not in Path(name).parts}


def make_output_filter(*kinds: str) -> Callable[[Path], bool]:
    """Return a function that tests whether a manifest above a file records it as an output of one of ``kinds``."""
    get_records = cache(read_manifest)

    def is_output(file: Path) -> bool:
        file = file.absolute()
        records = (get_records(root).get(file.relative_to(root).as_posix()) for root in file.parents)
        return any(record and record.kind in kinds for record in records)

    return is_output


@contextmanager
def lock_directory(root: Path, timeout: float = 0) -> Iterator[None]:
    """Create ``root`` and hold an exclusive lock on it. The operating system releases the lock if the process dies.

    Args:
        root: the directory. If it is new and stays empty, it is removed again.
        timeout: seconds to wait for another process's lock before raising ``InputError``.
    """
    if root.exists() and not root.is_dir():
        raise InputError(f"{root}: is a file, but the output must be a directory.")
    is_new = not root.exists()
    (root / STATE_DIRECTORY).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(root / STATE_DIRECTORY / "lock").acquire(timeout)
    except Timeout:
        raise InputError(
            f"{root}: is in use by another leanseg command. Wait for it to end, or choose another output directory."
        ) from None
    with lock:
        try:
            yield
        finally:
            shutil.rmtree(root / (_STAGING if (root / _MANIFEST).exists() else STATE_DIRECTORY), ignore_errors=True)
            if is_new:
                with suppress(OSError):
                    root.rmdir()


class OutputDirectory:
    """A locked directory and its manifest. Files are staged under hidden names, and ``commit`` publishes them together.

    Use :func:`open_output_directory` to get one. File names are POSIX paths relative to ``root``.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self.records = {name: record for name, record in read_manifest(root).items() if (root / name).is_file()}
        self._staged: dict[str, tuple[Path, FileRecord]] = {}
        self._counter = count()

    def get_status(self, name: str) -> FileStatus:
        """Compare a file with its record. A ``foreign`` file has none."""
        path = self.root / name
        if not (path.exists() or path.is_symlink()):
            return "missing"
        if name not in self.records or not path.is_file():
            return "foreign"
        return "unchanged" if compute_file_digest(path) == self.records[name].sha256 else "modified"

    def list_names(self, kind: str) -> list[str]:
        """Return the names of the recorded files of one ``kind``."""
        return [name for name, record in self.records.items() if record.kind == kind]

    def find_conflicts(self, names: Iterable[str], source: str | None = None) -> list[str]:
        """Return an error message for each file that must not be replaced by an output of ``source`` (None: any)."""
        errors = []
        for name in names:
            status = self.get_status(name)
            if status == "foreign":
                cause = "already exists, and is not recorded as an output of leanseg (0.3.0 kept no record)"
            elif status == "modified":
                cause = "was modified after leanseg wrote it"
            elif status == "unchanged" and source not in (None, self.records[name].source):
                cause = "is the result for another input"
            else:
                continue
            errors.append(f"{self.root / name}: {cause}, so it is not overwritten. Move it, or choose another output.")
        return errors

    def check_replaceable(self, names: Iterable[str], source: str | None = None) -> None:
        """Raise an ``InputError`` that lists the conflicts of ``find_conflicts``, if there are any."""
        raise_validation_errors(self.find_conflicts(names, source))

    @contextmanager
    def stage_file(self, name: str, record: FileRecord) -> Iterator[Path]:
        """Yield a hidden path with the suffix of ``name`` to write to. The next ``commit`` publishes it as ``name``."""
        path = self.root / _STAGING / f"{next(self._counter)}{get_format_suffix(Path(name)) or Path(name).suffix}"
        path.parent.mkdir(exist_ok=True)
        yield path
        self._staged[name] = path, record.model_copy(update={"sha256": compute_file_digest(path)})

    def commit(self, obsolete_names: Iterable[str] = ()) -> None:
        """Publish the staged files, and delete those of ``obsolete_names`` that are unchanged outputs.

        Old files are deleted before new ones appear, so an interruption never leaves a mixture of both.
        """
        raise_validation_errors(
            [
                error
                for name, (_, record) in self._staged.items()
                for error in self.find_conflicts([name], record.source)
            ]
        )
        deleted_names = [name for name in obsolete_names if self.get_status(name) == "unchanged"]
        for name in reversed([*deleted_names, *self._staged]):
            (self.root / name).unlink(missing_ok=True)
            self.records.pop(name, None)
        self.records |= {name: record for name, (_, record) in self._staged.items()}
        self._write_manifest()
        for name, (path, _) in self._staged.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, self.root / name)
        self._staged.clear()

    def record_file(self, name: str, record: FileRecord) -> None:
        """Record a file that the caller has written in place."""
        self.records[name] = record.model_copy(update={"sha256": compute_file_digest(self.root / name)})
        self._write_manifest()

    def _write_manifest(self) -> None:
        write_text(self.root / _MANIFEST, json.dumps({name: vars(record) for name, record in self.records.items()}))


@contextmanager
def open_output_directory(root: Path, timeout: float = 0) -> Iterator[OutputDirectory]:
    """Lock ``root`` as :func:`lock_directory` does, and read its manifest. Uncommitted files are discarded on exit."""
    with lock_directory(root, timeout):
        yield OutputDirectory(root)
