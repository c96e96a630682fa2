"""Words to a checkpoint's token ids, one word at a time, so that every piece knows its word."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tokenizers

from formats.examples import Example
from formats.words import with_spaces

# One input sequence, as (id, type) pairs. The ids FIRST and SECOND stand for a whole text each.
type Layout = list[tuple[int, int]]
FIRST = -1
SECOND = -2


def open_backend(source: str, markers_as_text: bool = True) -> tuple[Any, Callable]:
    """A tokenizer and its `encode`: all that differs between tokenizers 1 and 0.23.

    Some files pad and truncate to 128, which we turn off.
    """
    backend: Any = tokenizers.Tokenizer.from_str(source)
    if hasattr(backend, "compile"):
        backend = backend.compile()
        encode = partial(
            backend.encode, padding=None, truncation=None, encode_special_tokens=markers_as_text
        )
        return backend, lambda a, b=None, **options: encode((a, b) if b else a, **options)
    backend.no_padding()
    backend.no_truncation()
    backend.encode_special_tokens = markers_as_text
    return backend, backend.encode


class Tokenizer:
    markers_as_text = True  # a "[SEP]" that is typed in a text is only text

    def __init__(self, source: str) -> None:
        # A tokenizer.json. A run saves it as it came: tokenizers 1 writes what 0.23 cannot read.
        self.source = source
        self.backend, self.encode = open_backend(source, self.markers_as_text)
        unknown = self.backend.token_to_id("[UNK]")
        self.unknown = self.backend.token_to_id("<unk>") if unknown is None else unknown
        if self.unknown is None:
            raise ValueError("it has no unknown token")
        self.space = self.backend.token_to_id("▁")
        self.single = self.read_layout("a")
        self.pair = self.read_layout("a", "a")
        self.markers = {token for token, _ in self.pair}
        self.cache: dict[str, list[int]] = {}

    def read_layout(self, *probes: str) -> Layout:
        """The special tokens around one text or two, and where the texts stand among them."""
        text = self.encode(probes[0], add_special_tokens=False).ids  # it may be several pieces
        encoding = self.encode(*probes)
        slots = [FIRST, SECOND]
        layout = []
        for token, kind in zip(encoding.ids, encoding.type_ids, strict=True):
            if token == text[0]:
                layout.append((slots.pop(0), kind))
            elif token not in text:
                layout.append((token, kind))
        return layout

    def pieces(
        self, text: str, unspaced: bool = False, limit: int | None = None
    ) -> list[list[int]]:
        """The ids of each word, up to `limit` words. Joined, they are the text's ids."""
        words = with_spaces(text, unspaced)[:limit]
        pieces = [self.cache.get(word) or self.look_up(word) for word in words]
        for i in range(1, len(words)) if unspaced else ():
            # SentencePiece starts whatever it is given with a space.
            if words[i][0] != " " and pieces[i][0] == self.space:
                pieces[i] = pieces[i][1:] or [self.unknown]
        return pieces

    def encode_text(self, text: str) -> list[int]:
        text = text.encode(errors="replace").decode()  # JSON can hold half a character
        return self.encode(text, add_special_tokens=False).ids

    def look_up(self, word: str) -> list[int]:
        ids = self.encode_text(word)
        # No piece may pass for a marker, and even a word that is erased needs a piece to score.
        ids = [self.unknown if i in self.markers else i for i in ids]
        return self.cache.setdefault(word, ids or [self.unknown])

    def ids(self, text: str) -> list[int]:
        return [*word for word in self.pieces(text)]

    def layouts(self, example: Example, limit: int) -> list[Layout]:
        """The example's one sequence, or one for each choice, of which `limit` pieces are kept."""
        if not example.choices:
            return [self.single if len(example.texts) == 1 else self.pair]
        place = [token for token, _ in self.pair].index(SECOND)
        _, kind = self.pair[place]
        before = self.pair[:place]
        after = self.pair[place + 1 :]
        return [
            before + [(piece, kind) for piece in self.ids(choice)[:limit]] + after
            for choice in example.choices
        ]

    def truncate(self, texts: list[list[list[int]]], room: int) -> bool:
        """While there are more pieces than `room`, the longest text loses a word. Did any?"""
        sizes = [sum(map(len, text)) for text in texts]
        too_long = sum(sizes) > room
        while sum(sizes) > room:
            longest = sizes.index(max(sizes))
            text = texts[longest]
            if len(text) > 1:
                sizes[longest] -= len(text.pop())
            else:  # a text keeps at least the start of its first word
                sizes[longest] = min(room, sizes[longest] - 1)
                text[0] = text[0][: sizes[longest]]
        return too_long
