"""What a word is: what stands between spaces, or in a script without them, a character."""

import re
import unicodedata

# Thai and Lao, Myanmar, Khmer, then Chinese and Japanese.
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff"
    "\u3001-\u30ff\u31f0-\u31ff\u3400-\u9fff\uf900-\ufaff\uff66-\uff9f\U00020000-\U000323af"
)
# Vowel signs, tone marks and the like, which stay with the character before them.
MARKS = "".join(c for c in map(chr, range(0x300, 0x3100)) if unicodedata.category(c)[0] == "M")
MARKS += "\ufe00-\ufe0f\uff9e\uff9f\U000e0100-\U000e01ef"

BETWEEN_SPACES = re.compile(r"\S+")  # as str.split()
OR_A_CHARACTER = re.compile(rf"[{UNSPACED}][{MARKS}]*|[^\s{UNSPACED}]+")
ONE_UNSPACED = re.compile(f"[{UNSPACED}]")


def has_unspaced(text: str) -> bool:
    return not text.isascii() and bool(ONE_UNSPACED.search(text))


def find_words(text: str, unspaced: bool) -> list[re.Match[str]]:
    return list((OR_A_CHARACTER if unspaced else BETWEEN_SPACES).finditer(text))


def with_spaces(text: str, unspaced: bool = False) -> list[str]:
    """The words, each with any space before it, which RoBERTa's pieces include."""
    if not unspaced:
        words = text.split()
        return words[:1] + [" " + word for word in words[1:]]
    return re.findall(f" ?(?:{OR_A_CHARACTER.pattern})", " ".join(text.split()))
