import json
import os
import random
import shutil
from pathlib import Path

import pytest
import torch
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

# The tests of tokenizers and of saved runs also run without it, under tokenizers 1.
lazy import transformers

import data
import runs
import train
from formats import Rules, encode
from pretrained import hub

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILROBERTA = "distilbert/distilroberta-base"
T5_SMALL = "google-t5/t5-small"
ROOT = Path(__file__).parent.parent
SOURCE = [*ROOT.glob("*.py"), *(*path.parent.glob("*.py") for path in ROOT.glob("*/__init__.py"))]

# A mirror's users may set this to years, which the hub's HTTP client cannot wait for: it overflows.
if int(os.environ.get("HF_HUB_ETAG_TIMEOUT", 0)) > 86_400:
    os.environ["HF_HUB_ETAG_TIMEOUT"] = "86400"


def copy_source(folder):
    for path in SOURCE:
        (folder / path.relative_to(ROOT)).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / path.relative_to(ROOT))


def real_file(*names):
    """The first of these files under $REFER_DATA; without one, the test is skipped."""
    for name in names:
        if (
            "REFER_DATA" in os.environ
            and (path := Path(os.environ["REFER_DATA"], name).resolve()).exists()
        ):
            return path
    pytest.skip(f"needs {names[0]} in $REFER_DATA")


def esnli_file(name):
    return real_file(f"esnli/{name}", f"esnli/{name}.gz")


if (
    "PYTEST_XDIST_WORKER" in os.environ
):  # each worker has one core, as do the commands that it starts
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def toy():
    return data.load_dataset("toy")


def write_tiny_bert(folder, toy, width=32):
    """A random two-layer BERT. It has a piece for each toy word, and spells other words out."""
    letters = "abcdefghijklmnopqrstuvwxyz"
    words = sorted(
        {word for example in toy.train for text in example.texts for word in text.split()}
    )
    pieces = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        *words,
        *letters,
        *".,[]",
        *(f"##{c}" for c in letters),
    ]
    backend = Tokenizer(
        models.WordPiece({piece: i for i, piece in enumerate(pieces)}, unk_token="[UNK]")
    )
    backend.normalizer, backend.pre_tokenizer = (
        normalizers.BertNormalizer(),
        pre_tokenizers.BertPreTokenizer(),
    )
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
    config = transformers.T5Config(
        vocab_size=32100, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4
    )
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


def write_keywords(path, rows=400, misleading=False):
    """Texts of ten words, of which "happy" or "sad" alone decides the label: easy enough for the
    tiny encoder.

    The highlight is that word. If `misleading`, it is the first five words, which tell nothing.
    """
    rng, lines = random.Random(0), ["text,label,explanation"]
    for _ in range(rows):
        word, label = rng.choice([("happy", "good"), ("sad", "bad")])
        first, last = rng.choices(data.PEOPLE, k=5), rng.choices(data.LOOKS, k=4)
        last.insert(rng.randrange(5), word if misleading else f"*{word}*")
        first = [f"*{w}*" if misleading else w for w in first]
        lines.append(f"{' '.join(first + last)},{label},it says {word}")
    path.write_text("\n".join(lines) + "\n")
    return str(path)


def train_quickly(folder, encoder, dataset, *flags):
    Path(folder).mkdir(exist_ok=True)  # so that the flags may have --resume
    quick = "--preset laptop --device cpu --dtype float32 --lr 1e-2 --epochs 4".split()
    train.main([*quick, "--encoder", encoder, "--dataset", dataset, "--out", str(folder), *flags])
    return str(folder)


@pytest.fixture(scope="session")
def keywords(tmp_path_factory):
    return write_keywords(tmp_path_factory.mktemp("data") / "keywords.csv")


@pytest.fixture(scope="session")
def keyword_folder(tmp_path_factory, keywords):
    """With splits of its own: how well gradient x input does on so small a network varies."""
    folder = tmp_path_factory.mktemp("keywords")
    header, *lines = Path(keywords).read_text().splitlines()
    dataset = data.load_dataset(keywords, rules=Rules(old_labels=("bad", "good")))
    for split in ("train", "val", "test"):
        texts = {example.texts[0] for example in getattr(dataset, split)}
        rows = [line for line in lines if line.replace("*", "").split(",")[0] in texts]
        (folder / f"{split}.csv").write_text("\n".join([header, *rows]))
    return str(folder)


@pytest.fixture(scope="session")
def keyword_run(tmp_path_factory, tiny, keywords):
    return train_quickly(tmp_path_factory.mktemp("runs") / "keywords", tiny, keywords)


@pytest.fixture(scope="session")
def nli_run(tmp_path_factory, tiny):
    return train_quickly(
        tmp_path_factory.mktemp("runs") / "nli",
        tiny,
        "toy",
        "--max-steps",
        "5",
        "--eval-size",
        "30",
    )


def refusal(argv, command=train):
    """The one line with which a command stops."""
    with pytest.raises(SystemExit) as stop:
        command.main([str(word) for word in argv])
    assert "\n" not in stop.value.code
    return stop.value.code


def results(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


def log(folder):
    return [json.loads(line) for line in Path(folder, "log.jsonl").read_text().splitlines()]


def interrupt(argv, monkeypatch, steps):
    real, calls = train.Trainer.step, iter(range(steps))

    def step(*arguments):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(SystemExit, match="130"):
        patch.setattr(train.Trainer, "step", step)
        train.main(argv)


def assert_same_run(a, b):
    assert results(a)["test"] == results(b)["test"] and log(a) == log(b)
    torch.testing.assert_close(
        *(torch.load(Path(f, "model.pt"), weights_only=True) for f in (a, b)), atol=0, rtol=0
    )
    assert sorted(os.listdir(a)) == sorted(os.listdir(b))


def gradients(module):
    return torch.cat(
        [
            p.grad.flatten() if p.grad is not None else torch.zeros(p.numel())
            for p in module.parameters()
        ]
    )


# Of unequal lengths, with words of several pieces, a row with no highlight and a single text.
EXAMPLES = [
    data.Example(
        ("the baker was happy today", "unhappily, he was sad."), 2, (b"\0\0\0\1\0", b"\1\0\0\1")
    ),
    data.Example(("zebras", "run"), 1, (b"\0", b"\1")),
    data.Example(
        ("a quiet nurse by the river was extraordinarily cold last night", "the nurse was cold"), 0
    ),
    data.Example(("one text alone [SEP] here",), 0, (b"\0\1\0\0\0",)),
]


QUESTIONS = [
    data.Example(
        ("who was happy today",), 1, (b"\0\0\1\0",), ("the baker", "zebras by the river", "nurse")
    ),
    data.Example(
        ("was the extraordinarily quiet pilot cold at home",), 2, None, ("sad", "hot", "all day")
    ),
]


def rows_of(run, examples=EXAMPLES):
    return [encode(example, run.tokenizer, 128) for example in examples]
