"""Words to a checkpoint's token ids, one word at a time, so that every piece knows its word."""

import io
import json
import struct
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import tokenizers

import hub
from files import reading
from formats import Example

# One input sequence, as (id, type) pairs. The ids FIRST and SECOND stand for all of an example's text.
Layout = list[tuple[int, int]]
FIRST, SECOND = -1, -2


class Tokenizer:
    def __init__(self, source: str) -> None:
        # The text of a tokenizer.json. A run saves it as it came, because tokenizers 1 writes what 0.23 cannot read.
        self.source = source
        self.backend, self.encode = open_backend(source)
        self.unknown = next(i for i in map(self.backend.token_to_id, ("[UNK]", "<unk>")) if i is not None)
        self.templates = {1: self.read_template("a"), 2: self.read_template(("a", "a"))}
        self._markers = {token for token, _ in self.templates[2]}
        self._cache: dict[str, list[int]] = {}

    def read_template(self, probe: str | tuple[str, str]) -> Layout:
        """The special tokens around one "a" or two, and where the texts stand among them."""
        text = self.encode("a", add_special_tokens=False).ids  # it may be several pieces
        encoding, slots, layout = self.encode(probe), iter((FIRST, SECOND)), []
        for token, kind in zip(encoding.ids, encoding.type_ids, strict=True):
            if token == text[0]:
                layout.append((next(slots), kind))
            elif token not in text:
                layout.append((token, kind))
        return layout

    def pieces(self, words: Sequence[str]) -> list[list[int]]:
        """Each word's ids. Joined, they are the ids of " ".join(words)."""
        spaced = [*words[:1], *(" " + word for word in words[1:])]  # RoBERTa's pieces include the space
        return [self._cache.get(word) or self._encode(word) for word in spaced]

    def ids(self, text: str) -> list[int]:
        return [piece for word in self.pieces(text.split()) for piece in word]

    def layouts(self, example: Example, limit: int) -> list[Layout]:
        """The example's one sequence, or one for each of its choices, of which `limit` pieces are kept."""
        if not example.choices:
            return [self.templates[len(example.texts)]]
        return [
            [(i, kind) for slot, kind in self.templates[2] for i in (choice[:limit] if slot == SECOND else [slot])]
            for choice in map(self.ids, example.choices)
        ]

    def _encode(self, word: str) -> list[int]:
        text = word.encode(errors="replace").decode()  # JSON and the command line can hold half a character
        ids = self.encode(text, add_special_tokens=False).ids
        # Even a word that the normaliser erases needs a piece to score, and none may pass for a marker.
        self._cache[word] = [self.unknown if i in self._markers else i for i in ids] or [self.unknown]
        return self._cache[word]


def open_backend(source: str) -> tuple[Any, Callable[..., Any]]:
    """A tokenizer and its `encode`. This is all that differs between tokenizers 1 and the 0.23 of transformers."""
    backend: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(backend, "compile"):
        backend = backend.compile()
        return backend, partial(backend.encode, encode_special_tokens=True, padding=None, truncation=None)
    backend.no_padding()  # some tokenizer files pad and truncate to 128
    backend.no_truncation()
    backend.encode_special_tokens = True  # a literal "[SEP]" in a text is text
    return backend, lambda text, **options: backend.encode_batch([text], **options)[0]


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a checkpoint, by hub name or folder."""
    big_bird = hub.read_config(name).get("model_type") == "big_bird"
    return read_tokenizer(hub.find(name, *["spiece.model"] * big_bird, "tokenizer.json"), hub.REFETCH)


def read_tokenizer(path: Path, remedy: str) -> Tokenizer:
    with reading(path, remedy):
        if path.suffix == ".model":
            return Tokenizer(from_spiece(path.read_bytes()))
        return Tokenizer(path.read_text())


def from_spiece(data: bytes) -> str:
    """Build BigBird's tokenizer from its SentencePiece file: a Unigram model that normalises only spaces."""
    NORMAL, UNKNOWN, USER_DEFINED = 1, 2, 4
    vocab: list[tuple[str, float]] = []
    unknown = 0
    for field, message in protobuf_fields(data):
        values = dict(protobuf_fields(message))
        if field == 1:  # a piece: 1 text, 2 score, 3 kind
            text, kind = values[1].decode(), values.get(3, bytes([NORMAL]))[0]
            (score,) = struct.unpack("<f", values.get(2, bytes(4)))
            if kind == UNKNOWN:
                unknown = len(vocab)
            if kind != NORMAL:
                # SentencePiece always takes a user-defined piece and never a control piece. Scores
                # do the same here, and keep BigBird's own markers out of a user's text as well.
                score = 1.0 if kind == USER_DEFINED and text not in ("[CLS]", "[SEP]", "[MASK]") else -100.0
            vocab.append((text, score))
        elif (field == 2 and values.get(3, b"\1")[0] != 1) or (field == 3 and values.get(2)):
            raise ValueError("only a Unigram model with no character map is supported")
    ids = {text: i for i, (text, _) in enumerate(vocab)}
    steps = [
        {"type": "Strip", "strip_left": True, "strip_right": True},
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"},
    ]
    parts = {
        "version": "1.0",
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": unknown},
        "normalizer": {"type": "Sequence", "normalizers": steps},
        "post_processor": {"type": "BertProcessing", "cls": ("[CLS]", ids["[CLS]"]), "sep": ("[SEP]", ids["[SEP]"])},
    }
    return json.dumps(parts)


def protobuf_fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field of a protobuf message: its number, and its value still as bytes."""
    stream = io.BytesIO(data)

    def varint() -> int:
        byte = stream.read(1)[0]
        return byte if byte < 0x80 else byte & 0x7F | varint() << 7

    while stream.tell() < len(data):
        number, wire = divmod(varint(), 8)
        size = varint() if wire == 2 else {0: 8, 1: 8, 5: 4}[wire]
        if len(value := varint().to_bytes(8, "little") if wire == 0 else stream.read(size)) < size:
            raise ValueError("the file is cut short")
        yield number, value
