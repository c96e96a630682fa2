from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics as sk

import scoring
from aimle import top_k_percent
from conftest import EXAMPLES, QUESTIONS, gradients, rows_of
from data import Example
from formats import collate
from refer import plausibility_loss
from scoring import pick_explainers, score
from train import Trainer


def retyped(run, example, keep):
    """The slow way to cut an input: type only the kept words, and run them alone."""
    keep = iter(keep)
    texts = tuple(" ".join(word for word in text.split() if next(keep)) for text in example.texts)
    return run.model.task(collate(rows_of(run, [Example(texts, example.label)])))[0]


@pytest.mark.parametrize("share", [0, 0.3, 0.7, 1])
def test_deleting_words_is_never_having_typed_them(make_run, share):
    run = make_run()
    batch = collate(rows_of(run))
    keep = (torch.rand(batch.words.shape) < share).float()
    expected = [retyped(run, example, k) for example, k in zip(EXAMPLES, keep, strict=True)]
    torch.testing.assert_close(run.model.task(batch, keep), torch.stack(expected))


@pytest.mark.parametrize("share", [0, 0.5, 1])
def test_a_choice_is_rated_beside_the_question_and_never_removed(make_run, share):
    run = make_run(labels=("A", "B", "C"), shape=(1, 3))
    batch = collate(rows_of(run, QUESTIONS))
    assert batch.words.sum(1).tolist() == [4, 8]  # the question's alone
    keep = (torch.rand(batch.words.shape) < share).float()
    for example, kept, logits in zip(QUESTIONS, keep, run.model.task(batch, keep), strict=True):
        pairs = [Example((example.texts[0], choice), 0) for choice in example.choices]
        kept = [*kept[: len(example.texts[0].split())], *[1] * 9]
        torch.testing.assert_close(logits, torch.cat([retyped(run, pair, kept) for pair in pairs]))


@pytest.mark.parametrize("ks", [(50,), (10, 50, 100)])
def test_loss_is_the_papers_equations(make_run, ks):
    run = make_run(k=ks, faithfulness=0.7, effect=0.0, plausibility=0.3, balance=1.0, smoothing=0.0)
    model, faithful, rated = run.model.eval(), [], []
    for example, row in zip(EXAMPLES, rows_of(run), strict=True):
        s = model.extractor(collate([row]))
        for k in ks:
            r = top_k_percent(s, s == s, k)[0]
            x, alone, rest = (
                -retyped(run, example, keep).log_softmax(0)[example.label]
                for keep in (r + 1, r, 1 - r)
            )
            faithful.append(x + 0.7 * (max(0, alone - x + 0.1) + max(0, x - rest + 1.0)))
        if example.highlight:
            rated += zip(s[0], row.gold, strict=True)
    weight = sum(not gold for _, gold in rated) / sum(gold for _, gold in rated)
    plaus = [-weight * F.logsigmoid(s) if gold else -F.logsigmoid(-s) for s, gold in rated]
    expected = sum(faithful) / len(faithful) + 0.3 * sum(plaus) / len(plaus)
    torch.testing.assert_close(model.loss(collate(rows_of(run)))["loss"], expected)


def test_a_batch_without_highlights_has_no_plausibility_loss(make_run):
    batch = collate(rows_of(make_run(), [e for e in EXAMPLES if not e.highlight]))
    assert plausibility_loss(torch.randn(batch.words.shape), batch, 0.5) == 0


@pytest.mark.parametrize("estimator", ["aimle", "imle", "ste", "none"])
@pytest.mark.parametrize(
    ("method", "term"), [("refer", "suff"), ("refer", "comp"), ("refer-paper", "comp")]
)
def test_faithfulness_reaches_the_extractor_through_the_estimator_alone(
    make_run, toy, method, term, estimator
):
    run = make_run(method=method, estimator=estimator)
    torch.nn.init.normal_(run.model.extractor.head.weight)  # AIMLE's step follows the scores' size
    run.model.aimle.beta.fill_(0.5)  # the paper's starts at 0
    terms = run.model.train().loss(collate(rows_of(run, toy.train[:32])))
    (terms[term] + terms["task"]).backward()  # with no estimator, comp alone has no gradient
    assert gradients(run.model.extractor).isfinite().all()
    assert gradients(run.model.extractor).any() == (estimator != "none")


def test_the_task_model_is_not_trained_to_fail_on_the_rest(make_run):
    run = make_run(dropout=0.0)
    torch.nn.init.normal_(run.model.extractor.head.weight)
    run.model.train().loss(collate(rows_of(run)))["comp"].backward()
    assert gradients(run.model.extractor).any() and not gradients(run.model.task).any()


