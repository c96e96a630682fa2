"""ERASER's format: rows whose evidences are spans over documents that are kept beside them."""

from pathlib import Path

from files import UserError
from formats.examples import Example, split_choices
from formats.sheets import Record, json_records, open_text

type Documents = dict[str, str | Path]  # by id: its text, or the file that holds it


def read_documents(folder: Path) -> Documents:
    for path in folder.glob("docs.jsonl*"):
        with open_text(path) as file:
            return {row["docid"]: row["document"] for _, row in json_records(path, file)}
    if not (folder / "docs").is_dir():
        raise UserError(
            f"{folder}: its rows are in ERASER's format, but it has no docs.jsonl or docs folder"
        )
    return {path.name: path for path in (folder / "docs").iterdir()}


def make_example(record: Record, documents: Documents) -> Example:
    name = record["annotation_id"]
    spans = [*group for group in record["evidences"] or []]
    if record.get("docids"):
        docids = record["docids"]
    elif f"{name}_premise" in documents and name not in documents:
        docids = [f"{name}_premise", f"{name}_hypothesis"]
    elif spans and name not in documents:
        docids = sorted({span["docid"] for span in spans})
    else:
        docids = [name]

    texts = []
    marks = {}
    for docid in docids:
        if docid not in documents:
            raise ValueError(f"no document is called {docid!r}")
        text = documents[docid]
        texts.append(text.read_text("utf-8-sig") if isinstance(text, Path) else text)
        marks[docid] = bytearray(len(texts[-1].split()))
    for span in spans:
        start = int(span["start_token"])
        end = int(span["end_token"])
        words = marks[span["docid"]]
        if not 0 <= start <= end <= len(words):
            raise ValueError(f"an evidence spans words {start} to {end} of {len(words)}")
        words[start:end] = b"\1" * (end - start)
    choices = split_choices(record.get("query"))
    return Example(tuple(texts), choices=choices, ids=(name, *docids)).marked(marks.values())
