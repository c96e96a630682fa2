"""The rows of a CSV, TSV or JSON lines file, plain or gzipped, as people and spreadsheets save them."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

from files import UserError, reading

Record = dict[str, Any]  # by column name, in lower case and with _ for a space
Pick = Callable[
    [tuple[str, ...]], Sequence[str]
]  # column names to those that are needed, or none if any is missing
HEAD = 100  # lines in which to look for the header
QUOTED = re.compile(r'"(?:[^"]|"")*"')


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def open_text(path: Path) -> IO[str]:
    opener: Callable[..., IO[Any]] = gzip.open if path.suffix.lower() == ".gz" else open
    return opener(path, "rt", encoding="utf-8-sig", newline="")


@lru_cache
def column(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip("\ufeff").strip().lower())


def read_table(path: Path, pick: Pick, wanted: str) -> Iterator[tuple[int, Record]]:
    """Each row with its line number. `wanted` says in words which columns `pick` looks for."""
    with (
        reading(path, "it must be a whole UTF-8 file of CSV, TSV or JSON lines"),
        open_text(path) as file,
    ):
        head = list(islice(file, HEAD))
        if suffix(path) in (".jsonl", ".ndjson", ".json") or "".join(head).lstrip().startswith(
            '{"'
        ):
            yield from json_rows(path, chain(head, file), pick, wanted)
            return
        # The header is the first line that holds the columns, so it also tells the separator. A title like "Review"
        # can pass for one, so a line of several cells, with more of them below it, comes first.
        headers = [
            (start, separator, names)
            for start, line in enumerate(head, 1)
            for separator in sorted("\t,;|", key=line.count, reverse=True)
            if pick(
                names := tuple(
                    map(
                        column, next(csv.reader([line], delimiter=separator, skipinitialspace=True))
                    )
                )
            )
        ]
        if not headers:
            raise UserError(f"{path}: no header with {wanted} in its first {HEAD} lines")
        start, separator, names = max(
            headers, key=lambda h: sum(map(bool, h[2])) > 1 and h[1] in "".join(head[h[0] :])
        )
        needed = {names.index(name): name for name in pick(names)}
        if twice := [name for name in needed.values() if names.count(name) > 1]:
            raise UserError(f"{path}, line {start}: two columns are called {twice[0]}")
        widths = range(max(needed) + 1, len(names) + 1)  # that a row may have
        reader = split(
            chain(head[start:], file), separator, widths, f"{separator} " in head[start - 1]
        )
        number = start + 1
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    if len(cells) <= max(needed) or any(map(str.strip, cells[len(names) :])):
                        raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
                    if any(
                        column(cells[i][:20]) != name for i, name in needed.items()
                    ):  # not the header again
                        yield number, dict(zip(names, cells, strict=False))
                number = start + reader.line_num + 1
        except csv.Error as error:
            raise UserError(
                f"{path}, line {number}: {error}; is the file cut short, or a quote amiss?"
            ) from error


def split(lines: Iterable[str], separator: str, widths: range, spaced: bool) -> Any:
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":
        # Spreadsheets quote a TSV's cells as in CSV. Scripts do not, and there a quote that is taken to open a
        # cell swallows the rows up to the next one. Such a file has whole lines, and quotes that CSV forbids.
        lines = list(lines)
        rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
        stray = any(
            '"' in cell and not QUOTED.fullmatch(cell.strip()) for row in rows for cell in row
        )
        quoting = csv.QUOTE_NONE if stray and all(len(row) in widths for row in rows) else quoting
    return csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )


def json_rows(
    path: Path, lines: Iterable[str], pick: Pick, wanted: str
) -> Iterator[tuple[int, Record]]:
    for number, line in enumerate(lines, 1):
        if (
            line.lstrip().startswith("[") and number == 1
        ):  # the file is one list, and its items stand for lines
            yield from json_rows(
                path, map(json.dumps, json.loads(line + "".join(lines))), pick, wanted
            )
        elif line.strip():
            with reading(f"{path}, line {number}", "each line must be one JSON object"):
                record = {column(key): value for key, value in json.loads(line).items()}
            if not pick(tuple(record)):
                raise UserError(f"{path}, line {number}: this row does not have {wanted}")
            yield number, record
