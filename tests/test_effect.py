"""The extractor's scores for a class, and the loss that teaches them."""

import json
import random

import numpy as np
import pytest
import torch

import data
import explain
import refer
import runs
import score
import train
from baselines.explainers import gate_gradient
from conftest import EXAMPLES, QUESTIONS, ROOT, gradients, refusal, results, rows_of, train_quickly
from data import Example
from explain import Explainer
from formats import collate
from scoring import pick_explainers, predict

SHAPES = [(EXAMPLES, (2, 0)), (QUESTIONS, (1, 3))]


def with_random_heads(run):
    for head in (run.model.extractor.head, run.model.extractor.effect_head):
        torch.nn.init.normal_(head.weight)
    return run.model.eval()


@pytest.mark.parametrize(("examples", "shape"), SHAPES)
def test_the_loss_is_its_equation_row_by_row(make_run, monkeypatch, examples, shape):
    run = make_run(shape=shape)
    model = with_random_heads(run)
    cuts = []
    select = model.select
    monkeypatch.setattr(model, "select", lambda *given: cuts.append(select(*given)) or cuts[-1])
    rows = rows_of(run, examples)
    batch = collate(rows)
    found = model.effect_loss(model.extractor.rate(batch)[1], batch)

    errors = []
    for i, row in enumerate(rows):
        alone = collate([row])
        hidden = model.extractor.encoder(alone.ids, alone.types, alone.mask)
        by_token = model.extractor.effect_head(hidden)
        n = len(row.gold)
        by_word = [
            torch.cat(
                [x[index == w].mean(0) for x, index in zip(by_token, alone.word_index, strict=True)]
            )
            for w in range(n)
        ]
        for cut in cuts:
            r = cut[i : i + 1, :n]
            actual = model.task(alone, r).softmax(1) - model.task(alone, 1 - r).softmax(1)
            said = sum((e - e.mean()) * (1 if r[0, w] else -1) for w, e in enumerate(by_word))
            errors.append((refer.EFFECT_SCALE * said / n - actual).square().sum())
    assert len(cuts) == 3
    torch.testing.assert_close(found, sum(errors) / len(errors))


@pytest.mark.parametrize(("examples", "shape"), SHAPES)
def test_a_long_row_learns_what_a_small_step_in_each_gate_does(
    make_run, monkeypatch, examples, shape
):
    run = make_run(shape=shape)
    model = with_random_heads(run).double()
    batch = collate(rows_of(run, examples[:2]))
    r = model.select(torch.randn(batch.words.shape, dtype=torch.double), batch.words, 50)
    monkeypatch.setattr(model, "select", lambda *_: r.clone())
    monkeypatch.setattr(torch, "randint_like", lambda labels, _: torch.ones_like(labels))
    effects = model.extractor.rate(batch)[1]
    with torch.no_grad():  # as in validation
        found = model.error_on_slopes(effects, batch)

    for i, row in enumerate(batch.rows):
        slopes = torch.zeros(len(row.gold), dtype=torch.double)
        for w in range(len(slopes)):
            keep = r if r[i, w] else 1 - r  # the half that has the word
            step = torch.zeros_like(r)
            step[i, w] = 1e-5
            change = (model.task(batch, keep + step) - model.task(batch, keep - step))[i]
            slopes[w] = (change[1] - change.mean()).item()
        actual = torch.asinh(slopes / slopes.abs().mean())
        expected = (effects[i, 1, : len(slopes)] - actual).square().mean()
        assert found[i].item() == pytest.approx(expected.item(), rel=1e-5)


def test_a_rows_own_length_chooses_its_teacher(make_run, monkeypatch):
    run = make_run(("bad", "good"), (1, 0))
    lengths = [refer.LONG + 1, 3, refer.LONG, refer.LONG + 9]
    batch = collate(rows_of(run, [Example(("happy " * n,)) for n in lengths]))
    monkeypatch.setattr(run.model, "error_on_cuts", lambda _, part: 1.0 * part.words.sum(1))
    monkeypatch.setattr(run.model, "error_on_slopes", lambda effects, _: 1000 * effects[:, 0, 0])
    effects = torch.tensor([1.0, 2, 4, 8])[:, None, None]
    assert run.model.effect_loss(effects, batch) == (3 + refer.LONG + 1000 + 8000) / 4


def test_it_alone_finds_the_word_in_a_long_text(tiny, tmp_path):
    rng = random.Random(0)
    lines = ["text,label"]
    for _ in range(300):
        word, label = rng.choice([("*happy*", "good"), ("*sad*", "bad")])
        words = rng.choices(data.PEOPLE, k=76) + [word] * 4
        lines.append(f"{' '.join(rng.sample(words, 80))},{label}")
    (file := tmp_path / "a.csv").write_text("\n".join(lines))
    flags = "--plausibility 0 --estimator none --epochs 5 --batch-size 8 --lr 2e-3".split()
    test = results(train_quickly(tmp_path / "run", tiny, str(file), *flags))["test"]
    assert test["auprc"] > 0.9  # cuts reach 0.5


@pytest.mark.parametrize("long", [0, refer.LONG])
def test_it_teaches_the_extractor_alone_and_leaves_dropout_on(make_run, monkeypatch, long):
    monkeypatch.setattr(refer, "LONG", long)
    run = make_run()
    run.model.train().loss(collate(rows_of(run)))["effect"].backward()
    assert gradients(run.model.extractor).any() and not gradients(run.model.task).any()
    assert run.model.task.encoder.training


