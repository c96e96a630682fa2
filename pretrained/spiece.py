"""BigBird has no tokenizer.json, so we make one from its SentencePiece file.

That is a Unigram model which normalises only spaces, stored as a protobuf message.
"""

import io
import json
import struct
from collections.abc import Iterator

# The kinds of piece.
NORMAL = 1
UNKNOWN = 2
USER_DEFINED = 4

NORMALIZER = """{"type": "Sequence", "normalizers": [
    {"type": "Strip", "strip_left": true, "strip_right": true},
    {"type": "Prepend", "prepend": "▁"},
    {"type": "Replace", "pattern": {"Regex": " +"}, "content": "▁"}
]}"""


def as_tokenizer_json(data: bytes) -> str:
    vocab: list[tuple[str, float]] = []
    unknown = 0
    for field, message in protobuf_fields(data):
        values = dict(protobuf_fields(message))
        if field == 1:  # a piece: 1 text, 2 score, 3 kind
            text = values[1].decode()
            (score,) = struct.unpack("<f", values.get(2, bytes(4)))
            kind = values[3][0] if 3 in values else NORMAL
            if kind == UNKNOWN:
                unknown = len(vocab)
            # SentencePiece always takes a user-defined piece and never a control piece. These
            # scores do the same, and keep BigBird's own markers out of a user's text as well.
            if kind == USER_DEFINED and text not in ("[CLS]", "[SEP]", "[MASK]"):
                score = 1.0
            elif kind != NORMAL:
                score = -100.0
            vocab.append((text, score))
        other_model = field == 2 and values.get(3, b"\1")[0] != 1
        character_map = field == 3 and values.get(2)
        if other_model or character_map:
            raise ValueError("only a Unigram model with no character map is supported")

    texts = [text for text, _ in vocab]
    parts = {
        "version": "1.0",
        "model": {"type": "Unigram", "vocab": vocab, "unk_id": unknown},
        "normalizer": json.loads(NORMALIZER),
        "post_processor": {
            "type": "BertProcessing",
            "cls": ("[CLS]", texts.index("[CLS]")),
            "sep": ("[SEP]", texts.index("[SEP]")),
        },
    }
    return json.dumps(parts)


def protobuf_fields(data: bytes) -> Iterator[tuple[int, bytes]]:
    """Each field of a protobuf message: its number, and its value still as bytes."""
    stream = io.BytesIO(data)

    def varint() -> int:
        """Seven bits a byte, the lowest first. The eighth bit says that more follow."""
        more, bits = divmod(stream.read(1)[0], 128)
        return bits + 128 * varint() if more else bits

    while stream.tell() < len(data):
        number, wire = divmod(varint(), 8)
        if wire == 0:
            yield number, varint().to_bytes(8, "little")
            continue
        size = varint() if wire == 2 else {1: 8, 5: 4}[wire]
        value = stream.read(size)
        if len(value) < size:
            raise ValueError("the file is cut short")
        yield number, value
