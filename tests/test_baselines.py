import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from captum.attr import LayerGradientXActivation, LayerIntegratedGradients

import explain
import score
import train
import training
from aimle import top_k_percent
from baselines import EXPLAINERS, METHODS
from baselines.explainers import (
    completeness_gap,
    gradient_x_input,
    integrated_gradients,
    leave_one_out,
)
from conftest import (
    DISTILROBERTA,
    EXAMPLES,
    MINILM,
    QUESTIONS,
    assert_same_run,
    gradients,
    interrupt,
    refusal,
    results,
    rows_of,
    train_quickly,
)
from data import Example
from formats import collate, encode
from scoring import pick_explainers, predict
from train import Trainer

RANKERS = [name for name in METHODS if name not in ("pte", "etp")]
VARIANTS = [(name, {}) for name in RANKERS] + [
    (name, {"plausibility": 1.0}) for name in ("sgt", "fresh", "a2r")
]

# Explainers ------------------------------------------------------------------------------------


@pytest.mark.parametrize("name", [MINILM, DISTILROBERTA])
def test_attributions_match_captum_on_transformers(make_run, name):
    run, theirs = make_run(encoder=name), transformers.AutoModel.from_pretrained(name).eval()
    model, rows = run.model.eval(), rows_of(run, EXAMPLES[:2])
    batch = collate(rows)
    ours = {"ig": integrated_gradients(model, batch, 6), "gxi": gradient_x_input(model, batch)}

    def logits(ids, types):
        types = types.clamp(max=theirs.config.type_vocab_size - 1)
        positions = torch.arange(ids.shape[1])[None] + 2 * (
            name == DISTILROBERTA
        )  # or its padding would move them
        return model.task.head(
            theirs(ids, token_type_ids=types, position_ids=positions).last_hidden_state[:, 0]
        )

    for i, row in enumerate(rows):
        ids, types, word = torch.tensor(row.tokens.tolist()).T[:, None]
        given = {"target": row.example.label, "additional_forward_args": types}
        layer, blank = (
            theirs.embeddings.word_embeddings,
            ids.where(word < 0, theirs.config.pad_token_id),
        )
        expected = {
            "ig": LayerIntegratedGradients(logits, layer).attribute(ids, blank, n_steps=6, **given),
            "gxi": LayerGradientXActivation(logits, layer).attribute(ids, **given),
        }
        for key, values in expected.items():
            by_word = torch.stack([values[word == w].sum() for w in range(len(row.gold))]).float()
            assert by_word.abs().max() > 1e-3
            torch.testing.assert_close(ours[key][i, : len(by_word)], by_word, atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(("examples", "shape"), [(EXAMPLES, (2, 0)), (QUESTIONS, (1, 3))])
def test_integrated_gradients_add_up_and_take_no_more_memory_with_more_steps(
    make_run, examples, shape
):
    model = make_run(shape=shape, batch_tokens=400).model.eval()
    batch, sizes, largest = collate(rows_of(model.schema, examples)), [], []
    model.task.register_forward_pre_hook(lambda _, given: sizes.append(given[0].mask.numel()))
    for steps in (8, 256):
        scores = integrated_gradients(model, batch, steps)
        largest.append(max(sizes))
    assert largest[0] == largest[1] <= 400
    gap, change = completeness_gap(model, batch, scores)
    assert gap.abs().max() < 1e-4 < change.abs().min()
    model.settings = replace(model.settings, batch_tokens=10**6)
    torch.testing.assert_close(integrated_gradients(model, batch, 256), scores)


@torch.no_grad()
def test_leave_one_out_is_retyping_without_the_word(make_run):
    run = make_run(batch_tokens=50)
    text = "the baker unhappily was sad".split()
    texts = [text, *(text[:i] + text[i + 1 :] for i in range(5))]
    rows = rows_of(run, [Example((" ".join(words),), 1) for words in texts])
    whole, *without = run.model.eval().task(collate(rows)).softmax(1)
    expected = torch.stack([(whole - p)[1] for p in without])
    torch.testing.assert_close(leave_one_out(run.model, collate(rows[:1]))[0], expected)


@pytest.mark.parametrize("method", ["refer", "plain", "fresh", "a2r", "pte"])
@pytest.mark.parametrize(("examples", "shape"), [(EXAMPLES, (2, 0)), (QUESTIONS, (1, 3))])
def test_every_explainer_gives_the_same_alone_or_in_a_batch(
    make_run, tiny, tiny_t5, method, examples, shape
):
    run = make_run(method=method, shape=shape, encoder=tiny_t5 if method == "pte" else tiny)
    explainers = EXPLAINERS | pick_explainers(run.model) | pick_explainers(run.model, "ig", 4)
    if run.model.writes:
        del explainers["gate"]
    for together in predict(run.model, rows_of(run, examples), explainers, [20]):
        (alone,) = predict(run.model, [together.row], explainers, [20])
        assert alone.probabilities == pytest.approx(together.probabilities, abs=1e-5)
        for name, ranking in together.rankings.items():
            assert len(ranking.scores) == len(together.row.gold)  # special tokens have no score
            np.testing.assert_allclose(alone.rankings[name].scores, ranking.scores, atol=2e-5)
            assert (alone.rankings[name].selected[50] == ranking.selected[50]).all()
            np.testing.assert_allclose(alone.rankings[name].cut[20], ranking.cut[20], atol=1e-5)


def test_the_controls_and_the_gap_on_a_trained_run(keyword_run, tmp_path):
    found = {}
    for name in ("gold", "random", "ig"):
        score.main(
            [
                keyword_run,
                "--explainer",
                name,
                "--dtype",
                "float32",
                "--out",
                str(tmp_path / "a.json"),
            ]
        )
        found[name] = json.loads((tmp_path / "a.json").read_text())
    assert (
        found["gold"]["auprc"] == 1
        and found["random"]["auprc"] == found["gold"]["random"]["auprc"] < 0.4
    )
    assert 0 < found["ig"]["completeness_gap"] < 0.05


# Each method does what its paper says ----------------------------------------------------------


@pytest.mark.parametrize(("method", "given"), VARIANTS)
def test_every_method_learns_the_planted_word(tiny, keyword_folder, tmp_path, method, given):
    flags = [f"--{name}={value}" for name, value in given.items()]
    test = results(
        train_quickly(tmp_path, tiny, keyword_folder, "--method", method, "--epochs", "6", *flags)
    )["test"]
    ours, random = (
        figures["by_k"]["50"]["comp"] - figures["by_k"]["50"]["suff"]
        for figures in (test, test["random"])
    )
    assert test["accuracy"] > 0.9 and ours > random + 0.1
    assert test["auprc"] > (0.9 if given else test["random"]["auprc"] + 0.1)
    assert (test["suff"] == 0) == METHODS[method].reads_rationale


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["pairs", "choices"])
def test_every_method_trains_resumes_scores_and_explains(
    tiny, tiny_t5, tmp_path, monkeypatch, capsys, method, kind
):
    dataset, texts = "toy", ["the baker was sad", "he was happy"]
    if kind == "choices":
        rows = [
            {
                "question": f"*{i}* was it",
                "choices": ["hot", "so cold"],
                "answer": "AB"[i % 2],
                "explanation": "it is",
            }
            for i in range(20)
        ]
        (dataset := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
        texts.append("cold")
    flags = (
        f"--method {method} --dataset {dataset} --encoder "
        f"{tiny_t5 if method in ('pte', 'etp') else tiny} --k 20 50"
    )
    flags = [
        *flags.split(),
        *"--preset laptop --max-steps 2 --batch-size 4 --eval-size 4 --save-every 1 --out".split(),
    ]
    if method in ("pte", "etp"):
        del flags[6:9]
        monkeypatch.setattr("pte.LONGEST", 4)
    train.main([*flags, whole := str(tmp_path / "whole")])
    for steps in range(1, 2 * len(METHODS[method].stages)) if kind == "pairs" else []:
        interrupt([*flags, broken := str(tmp_path / str(steps))], monkeypatch, steps)
        train.main([*flags, broken, "--resume"])
        assert_same_run(whole, broken)
    score.main([whole, "--eval-size", "4", "--out", str(tmp_path / "a.json")])
    assert json.loads((tmp_path / "a.json").read_text()) == results(whole)["test"]
    capsys.readouterr()
    explain.main([whole, *texts, "--json", "--explainer", "loo"])
    assert len(json.loads(capsys.readouterr().out)["words"]) == (7 if kind == "pairs" else 4)


@pytest.mark.parametrize("method", ["fresh", "a2r"])
def test_given_the_selection_no_other_word_matters(make_run, toy, monkeypatch, method):
    run = make_run(method=method)
    for before in predict(run.model, rows_of(run, toy.test[:5]), pick_explainers(run.model), [50]):
        ranking, example = before.rankings["own"], before.row.example
        assert (ranking.cut[50][1] == pytest.approx(before.probabilities)) and ranking.cut[50][
            2
        ] == pytest.approx(
            run.model.task(collate(rows_of(run, [Example(("", ""))]))).softmax(1)[0].tolist(),
            abs=1e-6,
        )
        for unselected in (True, False):
            swap = iter(ranking.selected[50] != unselected)
            texts = tuple(
                " ".join("zebra" if next(swap) else w for w in text.split())
                for text in example.texts
            )
            with monkeypatch.context() as patch:
                patch.setattr(
                    run.model, "scores", lambda _, s=ranking.scores: torch.tensor(s)[None]
                )
                (after,) = predict(run.model, rows_of(run, [Example(texts)]), {})
            assert (
                after.probabilities == pytest.approx(before.probabilities, abs=1e-6)
            ) == unselected


def backward(run, term, stage=""):
    run.model.stage = stage
    run.model.zero_grad()
    run.model.train().loss(collate(rows_of(run)))[term].backward()
    return {
        name
        for name, part in run.model.named_children()
        if [*part.parameters()] and gradients(part).any()
    }


def test_what_trains_what(make_run):
    assert backward(make_run(method="unirex-dlm"), "comp") == {"task"}
    assert backward(make_run(method="unirex-dlm"), "plaus") == {"extractor"}
    assert backward(make_run(method="unirex-slm"), "plaus") == {"extractor", "task"}  # one encoder
    assert backward(make_run(method="sgt", plausibility=1.0), "plaus") == {
        "task"
    }  # through the attributions
    assert backward(make_run(method="a2r"), "divergence") == {
        "task",
        "extractor",
        "soft_encoder",
        "soft_head",
    }
    for stage in ("ranker", "task"):
        assert backward(make_run(method="fresh"), "loss", stage) == {stage}


def test_refer_paper_has_no_remedy(make_run):
    run = make_run(method="refer-paper", dropout=0.0)
    aimle, head = run.model.aimle, run.model.task.head.weight
    assert (
        aimle.central,
        aimle.centre,
        aimle.beta,
        aimle.beta_step,
        aimle.target,
        aimle.noise,
    ) == (
        0,
        0,
        0,
        1e-4,
        1,
        1,
    )
    comp, task = (
        torch.autograd.grad(run.model.loss(collate(rows_of(run)))[term], head)[0]
        for term in ("comp", "task")
    )
    assert not comp.allclose(task, atol=1e-3)  # so the pass on the rest trains it too


def test_the_divergences_are_the_papers(make_run):
    batch = collate(rows_of(make_run()))
    sgt, a2r = (make_run(method=name).model.eval() for name in ("sgt", "a2r"))
    p, q = (
        sgt.task(batch, keep).softmax(1)
        for keep in (None, top_k_percent(sgt.scores(batch), batch.words, 50))
    )
    terms = sgt.loss(batch)
    torch.testing.assert_close(
        terms["loss"] - terms["task"], 0.5 * F.kl_div(q.log(), p, reduction="batchmean")
    )

    seen = []
    a2r.soft_head.register_forward_hook(lambda *call: seen.append(call[2].softmax(1)))
    found, q = (
        a2r.loss(batch)["divergence"],
        a2r.task(batch, top_k_percent(a2r.scores(batch), batch.words, 50)).softmax(1),
    )
    halves = [F.kl_div(((seen[0] + q) / 2).log(), p, reduction="batchmean") for p in (seen[0], q)]
    torch.testing.assert_close(found, sum(halves) / 2)


def test_sgts_second_derivative_passes_through_sparse_attention(make_run):
    run = make_run(method="sgt", plausibility=1.0, max_length=1024, dropout=0.0)
    examples = [Example(("happy baker " * n,), 0, (b"\1\0" * n,)) for n in (100, 400)]
    rows = [encode(example, run.tokenizer, 1024) for example in examples]
    assert Trainer(run.model.train()).step(rows, 1e-3)["plaus"] > 0


def test_highlights_are_kept_for_a_share_of_the_training_rows(make_run, toy):
    def kept(share, seed, split="train"):
        rows = training.prepare(toy, split, make_run(highlights=share, seed=seed, train_size=None))
        return {i for i, row in enumerate(rows) if row.gold.any()}

    assert len(kept(0.1, 0)) == 128 and kept(0.1, 1) != kept(0.1, 0) < kept(0.5, 0)
    assert len(kept(0.1, 0, "test")) == 300


def test_flags_that_a_method_would_ignore_are_refused(tiny, tmp_path):
    for flags in (
        "plain --plausibility 1",
        "fresh --faithfulness 1",
        "unirex-dlm --estimator ste",
        "pte --highlights 0.5",
    ):
        assert f"no use for {flags.split()[1]}" in refusal(
            ["--method", *flags.split(), "--out", tmp_path / "a"]
        )
    flags = [
        "--method",
        "fresh",
        "--plausibility",
        1,
        "--highlights",
        0,
        "--encoder",
        tiny,
        "--out",
        tmp_path / "a",
    ]
    assert "no training row has a highlight" in refusal(flags) and not (tmp_path / "a").exists()
    assert "does nothing while --plausibility is 0" in refusal(
        ["--method", "sgt", "--highlights", 0.1]
    )
    assert "does nothing while --faithfulness is 0" in refusal(
        ["--faithfulness", 0, "--estimator", "ste"]
    )


def test_with_no_highlights_kept_they_play_no_part(tiny, tmp_path):
    flags = ["--max-steps", "3", "--eval-size", "9"]
    none_kept = train_quickly(tmp_path / "a", tiny, "toy", *flags, "--highlights", "0")
    assert_same_run(
        none_kept, train_quickly(tmp_path / "b", tiny, "toy", *flags, "--plausibility", "0")
    )
