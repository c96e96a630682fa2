import json
import random
from dataclasses import replace

import pytest
import sacrebleu
import torch
import transformers

import data
import explain
import metrics
import runs
import score
import scoring
from conftest import EXAMPLES, QUESTIONS, esnli_file, refusal, results, rows_of, train_quickly
from formats import collate, read_file
from scoring import predict
from t5 import END, START


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_t5, keywords):
    """The explanations are "it says happy" and "it says sad"."""
    folder, flags = tmp_path_factory.mktemp("words"), "--epochs 6 --batch-size 16 --method".split()
    return {
        method: train_quickly(folder / method, tiny_t5, keywords, *flags, method)
        for method in ("pte", "etp")
    }


@pytest.mark.parametrize("method", ["pte", "etp"])
def test_both_learn_to_answer_and_to_say_why(trained, method, capsys):
    test = results(trained[method])["test"]
    assert (
        test["accuracy"] > 0.9
        and test["label_recovery"] > 0.9
        and test["perplexity"] < 2
        and test["copy_rate"] == 0
    )
    explain.main(
        [trained[method], "pilot nurse baker farmer singer tall sad old busy quiet", "--json"]
    )
    record = json.loads(capsys.readouterr().out)
    assert (record["label"], record["explanation"]) == ("bad", "it says sad")


@pytest.mark.parametrize("method", ["pte", "etp"])
def test_the_test_labels_change_no_answer(trained, keywords, method):
    run = runs.load(trained[method], "cpu", "float32")
    examples = data.load_dataset(keywords).test
    true, flipped = (
        [
            (p.sentence.text, p.probabilities.tolist())
            for p in predict(run.model, run.encode(version, ""), {})
        ]
        for version in (
            examples,
            [replace(e, label=1 - e.label, explanations=()) for e in examples],
        )
    )
    assert true == flipped and len({text for text, _ in true}) > 1


def test_shuffled_explanations_take_etp_to_chance(trained, keywords, monkeypatch):
    run = runs.load(trained["etp"], "cpu", "float32")
    write, rng = run.model.write, random.Random(0)
    monkeypatch.setattr(
        run.model, "write", lambda batch, *rest: rng.sample(write(batch, *rest), len(batch.rows))
    )
    predictions = predict(run.model, run.encode(data.load_dataset(keywords).train, ""), {})
    assert sum(
        p.probabilities.argmax() == p.row.example.label for p in predictions
    ) / 320 == pytest.approx(0.5, abs=0.08)


def test_say_writes_for_the_other_runs_label(trained, keyword_run, monkeypatch):
    explainer = explain.Explainer(keyword_run, say=trained["pte"])
    text = "pilot nurse baker farmer singer tall sad old busy quiet"
    result = explainer(text)
    assert (result.label, result.sentence) == (
        "bad",
        "it says sad",
    ) and "sad" in result.text().split("because")[0]
    told, prefix = [], explainer.speaker.model.prefix
    monkeypatch.setattr(
        explainer.speaker.model, "prefix", lambda e, label: told.append(label) or prefix(e, label)
    )
    explainer.run.model.task.head.weight.data *= -1
    assert explainer(text).label == "good" and told == [1]


@torch.no_grad()
@pytest.mark.parametrize(
    ("labels", "examples", "candidates"),
    [
        (("very good", "very bad", "x"), EXAMPLES, [["very good", "very bad", "x"]] * 4),
        (("A", "B", "C"), QUESTIONS, [e.choices for e in QUESTIONS]),
    ],
)
def test_a_label_is_scored_by_its_likelihood(make_run, tiny_t5, labels, examples, candidates):
    run = make_run(
        method="pte", encoder=tiny_t5, labels=labels, shape=(1, len(examples[0].choices))
    )
    writer = run.model.eval().writer
    for row, names, logits in zip(
        rows := rows_of(run, examples), candidates, writer(collate(rows)), strict=True
    ):
        for name, logit in zip(names, logits, strict=True):
            tokens = [*run.tokenizer.ids(name), END][
                : None if row.example.choices else 2
            ]  # two tell them apart
            hidden = writer.t5.decode(
                torch.tensor([[START, *tokens[:-1]]]), writer.read(collate([row])), []
            )
            torch.testing.assert_close(
                logit, writer.t5.logits(hidden)[0].log_softmax(1)[range(len(tokens)), tokens].sum()
            )


@torch.no_grad()
def test_perplexity_is_transformers_loss_on_the_explanation(make_run, tiny_t5, toy):
    run, theirs = (
        make_run(method="pte", encoder=tiny_t5),
        transformers.T5ForConditionalGeneration.from_pretrained(tiny_t5),
    )
    rows, losses = rows_of(run, toy.test[:5]), []
    for row in rows:
        prefix, text = map(
            run.tokenizer.ids, (run.labels[row.example.label] + ":", row.example.explanations[0])
        )
        output = torch.tensor([*prefix, *text, END])
        logits = theirs.eval()(
            torch.tensor([row.tokens["id"].tolist()]),
            decoder_input_ids=torch.tensor([[START, *prefix, *text]]),
        ).logits[0]
        losses += torch.nn.functional.cross_entropy(logits, output, reduction="none")[len(prefix) :]
    found = scoring.score(run.model, predict(run.model, rows, {}))
    assert found["perplexity"] == pytest.approx(torch.stack(losses).mean().exp().item(), rel=1e-4)


def test_labels_in_a_script_that_t5_lacks_are_told_apart(make_run, tiny_t5):
    run = make_run(method="pte", encoder=tiny_t5, labels=("好", "坏"))
    assert len(set(run.model.writer(collate(rows_of(run)))[0].tolist())) == 2


def test_bleu_is_sacrebleus_and_the_papers():
    test = read_file(esnli_file("esnli_test.csv"), data.NLI_LABELS)
    references = [e.explanations[:2] for e in test]
    human, copy = [e.explanations[2] for e in test], [e.texts[1] for e in test]
    assert metrics.bleu(human, references) == pytest.approx(22.5, abs=0.25)
    assert metrics.bleu(copy, references) == pytest.approx(26.25, abs=0.4)
    for texts in (human, copy):  # only the second has a brevity penalty
        ours, *theirs = (
            [" ".join(metrics.bleu_tokens(t)) for t in column[:500]]
            for column in (texts, *zip(*references, strict=True))
        )
        expected = sacrebleu.corpus_bleu(ours, theirs, tokenize="none", force=True).score
        assert metrics.bleu(texts[:500], references[:500]) == pytest.approx(expected)


def test_a_copy_is_one_whatever_its_case_and_punctuation():
    assert metrics.copy_rate(
        ["a dog runs", "A dog runs fast.", ""], ["A dog runs."] * 3
    ) == pytest.approx(1 / 3)


def test_mistakes_get_one_line(trained, tiny_t5, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"t{i},{i % 2}\n" for i in range(9)))
    flags = [
        "--method",
        "pte",
        "--encoder",
        tiny_t5,
        "--dataset",
        tmp_path / "a.csv",
        "--out",
        tmp_path / "run",
    ]
    assert "no training row has an explanation" in refusal(flags)
    assert "try loo" in refusal([trained["etp"], "text", "--explainer", "ig"], explain)
    assert "add an --explainer" in refusal([trained["pte"], "--audit"], score)
