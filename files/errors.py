"""What users see when things go wrong: one line, which names the cause and the remedy."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

lazy import torch

# Control characters, those that reverse the direction of writing, and halves of characters.
UNPRINTABLE = re.compile("[\0-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class UserError(Exception):
    """Something the user can put right. Commands print it as one line, with no traceback."""


def printable(text: str) -> str:
    """Users' text with its control characters spelt out, so that it cannot steer a terminal."""
    return UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


def notice(text: str) -> None:
    print(printable(text), file=sys.stderr)


def cause(error: BaseException) -> str:
    """An exception in a few words: its first sentence."""
    text = getattr(error, "strerror", None) or str(error)
    sentence = re.split(r"\n|\. |\.$", text.strip())[0]
    return sentence[:200] or type(error).__name__


@contextmanager
def reading(path: Path | str, remedy: str) -> Iterator[None]:
    """Turn whatever a parser raises on a missing or damaged file into one line that names it."""
    try:
        yield
    except UserError:
        raise
    # tokenizers raises bare Exception, and torch.load half a dozen types.
    except Exception as error:
        raise UserError(f"{path}: cannot be read ({cause(error)}); {remedy}") from error


@contextmanager
def command(interrupted: str = "interrupted") -> Iterator[None]:
    """Around a command: whatever the user can put right ends it with one line."""
    if hasattr(sys.stdout, "reconfigure"):
        # A terminal may lack a character, and a job's log should not lag behind the job.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        yield
    except UserError as error:
        sys.exit(printable(f"error: {error}"))
    except BrokenPipeError:  # as in `| head`. Python would flush, and fail, again on the way out
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(141)
    except OSError as error:
        place = error.filename or "cannot write"
        sys.exit(printable(f"error: {place}: {cause(error)}; mend that, then try again"))
    except KeyboardInterrupt:
        print(f"\n{interrupted}", file=sys.stderr)
        sys.exit(130)
    except torch.OutOfMemoryError:
        sys.exit(
            "error: out of memory; use --device cpu, or in training lower --batch-tokens and "
            "--resume, or start again with a lower --max-length"
        )
