"""Data files: downloaded once, checked, and unpacked."""

import gzip
import hashlib
import math
import shutil
import tempfile
import urllib.error
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tqdm import tqdm

from files.errors import notice, reading
from files.writes import atomic

MIB = 2**20
REDOWNLOAD = "delete it to download it again"


def existing(path: Path) -> Path | None:
    """The file at `path`, or its gzipped copy beside it."""
    return next(filter(Path.exists, [path, Path(f"{path}.gz")]), None)


def fetch(url: str, path: Path, checksum: str | None, advice: str = "") -> Path:
    """The file at `path`, plain or gzipped. If need be it is downloaded, whole or not at all."""
    if local := existing(path):
        opener: Any = open if local == path else gzip.open
        with reading(local, REDOWNLOAD), opener(local, "rb") as file:
            if checksum and hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                notice(f"{local}: not the publisher's file (another checksum); using it as it is")
        return local

    with reading(url, f"download it yourself and save it as {path}{advice}"):
        try:
            response = urllib.request.urlopen(url, timeout=30)
        except urllib.error.HTTPError as refusal:
            refusal.close()  # it holds the connection
            raise
        with response:
            size = int(response.headers.get("Content-Length", 0))
            chunks = iter(lambda: response.read(MIB), b"")
            content = b"".join(tqdm(chunks, path.name, math.ceil(size / MIB), unit="MiB"))
        if len(content) < size or checksum not in (None, hashlib.sha256(content).hexdigest()):
            raise OSError("wrong checksum: the file was cut short or has changed")
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(content)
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
