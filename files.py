"""Plumbing: the error that users see, writes that a crash cannot cut short, downloads, and CSV files."""

import csv
import gzip
import hashlib
import http.client
import json
import os
import shutil
import sys
import urllib.request
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. Commands print it as one line, with no traceback."""


@contextmanager
def reading(path: Path | str, remedy: str) -> Iterator[None]:
    """Turn whatever a parser raises on a missing or damaged file into one line that names it."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # tokenizers raises bare Exception, and torch.load half a dozen types
        raise UserError(f"{path}: cannot be read ({cause(error)}); {remedy}") from error


def cause(error: BaseException) -> str:
    """An exception in a few words."""
    text = error.strerror if isinstance(error, OSError) and error.strerror else str(error)
    return text.strip().partition("\n")[0].partition(". ")[0].rstrip(".")[:200] or type(error).__name__


@contextmanager
def atomic(path: Path) -> Iterator[IO[bytes]]:
    """Open a file that takes the place of `path` only once it is whole and on disk."""
    partial = path.with_name(f"{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def sha256(path: Path | str, opener: Callable[..., Any] = open) -> str:
    with opener(path, "rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def fetch(url: str, path: Path, checksum: str, advice: str = "") -> Path:
    """The file at `path`, or its gzipped copy beside it. If there is neither, it is downloaded."""
    for local, opener in ((path, open), (path.with_name(path.name + ".gz"), gzip.open)):
        if local.exists():
            with reading(local, "delete it to download it again"):
                if sha256(local, opener) != checksum:
                    print(f"{local}: not the publisher's file (another checksum); using it as it is", file=sys.stderr)
            return local
    download(url, path, checksum, advice)
    return path


def download(url: str, path: Path, checksum: str, advice: str) -> None:
    """Fetch `url` to `path`, which appears only if its SHA-256 is `checksum`."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with urllib.request.urlopen(url, timeout=30) as response, atomic(path) as file:
            size = int(response.headers.get("Content-Length", 0)) or None
            with tqdm.wrapattr(response, "read", total=size, desc=path.name) as stream:
                shutil.copyfileobj(stream, file)
            file.flush()
            if sha256(file.name) != checksum:
                raise OSError("wrong checksum: the file was cut short or has changed")
    except (OSError, http.client.HTTPException) as error:
        raise UserError(f"could not download {url} ({cause(error)}); save it as {path}{advice}") from error


def read_table(path: Path, columns: Sequence[str]) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row of a CSV file with its line number, by lower-case column name.

    The header is the first line that holds `columns`, so it also tells the separator.
    """
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix == ".gz" else open
    with (
        reading(path, "it must be a whole UTF-8 CSV file"),
        opener(path, "rt", encoding="utf-8-sig", newline="") as file,
    ):
        headers = (
            (number, separator, [name.strip().lower().replace(" ", "_") for name in cells])
            for number, line in zip(range(1, 101), file, strict=False)
            for separator in ",;\t|"
            for cells in csv.reader([line], delimiter=separator, skipinitialspace=True)
        )
        start, separator, names = next((h for h in headers if set(columns) <= set(h[2])), (0, "", []))
        if not names:
            raise UserError(f"{path}: no header with the columns {', '.join(columns)} in its first 100 lines")
        if twice := [name for name in columns if names.count(name) > 1]:
            raise UserError(f"{path}, line {start}: two columns are called {twice[0]}")
        needed = 1 + max(map(names.index, columns))
        reader = csv.reader(file, delimiter=separator, skipinitialspace=True, strict=True)
        line = start + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) < needed or any(cells[len(names) :]):
                        raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
                    yield line, dict(zip(names, cells, strict=False))
                line = start + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line}: {error}; is the file cut short, or a quote left open?") from error
