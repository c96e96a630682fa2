"""Data files: downloaded once, checked, and unpacked."""

import gzip
import hashlib
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm
lazy from huggingface_hub.file_download import http_get

from files.errors import notice, reading
from files.writes import atomic

REDOWNLOAD = "delete it to download it again"


def existing(path: Path) -> Path | None:
    """The file at `path`, or its gzipped copy beside it."""
    return next(filter(Path.exists, [path, Path(f"{path}.gz")]), None)


def matches(path: Path, checksum: str | None, opener: Any = open) -> bool:
    with opener(path, "rb") as file:
        return not checksum or hashlib.file_digest(file, "sha256").hexdigest() == checksum


def fetch(url: str, path: Path, checksum: str | None, advice: str = "") -> Path:
    """The file at `path`, plain or gzipped. If need be it is downloaded, whole or not at all."""
    if local := existing(path):
        with reading(local, REDOWNLOAD):
            if not matches(local, checksum, open if local == path else gzip.open):
                notice(f"{local}: not the publisher's file (another checksum); using it as it is")
        return local

    path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file, reading(url, f"download it yourself and save it as {path}{advice}"):
        # This retries, from where it was cut off.
        http_get(url, file, displayed_filename=path.name, tqdm_class=tqdm)
        file.flush()
        if not matches(Path(file.name), checksum):
            raise OSError("wrong checksum: the file was cut short or has changed")
    return path


@contextmanager
def unpacked(archive: Path, member: str) -> Iterator[Path]:
    """A zip's one file, or a tar's one folder, in a place that the archive cannot write outside."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, member)
        with reading(archive, REDOWNLOAD):
            if archive.suffix == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extract(member, folder)
            else:
                shutil.unpack_archive(archive, folder)
            path.stat()  # raises if the archive lacks it
        yield path
