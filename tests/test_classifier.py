"""--classifier, the encoders that people use, and the explainers that the libraries also have."""

import itertools
import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import data
import explain
import pretrained
import runs
import score
import train
from baselines import EXPLAINERS
from conftest import assert_same_run, interrupt, refusal, results, rows_of, train_quickly
from explain import Explainer
from files import UserError
from formats import collate
from libraries import Libraries
from pretrained import hub

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
XLMR = "FacebookAI/xlm-roberta-base"
TOKENIZERS = {
    "bert": "google-bert/bert-base-cased",
    "distilbert": SST2,
    "roberta": "FacebookAI/roberta-base",
    "xlm-roberta": XLMR,
}
AWKWARD = [
    ("It's a fine film, isn't it?",),
    ("  two  spaces,\ta tab\n\nand lines \r\n",),
    ("zero\u200bwidth \u200b alone, \x1ccontrol\x85 and\xa0hard",),
    ("\u200b",),
    ("这部电影很好看。とても面白いです ภาษาไทย Ünïcödé 🙂",),
    ("joined [SEP] by hand </s> or <mask> [MASK]",),
    ("extraordinarily " * 80,),
    ("สำนักงานคณะกรรมการ" * 80,),
    ("A pair.", " With\nspace "),
    ("incomprehensibilities " * 30, "antidisestablishmentarian " * 31),
    ("long " * 70, "long " * 60),
    ("long " * 70, "short"),
]


