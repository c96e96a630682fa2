import json
import random
import shutil
import zlib

import pytest
import sentencepiece

import data
from conftest import DISTILROBERTA, MINILM, ROOT, T5_SMALL, esnli_file, real_file
from files import UserError
from formats import NLI_LABELS, Tokenizer, encode, read_file
from pretrained import load_tokenizer

ODD = [
    "don't",
    "café",
    "naïve",
    "GPU",
    "😀",
    "😀😀x",
    "92000",
    "a<b",
    "“so”",
    "…",
    "日本語",
    "U.S.",
    "(it's)",
    "5*3",
]
MARKERS = ["[SEP]", "[CLS]", "[MASK]", "[PAD]", "<s>", "</s>", "<pad>", "<mask>", "a[SEP]b"]


def sentences(extra=()):
    rng = random.Random(0)
    words = [
        *ODD,
        *extra,
        *"A man in a blue shirt is standing on a ladder, cleaning windows.".split(),
    ]
    return [" ".join(rng.choices(words, k=rng.randint(1, 12))) for _ in range(500)]


def ids_of(tokenizer, *texts):
    return encode(data.Example(texts, 0), tokenizer, 4096).tokens["id"].tolist()


@pytest.fixture(scope="module")
def big_bird(tmp_path_factory):
    folder = tmp_path_factory.mktemp("big_bird")
    shutil.copy(real_file("bigbird/spiece.model"), folder)
    (folder / "config.json").write_text('{"model_type": "big_bird"}')
    return load_tokenizer(str(folder))


@pytest.mark.parametrize("name", [MINILM, DISTILROBERTA])
def test_ids_and_types_match_transformers(name):
    transformers = pytest.importorskip("transformers", reason="it needs tokenizers 0.23")
    ours, theirs = load_tokenizer(name), transformers.AutoTokenizer.from_pretrained(name)
    texts = [*sentences(), "word " * 200 + "end"]  # MiniLM's file asks for truncation at 128
    for pair in [*zip(texts, reversed(texts), strict=True), *zip(texts)]:
        expected = theirs(*pair, return_token_type_ids=True)
        tokens = encode(data.Example(pair, 0), ours, 512).tokens
        ids, types = tokens["id"].tolist(), tokens["type"].tolist()
        assert (ids, types) == (expected["input_ids"], expected["token_type_ids"])


@pytest.mark.parametrize(
    ("name", "checksum"),
    [(MINILM, 2169311258), (DISTILROBERTA, 1340860371), (T5_SMALL, 979648472), ("", 3382779635)],
)
def test_a_saved_tokenizer_gives_the_ids_that_it_gave(name, checksum):
    """The checksums are from release 0.3.3, on tokenizers 0.23."""
    saved = (ROOT / "tests/runs/format-1/tokenizer.json").read_text()
    tokenizer = Tokenizer(load_tokenizer(name).source if name else saved)
    ids = [tokenizer.pair, *map(tokenizer.ids, sentences(MARKERS))]
    assert zlib.crc32(json.dumps(ids).encode()) == checksum
    assert json.loads(tokenizer.source)["version"] == "1.0"  # which both versions read


def test_big_bird_matches_sentencepiece(big_bird, tmp_path):
    oracle = sentencepiece.SentencePieceProcessor(model_file=str(real_file("bigbird/spiece.model")))
    texts = sentences(["<pad>", "</s>", "<s>", "<unk>", "<sep_0>x", "▁a"])
    texts += {
        text
        for example in read_file(esnli_file("esnli_dev.csv"), NLI_LABELS)
        for text in example.texts
    }
    (tmp_path / "tokenizer.json").write_text(big_bird.source, "utf-8")  # as a run folder keeps it
    for tokenizer in (big_bird, Tokenizer((tmp_path / "tokenizer.json").read_text())):
        assert [ids_of(tokenizer, text)[1:-1] for text in texts] == oracle.encode(texts)


def test_big_bird_known_answers(big_bird):
    assert ids_of(big_bird, "Hello World!") == [65, 18536, 2260, 101, 66]
    assert ids_of(big_bird, "92000") == [65, 961, 11125, 66]
    assert ids_of(big_bird, "a b", "c d") == [65, 358, 376, 66, 370, 389, 66]


@pytest.mark.parametrize("name", [MINILM, DISTILROBERTA, "big_bird"])
def test_a_literal_marker_stays_text(name, request):
    tokenizer: Tokenizer = (
        request.getfixturevalue(name) if name == "big_bird" else load_tokenizer(name)
    )
    markers = set(ids_of(tokenizer, "a")[::2])
    for word in MARKERS:
        ids = ids_of(tokenizer, f"a {word}")[2:-1]
        assert not markers & set(ids)
        if "[" in word:
            assert len(ids) >= 3 and tokenizer.unknown not in ids


def test_a_word_that_the_normaliser_erases_still_has_a_piece():
    row = encode(data.Example(("a \u200b b",), 0), load_tokenizer(MINILM), 512)
    assert row.tokens["word"].tolist() == [-1, 0, 1, 2, -1]


def test_a_cut_spiece_model_is_named(tmp_path):
    (tmp_path / "spiece.model").write_bytes(
        real_file("bigbird/spiece.model").read_bytes()[:100_003]
    )
    (tmp_path / "config.json").write_text('{"model_type": "big_bird"}')
    with pytest.raises(UserError, match="spiece.model: cannot be read"):
        load_tokenizer(str(tmp_path))
