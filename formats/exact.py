"""For a classifier that was trained elsewhere: the very ids that transformers would give it.

Our own runs tidy a text: one space between words, and a piece for every word. Here RoBERTa reads
line breaks, a piece may span two Chinese characters, and a word may be cut short or get no piece.
"""

from difflib import SequenceMatcher
from itertools import pairwise

from formats.tokenizer import Tokenizer
from formats.words import find_words


class ExactTokenizer(Tokenizer):
    markers_as_text = False

    def pieces(
        self, text: str, unspaced: bool = False, limit: int | None = None
    ) -> list[list[int]]:
        """The whole text's ids, shared out among its words."""
        *ends, _ = [word.end() for word in find_words(text, unspaced)] or [0]
        ends.append(len(text))
        if limit:  # read on only until there are more pieces than can be kept
            count = 2 * limit
            while count < len(ends) and len(self.encode_text(text[: ends[count - 1]])) <= limit:
                count *= 2
            ends = ends[:count]
        words = [text[start:end] for start, end in pairwise([0, *ends])]  # with the space before
        alone = [self.cache.get(word) or self.look_up(word) for word in words]
        guess = [*pieces for pieces in alone]
        ids = self.encode_text(text[: ends[-1]])
        if ids == guess:
            return alone

        # Where the two differ, the true pieces are spread over the words of the guessed ones.
        owners = [i for i, pieces in enumerate(alone) for _ in pieces] + [len(words) - 1]
        shared: list[list[int]] = [[] for _ in words]
        for _, a, a_end, b, b_end in SequenceMatcher(None, guess, ids, False).get_opcodes():
            for i, piece in enumerate(ids[b:b_end]):
                shared[owners[a + i * (a_end - a) // (b_end - b)]].append(piece)
        return shared

    def look_up(self, word: str) -> list[int]:
        return self.cache.setdefault(word, self.encode_text(word))

    def truncate(self, texts: list[list[list[int]]], room: int) -> bool:
        """Piece by piece from the longest text. Of two as long, from the one that was shorter."""
        sizes = [sum(map(len, text)) for text in texts]
        order = sorted(range(len(texts)), key=sizes.__getitem__)
        excess = sum(sizes) - room
        for _ in range(excess):
            longest = max(order, key=sizes.__getitem__)
            sizes[longest] -= 1
            text = texts[longest]
            while not text[-1]:
                text.pop()
            text[-1] = text[-1][:-1]
        return excess > 0
