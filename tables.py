"""The rows of a CSV, TSV or JSON lines file, plain or gzipped, as people and spreadsheets save them."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from files import UserError, reading

Record = dict[str, Any]  # by column name, in lower case and with _ for a space
Pick = Callable[[Iterable[str]], Sequence[str]]  # column names to the ones that are needed, or to none if it lacks any
HEAD = 100  # lines in which to look for the header
QUOTED = re.compile(r'"(?:[^"]|"")*"')


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> IO[str]:
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


@cache
def column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def read_table(path: Path, pick: Pick, wanted: str) -> Iterator[tuple[int, Record]]:
    """Each row with its line number. `wanted` says in words which columns `pick` looks for."""
    with reading(path, "it must be a whole UTF-8 file of CSV, TSV or JSON lines"), open_text(path) as file:
        head = list(islice(file, HEAD))
        if suffix(path) in (".jsonl", ".ndjson", ".json") or "".join(head).lstrip().startswith('{"'):
            yield from json_rows(path, chain(head, file), pick, wanted)
            return
        # The header is the first line that holds the columns, so it also tells the separator.
        for start, line in enumerate(head, 1):
            for separator in sorted(",\t;|", key=line.count, reverse=True):
                names = [column(name) for name in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
                if needed := pick(names):
                    if twice := [name for name in needed if names.count(name) > 1]:
                        raise UserError(f"{path}, line {start}: two columns are called {twice[0]}")
                    least, spaced = 1 + max(map(names.index, needed)), f"{separator} " in line
                    for number, cells in split(path, chain(head[start:], file), start, separator, len(names), spaced):
                        if len(cells) < least or any(map(str.strip, cells[len(names) :])):
                            raise UserError(f"{path}, line {number}: {len(cells)} cells under a header of {len(names)}")
                        if [column(cells[names.index(name)][:20]) for name in needed] != [*needed]:  # a header again
                            yield number, dict(zip(names, cells, strict=False))
                    return
    raise NoHeader(f"{path}: no header with {wanted} in its first {HEAD} lines")


class NoHeader(UserError):
    pass


def split(
    path: Path, lines: Iterable[str], start: int, separator: str, width: int, spaced: bool
) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that has any, in the lines that follow line `start`."""
    quotes = True
    if separator == "\t":
        # Spreadsheets quote a TSV's cells as in CSV. Scripts do not, and there a quote that is taken to open a
        # cell swallows the rows up to the next one. Such a file has whole lines, and quotes that CSV forbids.
        lines = list(lines)
        rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
        stray = any('"' in cell and not QUOTED.fullmatch(cell.strip()) for row in rows for cell in row)
        quotes = not (stray and all(len(row) == width for row in rows))
    reader = csv.reader(
        lines,
        delimiter=separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    number = start + 1
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield number, cells
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(f"{path}, line {number}: {error}; is the file cut short, or a quote left open?") from error


def json_rows(path: Path, lines: Iterable[str], pick: Pick, wanted: str) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(lines, 1):
        if line.lstrip().startswith("[") and number == 1:  # the file is one list, and its items stand for lines
            yield from json_rows(path, map(json.dumps, json.loads(line + "".join(lines))), pick, wanted)
        elif line.strip():
            with reading(f"{path}, line {number}", "each line must be one JSON object"):
                record = {column(key): value for key, value in json.loads(line).items()}
            if not pick(record):
                raise UserError(f"{path}, line {number}: this row does not have {wanted}")
            yield number, record
