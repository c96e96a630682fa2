"""The rows of a CSV, TSV or JSON lines file, plain or gzipped, as people save it."""

import csv
import gzip
import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import IO, Any

from files import UserError, reading
from formats.columns import Columns, column

type Record = dict[str, Any]  # by column name
type Records = Iterator[tuple[int, Record]]  # each with its line number
type Pick = Callable[[tuple[str, ...]], Columns | None]  # None if a needed column is missing

HEAD = 100  # lines in which to look for the header
SEPARATORS = "\t,;|"
QUOTED = re.compile(r'"(?:[^"]|"")*"')


def suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


@contextmanager
def open_text(path: Path) -> Iterator[IO[str]]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with (
        reading(path, "it must be a whole file of CSV, TSV or JSON lines"),
        opener(path, "rt", encoding="utf-8-sig", newline="") as file,
    ):
        try:
            yield file
        except UnicodeDecodeError as error:
            raise UserError(
                f"{path}: is not UTF-8 text, so it is a spreadsheet's own file or in another "
                'encoding; open it, and save it as "CSV UTF-8"'
            ) from error


def lacking(names: Iterable[str], wanted: str) -> str:
    return (
        f"{wanted}; it has {', '.join(names)[:300]}. "
        "Name yours with --text-column, --label-column, --highlight-column and --id-column"
    )


def read_table(path: Path, pick: Pick, wanted: str) -> Records:
    """`wanted` says in words which columns `pick` looks for."""
    with open_text(path) as file:
        head = list(islice(file, HEAD))
        lines = chain(head, file)
        if suffix(path) in (".jsonl", ".ndjson", ".json") or re.match(r'\s*{"', "".join(head)):
            for number, record in json_records(path, lines):
                if not pick(tuple(record)):
                    raise UserError(
                        f"{path}, line {number}: this row does not have {lacking(record, wanted)}"
                    )
                yield number, record
        else:
            yield from csv_records(path, head, lines, pick, wanted)


def json_records(path: Path, lines: Iterable[str]) -> Records:
    for number, line in enumerate(lines, 1):
        if number == 1 and line.lstrip().startswith("["):  # one list, whose items stand for lines
            yield from json_records(path, map(json.dumps, json.loads(line + "".join(lines))))
        elif line.strip():
            with reading(f"{path}, line {number}", "each line must be one JSON object"):
                record = {column(key): value for key, value in json.loads(line).items()}
            yield number, record


def find_header(path: Path, head: list[str], pick: Pick, wanted: str) -> tuple[int, str, tuple]:
    """Its line number, its separator and its names: the first line that holds the columns."""
    readings = []
    for number, line in enumerate(head, 1):
        for separator in sorted(SEPARATORS, key=line.count, reverse=True):
            cells = next(csv.reader([line[:10_000]], delimiter=separator, skipinitialspace=True))
            readings.append((number, separator, tuple(map(column, cells))))

    def has_rows(reading: tuple[int, str, tuple]) -> bool:
        """A title like "Review" can pass for a header, so several cells with more below win."""
        number, separator, names = reading
        return sum(map(bool, names)) > 1 and separator in "".join(head[number:])

    readings.sort(key=has_rows, reverse=True)
    for number, separator, names in readings:
        if pick(names):
            return number, separator, names
    likeliest = readings[0][2] if readings else ["nothing"]
    raise UserError(f"{path}: no header with {lacking(likeliest, wanted)}")


def csv_records(
    path: Path, head: list[str], lines: Iterable[str], pick: Pick, wanted: str
) -> Records:
    start, separator, names = find_header(path, head, pick, wanted)
    columns = pick(names) or Columns()
    needed = [*columns.texts, columns.label] if columns.label else columns.texts
    for name in (*needed, *columns.highlights):
        if names.count(name) > 1:
            raise UserError(f"{path}, line {start}: two columns are called {name}")
    fewest = 1 + max(map(names.index, needed))  # the cells that a row must have

    lines = islice(lines, start, None)
    quoting: Any = csv.QUOTE_MINIMAL
    if separator == "\t":  # as a lone column is read too, so that its commas are text
        lines = list(lines)
        if has_stray_quotes(lines, range(fewest, len(names) + 1)):
            quoting = csv.QUOTE_NONE
    spaced = f"{separator} " in head[start - 1]
    reader = csv.reader(
        lines, delimiter=separator, quoting=quoting, skipinitialspace=spaced, strict=True
    )

    number = start + 1
    try:
        for cells in reader:
            if is_row(cells, names):
                if len(cells) < fewest or any(map(str.strip, cells[len(names) :])):
                    raise csv.Error(f"{len(cells)} cells under a header of {len(names)}")
                yield number, dict(zip_longest(names, cells[: len(names)], fillvalue=""))
            number = start + reader.line_num + 1
    except csv.Error as error:
        raise UserError(
            f"{path}, line {number}: {error}; is the file cut short, or a quote amiss?"
        ) from error


def is_row(cells: list[str], names: tuple[str, ...]) -> bool:
    """An empty line is not, and nor is the header again, as files that were joined have it."""
    if len(names) - names.count("") == 1:  # then "" is a row with no text, and "text" is a text
        return cells == [""] or any(map(str.strip, cells))
    return any(map(str.strip, cells)) and not all(
        len(cell) < 100 and column(cell) == name for cell, name in zip(cells, names, strict=False)
    )


def has_stray_quotes(lines: list[str], widths: range) -> bool:
    """Spreadsheets quote a TSV's cells as in CSV. Scripts do not, and there a quote that is taken
    to open a cell swallows the rows up to the next one. Such a file has whole lines, and quotes
    that CSV forbids.
    """
    if widths[-1] == 1:  # any line is whole, so the quoted cells may span several
        return '"' in re.sub(rf"(?<![^\r\n]){QUOTED.pattern}(?![^\r\n])", "", "".join(lines))
    rows = [line.rstrip("\r\n").split("\t") for line in lines if line.strip()]
    stray = any('"' in cell and not QUOTED.fullmatch(cell.strip()) for row in rows for cell in row)
    return stray and all(len(row) in widths for row in rows)
