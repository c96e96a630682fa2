import os
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

import data
import hub
import runs
from batches import encode

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILROBERTA = "distilbert/distilroberta-base"
T5_SMALL = "google-t5/t5-small"
ROOT = Path(__file__).parent.parent


def real_file(*names):
    """The first of these files under $REFER_DATA; without one, the test is skipped."""
    for name in names:
        if "REFER_DATA" in os.environ and (path := Path(os.environ["REFER_DATA"], name).resolve()).exists():
            return path
    pytest.skip(f"needs {names[0]} in $REFER_DATA")


def esnli_file(name):
    return real_file(f"esnli/{name}", f"esnli/{name}.gz")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def toy():
    return data.load_dataset("toy")


def write_tiny_bert(folder, toy, width=32):
    """A random two-layer BERT. It has a piece for each toy word, and spells other words out."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = sorted({word for example in toy.train for text in example.texts for word in text.split()})
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *words, *letters, *".,[]", *(f"##{c}" for c in letters)]
    backend = Tokenizer(models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]"))
    backend.normalizer, backend.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    config = transformers.BertConfig(
        vocab_size=len(pieces),
        hidden_size=width,
        num_hidden_layers=2,
        num_attention_heads=4,
        intermediate_size=2 * width,
        max_position_embeddings=128,
        initializer_range=0.1,
    )
    torch.manual_seed(0)
    transformers.BertModel(config).save_pretrained(folder)
    backend.save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, toy):
    return write_tiny_bert(tmp_path_factory.mktemp("tiny"), toy)


@pytest.fixture(scope="session")
def tiny_t5(tmp_path_factory):
    """A random two-layer T5 with t5-small's tokenizer."""
    folder = tmp_path_factory.mktemp("tiny_t5")
    torch.manual_seed(0)
    config = transformers.T5Config(vocab_size=32100, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4)
    transformers.T5ForConditionalGeneration(config).save_pretrained(folder)
    shutil.copy(hub.find(T5_SMALL, "tokenizer.json"), folder)
    return str(folder)


@pytest.fixture
def make_run(tiny):
    """An untrained run on the tiny encoder, in float32 on CPU unless told otherwise."""

    def make(labels=data.NLI_LABELS, shape=(2, 0), **given):
        defaults = {"preset": "laptop", "encoder": tiny, "device": "cpu", "dtype": "float32"}
        return runs.new(runs.configure(**defaults | given), labels, *shape)

    return make


EXAMPLES = [  # of unequal lengths, with words of several pieces, a row with no highlight and a single text
    data.Example(("the baker was happy today", "unhappily, he was sad."), 2, (b"\0\0\0\1\0", b"\1\0\0\1")),
    data.Example(("zebras", "run"), 1, (b"\0", b"\1")),
    data.Example(("a quiet nurse by the river was extraordinarily cold last night", "the nurse was cold"), 0),
    data.Example(("one text alone [SEP] here",), 0, (b"\0\1\0\0\0",)),
]


def rows_of(run, examples=EXAMPLES):
    return [encode(example, run.tokenizer, 128) for example in examples]
