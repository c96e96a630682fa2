"""An older BERT has only a vocab.txt, a piece a line, so we make a tokenizer.json from that."""

from typing import Any

from files import UserError

MARKERS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")
PLAIN = ("BertTokenizer", "DistilBertTokenizer")


def from_vocab(
    name: str, pieces: list[str], config: dict[str, Any], added: dict[str, int]
) -> dict[str, Any]:
    """`config` is its tokenizer_config.json, and `added` its added_tokens.json."""
    if not config.get("tokenizer_class", "BertTokenizer").startswith(PLAIN):
        raise UserError(
            f"{name}: its {config['tokenizer_class']} splits words in a way that we lack"
        )
    vocab = {piece: i for i, piece in enumerate(pieces)}
    whole = {marker: vocab[marker] for marker in MARKERS if marker in vocab} | added
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip"], False)
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": token, "special": token in MARKERS}
            | {"normalized": token not in MARKERS}
            | plain
            for token, i in sorted(whole.items(), key=lambda item: item[1])
        ],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": config.get("tokenize_chinese_chars", True),
            "strip_accents": config.get("strip_accents"),
            "lowercase": config.get("do_lower_case", True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "model": {
            "type": "WordPiece",
            "vocab": vocab,
            "unk_token": "[UNK]",
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
        },
        "post_processor": {
            "type": "BertProcessing",
            "cls": ("[CLS]", vocab["[CLS]"]),
            "sep": ("[SEP]", vocab["[SEP]"]),
        },
    }
