"""Write and read a bundle as one zip with checksums."""

import atexit
import hashlib
import re
import shutil
import tempfile
import zipfile
import zlib
from functools import cache
from pathlib import Path

from ..errors import InputError
from ..limits import MAX_BUNDLE_BYTES

CHECKSUMS = "SHA256SUMS"
METADATA = "configs/metadata.json"
_DATA_FILE_PATTERN = re.compile(r"(configs|models|docs)/[\w-]+\.(ya?ml|json|conf|pt|ts|md|txt)|LICENSE")


def write_zip(directory: Path, root_name: str, path: Path) -> None:
    """Write a zip with a checksum file, and without timestamps or owners.

    Args:
        directory: the directory whose files are included.
        root_name: the name of the zip's top-level directory.
        path: the zip file.
    """
    files = sorted(filter(Path.is_file, directory.rglob("*")))
    contents = {file.relative_to(directory).as_posix(): file.read_bytes() for file in files}
    checksums = "".join(f"{hashlib.sha256(content).hexdigest()}  {name}\n" for name, content in contents.items())
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in (contents | {CHECKSUMS: checksums.encode()}).items():
            entry = zipfile.ZipInfo(f"{root_name}/{name}")
            entry.external_attr = 0o100644 << 16
            archive.writestr(entry, content, zipfile.ZIP_DEFLATED)


def extract_bundle(path: Path) -> Path:
    """Return a temporary directory with the zip's verified configs, weights and model card. No code is extracted."""
    stat = path.stat()
    try:
        return _extract_data_files(path.absolute(), stat.st_mtime_ns, stat.st_size)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: is not a zip, or is damaged or truncated ({error}).") from error


@cache
def _extract_data_files(path: Path, *_cache_key: int) -> Path:
    with zipfile.ZipFile(path) as archive:
        members = [member for member in archive.namelist() if not member.startswith("__MACOSX")]
        prefixes = {member.removesuffix(METADATA) for member in members if member.endswith(METADATA)}
        if len(prefixes) != 1:
            raise InputError(f"{path}: holds {len(prefixes)} bundles, but exactly one is required.")
        prefix = prefixes.pop()
        if prefix + CHECKSUMS not in members:
            raise InputError(
                f"{path}: has no {CHECKSUMS} file, so its checksums cannot be verified. Ask for a zip that "
                "'leanseg pack' wrote. If you trust this one, unzip it and pass the directory."
            )
        names = [member.removeprefix(prefix) for member in members if member.startswith(prefix)]
        names = [CHECKSUMS, *filter(_DATA_FILE_PATTERN.fullmatch, names)]
        if sum(archive.getinfo(prefix + name).file_size for name in names) > MAX_BUNDLE_BYTES:
            raise InputError(f"{path}: unpacks to more than the limit of {MAX_BUNDLE_BYTES >> 30} GiB.")
        directory = Path(tempfile.mkdtemp(prefix="leanseg-")) / path.name
        atexit.register(shutil.rmtree, directory.parent, ignore_errors=True)
        for name in names:
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            with archive.open(prefix + name) as source, (directory / name).open("wb") as target:
                shutil.copyfileobj(source, target)
    _verify_checksums(directory, names[1:], path)
    return directory


def _verify_checksums(directory: Path, names: list[str], zip_path: Path) -> None:
    """Require that the data files in the checksum file are exactly the extracted ``names``, with equal digests."""
    lines = re.findall(r"(\w{64})  (.+)", (directory / CHECKSUMS).read_text("utf-8", "replace"))
    expected = {name: digest for digest, name in lines if _DATA_FILE_PATTERN.fullmatch(name)}
    actual = {name: hashlib.sha256((directory / name).read_bytes()).hexdigest() for name in names}
    for name in expected | actual:
        if expected.get(name) != actual.get(name):
            cause = "has changed since the bundle was packed" if name in expected else f"is not listed in {CHECKSUMS}"
            raise InputError(f"{zip_path}: {name} {cause}, so the checksum verification failed. Ask for the zip again.")
