"""Words to a checkpoint's token ids, one word at a time, so that every piece knows its word."""

import io
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path

import tokenizers
from tokenizers import models, normalizers, processors

import hub
from files import reading
from formats import Example

# One input sequence, as (id, type) pairs. The ids FIRST and SECOND stand for all of an example's text.
Layout = list[tuple[int, int]]
FIRST, SECOND = -1, -2


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        self.backend = backend
        backend.no_padding()  # some tokenizer files pad and truncate to 128
        backend.no_truncation()
        backend.encode_special_tokens = True  # a literal "[SEP]" in a text is text
        self.unknown = next(i for i in map(backend.token_to_id, ("[UNK]", "<unk>")) if i is not None)
        self.templates = {1: read_template(backend.encode("a")), 2: read_template(backend.encode("a", "a"))}
        self._markers = {token for token, _ in self.templates[2]}
        self._cache: dict[str, list[int]] = {}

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
        ids = self.backend.encode(text, add_special_tokens=False).ids
        # Even a word that the normaliser erases needs a piece to score, and none may pass for a marker.
        self._cache[word] = [self.unknown if i in self._markers else i for i in ids] or [self.unknown]
        return self._cache[word]


def read_template(probe: tokenizers.Encoding) -> Layout:
    """The special tokens of an encoding, and where its texts stand among them."""
    items = zip(probe.ids, probe.type_ids, probe.sequence_ids, strict=True)
    layout = [(token if text is None else (FIRST, SECOND)[text], kind) for token, kind, text in items]
    return [item for i, item in enumerate(layout) if item[0] >= 0 or item not in layout[:i]]  # "a" may be two pieces


def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer of a checkpoint, by hub name or folder."""
    big_bird = hub.read_config(name).get("model_type") == "big_bird"
    return read_tokenizer(hub.find(name, *["spiece.model"] * big_bird, "tokenizer.json"), hub.REFETCH)


def read_tokenizer(path: Path, remedy: str) -> Tokenizer:
    with reading(path, remedy):
        if path.suffix == ".model":
            return Tokenizer(from_spiece(path.read_bytes()))
        return Tokenizer(tokenizers.Tokenizer.from_file(str(path)))


def from_spiece(data: bytes) -> tokenizers.Tokenizer:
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
    backend = tokenizers.Tokenizer(models.Unigram(vocab, unknown, False))
    spaces = normalizers.Replace(tokenizers.Regex(" +"), "▁")
    backend.normalizer = normalizers.Sequence([normalizers.Strip(), normalizers.Prepend("▁"), spaces])
    sep, cls = ((marker, backend.token_to_id(marker)) for marker in ("[SEP]", "[CLS]"))
    backend.post_processor = processors.TemplateProcessing("[CLS] $A [SEP]", "[CLS] $A [SEP] $B [SEP]", [cls, sep])
    return backend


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
