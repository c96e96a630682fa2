"""Plumbing: what users see when things go wrong, writes that a crash cannot cut short, and downloads."""

import gzip
import hashlib
import json
import os
import re
import shutil
import sys
import tempfile
import urllib.request
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

import torch
from tqdm import tqdm


class UserError(Exception):
    """Something the user can put right. Commands print it as one line, with no traceback."""


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return re.sub("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]", lambda m: ascii(m[0])[1:-1], text)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr)


@contextmanager
def command(interrupted: str = "interrupted") -> Iterator[None]:
    """Around a command: whatever the user can put right ends it with one line."""
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")  # for a terminal that lacks a character
    try:
        yield
        sys.stdout.flush()
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except torch.OutOfMemoryError:
        sys.exit("error: out of memory; lower --batch-tokens and --resume, or start again with a lower --max-length")
    except BrokenPipeError:  # as in `| head`. Python would flush, and fail, once more on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        sys.exit(printable(f"error: {error.filename or 'cannot write'}: {cause(error)}; mend that, then try again"))
    except KeyboardInterrupt:
        print(f"\n{interrupted}", file=sys.stderr)
        sys.exit(130)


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
    except (OSError, RuntimeError) as error:  # torch.save reports a full disk as the latter
        raise UserError(f"{path}: cannot be written ({cause(error)}); make room, then rerun or --resume") from error
    finally:
        partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as file:
        file.write(text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


def existing(path: Path) -> Path | None:
    """The file at `path`, or its gzipped copy beside it."""
    return next((local for local in (path, path.with_name(path.name + ".gz")) if local.exists()), None)


def fetch(url: str, path: Path, checksum: str | None, advice: str = "") -> Path:
    """The file at `path`, plain or gzipped. If it is not there it is downloaded, and appears only if it is whole."""
    if local := existing(path):
        opener: Any = open if local == path else gzip.open
        with reading(local, "delete it to download it again"), opener(local, "rb") as file:
            if checksum and hashlib.file_digest(file, "sha256").hexdigest() != checksum:
                notice(f"{local}: not the publisher's file (another checksum); using it as it is")
        return local
    with reading(url, f"download it yourself and save it as {path}{advice}"):
        with urllib.request.urlopen(url, timeout=30) as response:
            size = int(response.headers.get("Content-Length", 0))
            content = b"".join(tqdm(iter(lambda: response.read(2**20), b""), path.name, -(-size // 2**20), unit="MiB"))
        if len(content) < size or checksum not in (None, hashlib.sha256(content).hexdigest()):
            raise OSError("wrong checksum: the file was cut short or has changed")
        path.parent.mkdir(parents=True, exist_ok=True)
    with atomic(path) as file:
        file.write(content)
    return path


@contextmanager
def unpacked(archive: Path, member: str) -> Iterator[Path]:
    """A zip's one file, or a tar's one folder, in a temporary place that the archive cannot write outside."""
    with tempfile.TemporaryDirectory() as folder:
        with reading(archive, "delete it to download it again"):
            if archive.suffix == ".zip":
                with zipfile.ZipFile(archive) as zipped:
                    zipped.extract(member, folder)
            else:
                shutil.unpack_archive(archive, folder, filter="data")
            Path(folder, member).stat()
        yield Path(folder, member)