def write_classifier(folder, family, tokenizer, **changes):
    """Random, and wide-ranging enough that a wrong token moves the probabilities."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(tokenizer)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"hidden_dim" if family == "distilbert" else "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        max_position_embeddings=66 if "roberta" in family else 64,
        initializer_range=0.5,
        **sizes | {"id2label": {0: "Sad", 1: "Glad", 2: "Flat"}} | changes,
    )
    transformers.AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@torch.no_grad()
def assert_as_transformers(explainer, name, limit):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    theirs = transformers.AutoModelForSequenceClassification.from_pretrained(name)
    for texts in AWKWARD:
        inputs = tokenizer(*texts, truncation=True, max_length=limit, return_tensors="pt")
        expected = theirs(**inputs).logits.softmax(1)[0].tolist()
        found = explainer(*texts)
        assert list(found.probabilities) == list(theirs.config.id2label.values())
        assert list(found.probabilities.values()) == pytest.approx(expected, abs=1e-4), texts
        assert found.text() and found.html() and json.dumps(found.as_dict(), allow_nan=False)


@pytest.mark.parametrize("family", TOKENIZERS)
def test_each_family_gives_transformers_probabilities_on_awkward_text(tmp_path, family):
    name = write_classifier(tmp_path, family, TOKENIZERS[family])
    assert_as_transformers(Explainer(name, explainer="gate"), name, 64)


def test_robertas_positions_follow_its_padding_id(tmp_path):
    name = write_classifier(tmp_path, "roberta", TOKENIZERS["roberta"], pad_token_id=9)
    assert runs.load(name, or_classifier=True).model.config.positions == 66 - 10


def test_words_with_no_piece_leave_every_figure_finite(tmp_path):
    name = write_classifier(tmp_path / "theirs", "bert", TOKENIZERS["bert"])
    lines = [f"film {i} is *\u200b* fine" for i in range(300)] + ["*\u200b*"]
    (texts := tmp_path / "texts.csv").write_text("\n".join(["text", *lines]))
    run = train_quickly(tmp_path / "run", name, str(texts), "--classifier", name, "--epochs", "1")
    assert math.isfinite(runs.describe(Path(run))[0].threshold)
    json.dumps(results(run), allow_nan=False)
    flags = ["--dataset", str(texts), "--eraser", str(tmp_path / "out.jsonl")]
    score.main([name, "--explainer", "gate", *flags])
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 301


def test_so_does_a_real_distilbert_that_has_only_a_vocab_txt(tmp_path):
    for name in ("config.json", "model.safetensors", "vocab.txt", "tokenizer_config.json"):
        (tmp_path / name).symlink_to(hub.find(SST2, name))
    explainer = Explainer(tmp_path, explainer="gate", k=20)
    assert_as_transformers(explainer, SST2, 512)
    assert Explainer(SST2, explainer="loo", k=20)("The film was dreadful today").rationale == [
        "dreadful"
    ]


@pytest.mark.parametrize("name", [XLMR, "distilbert/distilbert-base-uncased"])
@torch.no_grad()
def test_real_encoders_match_transformers(name):
    texts = "Ein Hund läuft am Strand.", "An animal is outside."
    run = runs.new(runs.configure(encoder=name, method="plain", device="cpu"), ("a", "b"))
    batch = collate(rows_of(run, [data.Example(texts)]))
    inputs = transformers.AutoTokenizer.from_pretrained(name)(*texts, return_tensors="pt")
    expected = transformers.AutoModel.from_pretrained(name)(**inputs).last_hidden_state
    found = run.model.task.encoder(batch.ids, batch.types, batch.mask)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_vocab_txt_keeps_its_case_and_its_added_tokens(tmp_path):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na\nA\n")
    (tmp_path / "config.json").write_text('{"model_type": "bert", "vocab_size": 7}')
    (tmp_path / "added_tokens.json").write_text('{"[E1]": 6}')
    assert pretrained.load_tokenizer(str(tmp_path)).ids("A a [e1]") == [4, 4, 6]
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": false}')
    assert pretrained.load_tokenizer(str(tmp_path)).ids("A [E1] a") == [5, 6, 4]
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "BertJapaneseTokenizer"}')
    with pytest.raises(UserError, match="BertJapaneseTokenizer splits words"):
        pretrained.load_tokenizer(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"problem_type": "multi_label_classification"}, "has a multi-label head"),
        ({"problem_type": "regression"}, "has a regression head"),
        ({"id2label": {"0": "score"}}, "has a regression head"),
        ({"architectures": ["BertForTokenClassification"]}, "not a sequence classifier"),
        ({"model_type": "deberta-v2"}, "model_type is 'deberta-v2'"),
    ],
)
def test_what_we_cannot_explain_is_refused_from_its_config_alone(tmp_path, keywords, config, cause):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert"} | config))
    flags = ["--classifier", tmp_path, "--dataset", keywords, "--out", tmp_path / "run"]
    assert cause in refusal(flags)
    assert cause in refusal([tmp_path, "--explainer", "loo", "a text"], explain)


@pytest.fixture(scope="module")
def classifier(tmp_path_factory, tiny, keywords):
    """Trained by transformers to tell "happy" from "sad"."""
    folder = tmp_path_factory.mktemp("classifier")
    torch.manual_seed(0)
    model = transformers.BertForSequenceClassification.from_pretrained(
        tiny, id2label={0: "BAD", 1: "GOOD"}
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_file=f"{tiny}/tokenizer.json", pad_token="[PAD]"
    )
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    for rows in itertools.batched(data.load_dataset(keywords).train * 6, 32):
        inputs = tokenizer([row.texts[0] for row in rows], padding=True, return_tensors="pt")
        optimizer.zero_grad()
        model(**inputs, labels=torch.tensor([row.label for row in rows])).loss.backward()
        optimizer.step()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


@pytest.fixture(scope="module")
def unlabelled(tmp_path_factory, keywords):
    path = tmp_path_factory.mktemp("data") / "texts.csv"
    lines = Path(keywords).read_text().replace("*", "").splitlines()
    path.write_text("\n".join(line.split(",")[0] for line in lines))
    return str(path)


@pytest.mark.parametrize("method", ["fitted", "l2e"])
def test_an_extractor_learns_from_bare_texts_and_leaves_the_classifier_alone(
    classifier, unlabelled, tmp_path, capsys, method
):
    name = str(shutil.copytree(classifier, tmp_path / "theirs"))
    run = train_quickly(
        tmp_path / "run", name, unlabelled, "--classifier", name, "--method", method
    )
    shutil.rmtree(name)  # the run stands alone
    before = runs.load(classifier, or_classifier=True).model.task.state_dict()
    torch.testing.assert_close(runs.load(run).model.task.state_dict(), before, atol=0, rtol=0)

    test = results(run)["test"]
    assert not test.keys() & {"accuracy", "right", "wrong"} and test["labelled_rows"] == 0
    assert test["comp"] - test["suff"] > test["random"]["comp"] - test["random"]["suff"] + 0.3
    explainer = Explainer(run, k=10)
    for end in ("happy tall old busy young", "tall old busy happy young"):
        found = explainer(f"baker pilot nurse doctor singer {end}")
        assert (found.label, found.rationale) == ("GOOD", ["happy"])
    score.main([run, "--out", str(tmp_path / "again.json"), "--dtype", "float32"])
    assert json.loads((tmp_path / "again.json").read_text()) == test
    assert "trained beside its extractor" in refusal([run, "--audit"], score)


def test_it_resumes_exactly_and_uses_highlights(classifier, keywords, tmp_path, monkeypatch):
    flags = ["--classifier", classifier, "--dataset", keywords, "--lr", "1e-2", "--save-every", "4"]
    train.main([*flags, "--out", str(tmp_path / "whole")])
    interrupt([*flags, "--out", str(tmp_path / "cut")], monkeypatch, 6)
    train.main(["--out", str(tmp_path / "cut"), "--resume"])
    assert_same_run(tmp_path / "whole", tmp_path / "cut")
    assert results(tmp_path / "cut")["test"]["auprc"] > 0.99


@pytest.mark.parametrize(
    ("labels", "accuracy", "counted"),
    [("good bad bad", 2 / 3, 3), ("1 0 1", 1, 3), ("1 0 NA", 1, 2), ("1 -1 1", None, 0)]
    + [("pos neg pos", None, 0)],
)
def test_labels_count_only_where_they_are_the_classifiers(
    classifier, tmp_path, labels, accuracy, counted
):
    words = zip(("happy", "sad", "happy"), labels.split(), strict=True)
    lines = [f"baker pilot nurse doctor singer tall {word} old,{label}" for word, label in words]
    (tmp_path / "a.csv").write_text("\n".join(["text,label", *lines]))
    out = tmp_path / "out.json"
    flags = ["--dataset", tmp_path / "a.csv", "--out", out, "--html", tmp_path / "a.html"]
    score.main([classifier, "--explainer", "loo", *map(str, flags)])
    found = json.loads(out.read_text())
    assert (found.get("accuracy"), found.get("labelled_rows", 3)) == (accuracy, counted)


def test_a_published_set_is_renumbered_for_the_classifier(toy):
    found = data.as_classes(toy, ("CONTRADICTION", "NEUTRAL", "ENTAILMENT"))
    assert [2 - e.label for e in found.train] == [e.label for e in toy.train]
    assert {e.label for e in data.as_classes(toy, ("a", "b", "c")).test} == {-1}
    hans = data.Dataset("hans", ("entailment", "non-entailment"), [], [], [data.Example(("a",), 1)])
    assert data.as_classes(hans, ("ENTAILMENT", "NEUTRAL", "CONTRADICTION")).test[0].label == 3


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--dataset toy --method sgt", "trains a classifier of its own"),
        ("--dataset toy --encoder other", "brings its own encoder"),
        ("--dataset toy --teacher ig", "--teacher is for --method l2e"),
        ("--dataset toy --max-length 999", "cannot read 999 tokens"),
        ("", "needs a --dataset"),
    ],
)
def test_flags_that_would_change_the_classifier_are_refused(classifier, tmp_path, flags, cause):
    assert cause in refusal(["--classifier", classifier, "--out", tmp_path, *flags.split()])


def test_a_classifier_with_no_run_needs_an_explainer_and_data(classifier):
    assert "add an --explainer" in refusal([classifier, "a text"], explain)
    assert "add a --dataset" in refusal([classifier, "--explainer", "loo"], score)
    assert "reads 1 text or 2" in refusal([classifier, "--explainer", "loo", *"abc"], explain)


# lime and shap ------------------------------------------------------------------------------------

TEXTS = ["the tall baker was happy at home", "sad", "a sad zebra"]
LONG = "the quiet nurse by the river was cold last night but happy"


@pytest.fixture(scope="module")
def lively(tmp_path_factory):
    """A random classifier, to which every word matters."""
    torch.manual_seed(0)
    return write_classifier(tmp_path_factory.mktemp("lively"), "distilbert", SST2)


@torch.no_grad()
def ours(name, explainer, texts, **more):
    run = runs.load(name, "cpu", "float32", or_classifier=True)
    batch = collate(rows_of(run, [data.Example((text,)) for text in texts]))
    batch = replace(batch, labels=torch.zeros_like(batch.labels))
    scores = EXPLAINERS[explainer].rank(run.model, batch, **more).numpy()
    return [row[: len(text.split())] for row, text in zip(scores, texts, strict=True)]


def test_shap_gives_exact_shapley_values_on_short_texts(lively):
    classify = Libraries(lively, "cpu", "float32").probabilities
    for text, found in zip(TEXTS, ours(lively, "shap", TEXTS), strict=True):
        words = text.split()
        n = len(words)
        cuts = list(itertools.product((0, 1), repeat=n))
        values = classify([" ".join(itertools.compress(words, cut)) for cut in cuts])[:, 0]
        value = dict(zip(cuts, values, strict=True))
        expected = np.zeros(n)
        for cut, i in itertools.product(cuts, range(n)):
            if not cut[i]:
                gain = value[*cut[:i], 1, *cut[i + 1 :]] - value[cut]
                expected[i] += gain / (n * math.comb(n - 1, sum(cut)))
        np.testing.assert_allclose(found, expected, atol=1e-4)


@pytest.mark.filterwarnings("ignore")  # the libraries' own
@pytest.mark.parametrize(("name", "theirs"), [("lime", "lime"), ("shap", "kernel_shap")])
def test_lime_and_shap_agree_with_the_libraries(lively, name, theirs):
    """Ours is exact with every cut. They, and we with fewer, come near it."""
    library = getattr(Libraries(lively, "cpu", "float32"), theirs)
    for text in (TEXTS[0], LONG):
        (exact,) = ours(lively, name, [text], steps=2**12)
        (sampled,) = ours(lively, name, [text], steps=2000)
        for found in (library(text, 0), sampled):
            assert np.linalg.norm(found - exact) < 0.25 * np.linalg.norm(exact)


@pytest.mark.parametrize("name", ["lime", "shap"])
def test_a_texts_scores_do_not_depend_on_its_batch(lively, name):
    (alone,) = ours(lively, name, [LONG])
    np.testing.assert_allclose(ours(lively, name, [*TEXTS, LONG])[-1], alone, atol=1e-4)