def test_our_optimiser_is_plain_adamw(make_run, toy):
    """The standing sparse gradient of the token tables changes no number."""
    ours, plain = (make_run(layer_decay=1.0, effect=0.0) for _ in range(2))
    trainer = Trainer(ours.model.eval())
    adamw = torch.optim.AdamW(plain.model.parameters(), 1e-3, (0.9, 0.98), weight_decay=0)
    for step in range(3):
        rows = rows_of(ours, toy.train[4 * step : 4 * step + 4])
        trainer.step(rows, 1e-3)
        adamw.zero_grad()
        plain.model.eval().loss(collate(rows))["loss"].backward()
        adamw.step()
    for name in ("task", "extractor"):
        tables = [getattr(run.model, name).encoder.tokens.weight for run in (ours, plain)]
        torch.testing.assert_close(*tables, atol=2e-5, rtol=0)


@pytest.mark.parametrize("batch_tokens", [1, 60])
def test_accumulating_gives_the_whole_batchs_gradient(make_run, batch_tokens):
    """In evaluation mode, so without AIMLE's part: its lambda is a statistic of each pass."""
    results = []
    for budget in (batch_tokens, 4096):
        run = make_run(batch_tokens=budget, balance=1.0, effect=0.0)  # its cuts are random
        trainer = Trainer(run.model.eval())
        trainer.optimizer = mock.Mock(param_groups=[])  # one that leaves the gradients in place
        results.append([trainer.step(rows_of(run), 0), gradients(run.model)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)


@torch.no_grad()
def test_figures_match_a_slow_evaluation(make_run):
    run = make_run(batch_tokens=60, k=(20, 50))
    torch.nn.init.normal_(run.model.extractor.effect_head.weight)  # or every score would tie
    rows, ks = rows_of(run), (1, 5, 10, 20, 50)
    predictions = scoring.test(run.model, rows, pick_explainers(run.model))
    figures = score(run.model, predictions)
    for ours, explainer in ((figures, "own"), (figures["random"], "random")):
        slow = {name: [] for name in ("comp", "suff", "token_f1", "paper_f1", "paper_auprc")}
        for row, s in ((p.row, p.rankings[explainer].scores) for p in predictions):
            p = retyped(run, row.example, np.ones(len(s))).softmax(0)
            masks = [s >= np.sort(s)[-max(1, round(len(s) * k / 100))] for k in ks]
            for name, keeps in (("suff", masks), ("comp", [~r for r in masks])):
                slow[name].append(
                    [(p - retyped(run, row.example, r).softmax(0))[p.argmax()] for r in keeps]
                )
            if row.example.highlight:
                slow["token_f1"].append([sk.f1_score(row.gold, r) for r in masks[3:]])
                gold, pieces = zip(
                    *((row.gold[w], s[w]) if w >= 0 else (False, -99) for w in row.tokens["word"]),
                    strict=True,
                )
                slow["paper_f1"].append(sk.f1_score(gold, np.array(pieces) > 0, average="macro"))
                slow["paper_auprc"].append(sk.auc(*sk.precision_recall_curve(gold, pieces)[1::-1]))
        for name in ("comp", "suff", "token_f1"):
            assert ours[name] == pytest.approx(np.mean(slow[name]), abs=1e-6)
            assert ours["by_k"]["50"][name] == pytest.approx(np.mean(slow[name], 0)[-1], abs=1e-6)
        assert ours["paper"] == pytest.approx(
            {
                "comp": ours["by_k"]["50"]["comp"] / 2,
                "suff": ours["by_k"]["50"]["suff"] / 2,
                "token_f1": np.mean(slow["paper_f1"]),
                "auprc": np.mean(slow["paper_auprc"]),
            }
        )


def test_without_highlights_plausibility_is_left_out(make_run):
    run = make_run()
    rows = rows_of(run, [e for e in EXAMPLES if not e.highlight])
    figures = score(run.model, scoring.test(run.model, rows, pick_explainers(run.model)))
    assert not {"token_f1", "iou_f1", "auprc"} & {*figures, *figures["paper"], *figures["random"]}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu(make_run):
    results = []
    for device in ("cpu", "cuda"):
        run = make_run(device=device, effect=0.0, noise=0.0, dropout=0.0)
        loss = run.model.train().loss(collate(rows_of(run), device))["loss"]
        loss.backward()
        results.append([loss.cpu(), gradients(run.model.cpu())])
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
