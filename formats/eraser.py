"""ERASER's format: rows whose evidences are spans over documents that are kept beside them."""

from itertools import chain
from pathlib import Path

from files import UserError
from formats.examples import NO_LABEL, Example
from formats.sheets import Record, read_table
from formats.tables import split_choices


def eraser_documents(folder: Path) -> dict[str, str | Path]:
    """Each document by its id: its text, or the file that holds it."""
    for path in folder.glob("docs.jsonl*"):
        rows = read_table(
            path,
            lambda names: ["docid"] * ({"docid", "document"} <= {*names}),
            "docid and document",
        )
        return {record["docid"]: record["document"] for _, record in rows}
    if not (folder / "docs").is_dir():
        raise UserError(
            f"{folder}: its rows are in ERASER's format, but it has no docs.jsonl or docs folder"
        )
    return {path.name: path for path in (folder / "docs").iterdir()}


def eraser_example(record: Record, documents: dict[str, str | Path]) -> Example:
    """A row whose evidences are groups of spans over its documents' words."""
    name, spans = record["annotation_id"], list(chain.from_iterable(record["evidences"] or []))
    pair = [f"{name}_premise", f"{name}_hypothesis"]
    own = (
        [name]
        if name in documents
        else pair
        if pair[0] in documents
        else sorted({s["docid"] for s in spans})
    )
    docids = record.get("docids") or own
    if missing := [docid for docid in docids or [name] if docid not in documents]:
        raise ValueError(f"no document is called {missing[0]!r}")
    texts = [
        text.read_text("utf-8-sig") if isinstance(text := documents[d], Path) else text
        for d in docids
    ]
    marks = {docid: bytearray(len(text.split())) for docid, text in zip(docids, texts, strict=True)}
    for span in spans:
        start, end, words = int(span["start_token"]), int(span["end_token"]), marks[span["docid"]]
        if not 0 <= start <= end <= len(words):
            raise ValueError(f"an evidence spans words {start} to {end} of {len(words)}")
        words[start:end] = b"\1" * (end - start)
    highlight = tuple(map(bytes, marks.values())) if any(map(any, marks.values())) else None
    return Example(
        tuple(texts), NO_LABEL, highlight, split_choices(record.get("query")), ids=(name, *docids)
    )