@pytest.mark.parametrize("method", ["refer-paper", "unirex-dlm"])
def test_the_papers_methods_have_one_head(make_run, method):
    assert make_run(method=method).model.extractor.effect_head is None
    assert "no use for --effect" in refusal(["--method", method, "--effect", "1"])


@pytest.mark.parametrize("name", [None, "gate", "gxi", "ig", "loo"])
@pytest.mark.parametrize(("examples", "shape"), SHAPES)
def test_scores_are_for_the_predicted_class_and_never_the_gold(make_run, name, examples, shape):
    run = make_run(shape=shape)
    model = with_random_heads(run)
    explainers = pick_explainers(model, name, steps=2)
    same_text = [Example(examples[0].texts, c, None, examples[0].choices) for c in range(3)]
    rows = rows_of(run, same_text)
    first, *others = predict(model, rows, explainers)
    for other in others:
        assert other.ranking.scores == pytest.approx(first.ranking.scores, abs=1e-5)
    for c in range(3):
        (asked,) = predict(model, rows[:1], explainers, label=c)
        assert np.allclose(asked.ranking.effects, first.ranking.effects, atol=1e-5) == (
            c == first.label
        )


def test_it_alone_finds_the_word_for_and_the_word_against(tiny, keywords, tmp_path):
    flags = "--plausibility 0 --estimator none --epochs 8".split()
    explainer = Explainer(train_quickly(tmp_path, tiny, keywords, *flags))
    assert results(tmp_path)["test"]["auprc"] > 0.95
    text = "pilot nurse baker farmer singer tall old sad busy quiet"
    why = [word.score for word in explainer(text).words]
    why_not = [word.score for word in explainer(text, label="good").words]
    assert np.argmax(why) == np.argmin(why_not) == 7 and why[7] > 0 > why_not[7]


def test_it_finds_the_word_behind_a_choice(tiny, tmp_path):
    rng = random.Random(0)
    lines = []
    for _ in range(400):
        choices = rng.sample(["hot", "cold"], 2)
        answer = rng.randrange(2)
        words = rng.choices(data.PEOPLE, k=5)
        words.insert(rng.randrange(6), f"*{choices[answer]}*")
        row = {"question": " ".join(words), "choices": choices, "answer": "AB"[answer]}
        lines.append(json.dumps(row))
    (file := tmp_path / "a.jsonl").write_text("\n".join(lines))
    flags = "--plausibility 0 --epochs 10 --lr 5e-3 --batch-size 16".split()
    test = results(train_quickly(tmp_path / "run", tiny, str(file), *flags))["test"]
    assert test["accuracy"] > 0.9 and test["auprc"] > 0.9


def test_a_run_that_found_no_highlights_scores_the_same_once_loaded(tiny, tmp_path):
    flags = ["--highlights", "0", "--max-steps", "5", "--eval-size", "9"]
    folder = train_quickly(tmp_path / "run", tiny, "toy", *flags)
    assert runs.load(folder).model.settings.plausibility > 0
    score.main([folder, *flags[-2:], "--dtype", "float32", "--out", str(tmp_path / "a.json")])
    assert json.loads((tmp_path / "a.json").read_text()) == results(folder)["test"]


@pytest.mark.parametrize(("examples", "shape"), SHAPES)
def test_the_gate_explainer_is_the_slope_of_a_small_step(make_run, examples, shape):
    run = make_run(shape=shape)
    model = run.model.eval().double()
    batch = collate(rows_of(run, examples[:2]))
    found = gate_gradient(model, batch)
    assert found.abs().max() > 1e-3
    for i, w in batch.words.nonzero().tolist():
        step = torch.zeros(batch.words.shape, dtype=torch.double)
        step[i, w] = 1e-4
        up, down = (
            model.task(batch, 1 + s).log_softmax(1)[i, batch.labels[i]] for s in (step, -step)
        )
        assert found[i, w].item() == pytest.approx((up - down).item() / 2e-4, abs=1e-5)


def test_the_weight_is_refused_where_it_would_do_nothing():
    assert "--effect does nothing" in refusal(["--faithfulness", "0", "--effect", "1"])


def test_t5_has_no_gate():
    argv = [ROOT / "tests/runs/format-2-pte", "a", "b", "--explainer", "gate"]
    assert "which T5 lacks" in refusal(argv, explain)


def test_the_cuts_are_near_the_extractors_own_ranking_for_either_class(make_run):
    run = make_run(("bad", "good"), (1, 0))
    batch = collate(rows_of(run, [data.Example(("the baker was happy at home all day",))] * 400))
    effects = torch.zeros(400, 2, 8)
    assert refer.draw_ranking(effects, batch).argmax(1).unique().numel() == 8
    effects[:, 0, 3] = effects[:, 1, 5] = 0.01
    firsts = refer.draw_ranking(effects, batch).argmax(1).bincount()
    assert firsts[3] > 140 and firsts[5] > 140 and firsts.all()


def test_head_lr_speeds_up_the_heads_alone(make_run):
    moved = []
    for head_lr in (1.0, 8.0):
        run = make_run(head_lr=head_lr)
        weights = run.model.task.head.weight, run.model.task.encoder.layers[-1].up.weight
        before = [weight.clone() for weight in weights]
        train.Trainer(run.model).step(rows_of(run), 1e-3)
        moved += [(new - old).abs().max().item() for new, old in zip(weights, before, strict=True)]
    assert moved == pytest.approx([1e-3, 1e-3, 8e-3, 1e-3], rel=0.01)  # AdamW's first step
