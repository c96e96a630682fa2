"""Highlights, as people type them and as tools export them, to a 0 or 1 for each word."""

import ast
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from formats.words import UNSPACED, find_words

type Spans = list[tuple[int, int]]  # of characters, from the first to one past the last

FLAGS = (0, 1, "0", "1")

# *word* or *a few words*. A star that touches a letter on its outside, or a space on its inside,
# is text. In a script without spaces it has to touch one.
STARS = r"(?<!\*)(?<!{0})\*(?!\))([^\s*]\S{{0,200}}?|[^\s*][^*]*[^\s*])\*(?!{0}|\*)"
MARKED = re.compile(STARS.format(r"\w"))
MARKED_UNSPACED = re.compile(STARS.format(rf"[^\W{UNSPACED}]"))


def touched(text: str, spans: Spans, unspaced: bool) -> bytes:
    """Which words the spans touch. One that cuts a word marks all of it."""
    inside = bytearray(len(text))
    for start, end in spans:
        if not 0 <= start <= end <= len(text):
            raise ValueError("a span is outside its text")
        inside[start:end] = b"\1" * (end - start)
    return bytes(1 in inside[word.start() : word.end()] for word in find_words(text, unspaced))


def union(masks: Iterable[Sequence[int]]) -> bytes:
    return bytes(map(any, zip(*masks, strict=True)))


def strip_marks(marked: str, unspaced: bool = False) -> tuple[str, bytes]:
    """A text without its stars, and which of its words they touched."""
    text = ""
    spans = []
    for i, part in enumerate((MARKED_UNSPACED if unspaced else MARKED).split(marked)):
        if i % 2:
            spans.append((len(text), len(text) + len(part)))
        text += part
    return text, touched(text, spans, unspaced)


def parse_marks(text: str, copies: Sequence[str], unspaced: bool = False) -> bytes:
    """Which words of `text` any of its *marked* copies marks. One of other words is passed over."""
    words = [word[0] for word in find_words(text, True)] if unspaced else text.split()
    masks = []
    for copy in copies:
        versions = copy.split()
        if unspaced:
            masks.append(strip_marks(copy, True)[1])
        elif len(versions) == len(words):
            # Word by word, as e-SNLI has them, the text's own stars cannot mislead.
            mask = bytes([a != b and a == f"*{b}*" for a, b in zip(versions, words, strict=True)])
            if copy.count("*") != text.count("*") + 2 * sum(mask):
                mask = union([mask, strip_marks(copy)[1]])
            masks.append(mask)
    masks = [mask for mask in masks if len(mask) == len(words)]
    if copies and not masks:
        raise ValueError("its marked copy has other words")
    return masks[0] if len(masks) == 1 else union([bytes(len(words)), *masks])


def unpack(value: Any) -> Any:
    """A CSV cell may hold a list as JSON, Python or numpy writes one."""
    if isinstance(value, str):
        if not value.lstrip().startswith("["):
            return value
        if re.fullmatch(r"\s*\[[\d.\s]*\]\s*", value):
            return [int(float(number)) for number in re.findall(r"\d[\d.]*", value)]
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return list(ast.literal_eval(value.strip()))
    return value.tolist() if hasattr(value, "tolist") else value


def parse_highlight(value: Any, text: str, splits: list[list[str]], unspaced: bool) -> bytes:
    """A cell of a highlight column. Raises ValueError if it does not fit the text.

    `splits` are the ways to cut the text that a list of 0 and 1 may follow.
    """
    if isinstance(value, str) and "*" in value and value not in text:
        return parse_marks(text, [value], unspaced)
    return touched(text, spans_of(value, text, splits), unspaced)


def spans_of(value: Any, text: str, splits: list[list[str]], nested: bool = False) -> Spans:
    match value:
        case None | "" | []:
            return []
        case str() if re.fullmatch(r"[01]([ ,]+[01])+", value) and value not in text:
            return spans_of(list(map(int, re.findall("[01]", value))), text, splits)
        case str():  # a quoted piece: where it stands as whole words, or else anywhere
            piece = r"\s+".join(map(re.escape, value.split()))
            for pattern in (rf"(?<!\w){piece}(?!\w)", piece, f"(?i){piece}"):
                if found := re.search(pattern, text):
                    return [found.span()]
        case {"start": int(start), "end": int(end)}:
            return [(start, end)]
        case {"start_offset": int(start), "end_offset": int(end)}:
            return [(start, end)]
        case [*flags] if len(flags) in map(len, splits) and all(flag in FLAGS for flag in flags):
            tokens = next(tokens for tokens in splits if len(tokens) == len(flags))
            return flagged(text, tokens, flags)
        # Not on its own, where two numbers might as well be the places of two words.
        case [int(start), int(end)] | [int(start), int(end), str()] if nested:
            return [(start, end)]
        case [*items]:  # several pieces, spans or people
            return [*spans_of(item, text, splits, nested=True) for item in items]
    raise ValueError("it is not in its text")


def flagged(text: str, tokens: list[str], flags: list[int]) -> Spans:
    spans = []
    end = 0
    for token, flag in zip(tokens, flags, strict=True):
        start = text.index(token, end)
        end = start + len(token)
        if int(flag):
            spans.append((start, end))
    return spans
