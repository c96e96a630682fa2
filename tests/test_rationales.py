"""Rationales as people see them: their size, their check, their table and their page."""

import csv
import re
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

import compare
import data
import explain
import runs
import score
import scoring
import training
from baselines import METHODS
from conftest import EXAMPLES, QUESTIONS, ROOT, log, refusal, results, rows_of, train_quickly
from explain import Explainer
from formats import collate
from method import Method
from scoring.auto import GROWTH
from test_explain import Page, records, run

SAD = "pilot nurse baker farmer singer tall old sad busy quiet"


@torch.no_grad()
@pytest.mark.parametrize("threshold", [None, 0.5])
@pytest.mark.parametrize("choices", [False, True])
def test_auto_is_the_slow_search(make_run, toy, threshold, choices):
    run = make_run(effect=0.0, shape=(1, 3) if choices else (2, 0))
    model = run.model.eval()
    model.settings = replace(model.settings, threshold=threshold)
    rows = rows_of(run, QUESTIONS if choices else EXAMPLES + toy.test[:30])
    # So that the untrained classes are close, and a few words often give another one.
    model.task.head.bias -= model.task(collate(rows)).mean(0)[: model.schema.outputs]
    grown = 0
    for p in scoring.predict(model, rows, scoring.pick_explainers(model), ["auto"]):
        scores = p.ranking.scores
        first = count = 1 if threshold is None else max(1, (scores > threshold).sum())
        while True:
            r = scores >= np.sort(scores)[-count]
            if model.task(collate([p.row]), torch.tensor(r)[None].float()).argmax() == p.label:
                break
            count = min(len(scores), int(np.ceil(count * GROWTH)))
        assert (p.ranking.selected["auto"] == r).all()
        grown += count > first
    assert grown or choices


def test_the_threshold_is_kept_and_gives_the_planted_word(keyword_run):
    assert runs.describe(Path(keyword_run))[0].threshold is not None
    auto = results(keyword_run)["test"]["auto"]
    assert auto["iou_f1"] == auto["same_label"] == 1 and auto["size"] == pytest.approx(0.1)
    assert Explainer(keyword_run)(SAD).rationale == ["sad"]


@pytest.mark.parametrize("partly_marked", [0, 25])
def test_highlights_of_every_word_do_not_set_the_threshold(keyword_run, tmp_path, partly_marked):
    folder = shutil.copytree(keyword_run, tmp_path / "run")
    run = runs.load(folder)
    examples = data.load_dataset(run.model.settings.dataset).train[:75]
    whole = [replace(e, highlight=(b"\1" * 10,)) for e in examples[partly_marked:]]
    training.choose_threshold(run.model, rows_of(run, examples[:partly_marked] + whole), folder)
    assert Explainer(folder)(SAD).rationale == ["sad"]


def test_without_highlights_the_rationale_is_small_too(tiny, keywords, tmp_path):
    auto = results(train_quickly(tmp_path, tiny, keywords, "--plausibility", "0", "--epochs", "8"))[
        "test"
    ]["auto"]
    assert auto["size"] < 0.2 and auto["same_label"] == 1 and auto["token_f1"] > 0.8


@pytest.mark.parametrize("label", [None, "neutral"])
@pytest.mark.parametrize("k", [30, "auto"])
def test_the_check_is_retyping_the_two_parts(nli_run, k, label):
    explainer = Explainer(nli_run, k=k, label=label)
    result = explainer("the tall baker was happy today", "the baker was sad at home")
    for selected, found in ((True, result.p_rationale), (False, result.p_rest)):
        words = [word for word in result.words if word.selected == selected]
        texts = tuple(" ".join(w.text for w in words if w.segment == i) for i in (0, 1))
        batch = collate(rows_of(explainer.run, [replace(EXAMPLES[0], texts=texts, highlight=None)]))
        p = explainer.run.model.task(batch).softmax(1)[0].tolist()
        assert found == pytest.approx(
            p[explainer.run.labels.index(label or result.label)], abs=1e-5
        )
    assert result.as_dict()["p_rest"] == result.p_rest and "without them" in result.text()


@pytest.mark.parametrize("flags", [[], ["--explainer", "loo"]])
def test_why_not(keyword_run, capsys, flags):
    (record,) = records(capsys, keyword_run, SAD, "--label", "GOOD", *flags)
    assert (record["label"], record["explained"]) == ("bad", "good")
    assert min(record["words"], key=lambda word: word["effect"])["text"] == "sad"
    assert "sad" not in " ".join(record["rationale"])
    out = run(capsys, keyword_run, SAD, "--label", "good", *flags).out
    assert "the words are for good" in out and re.search(r"against .*sad", out)


def test_a_word_against_has_its_own_colour_and_class(keyword_run):
    result = Explainer(keyword_run)(SAD, label="good")
    assert "153msad" in result.text(colour=True)
    assert re.search(r'class="against"[^>]*>sad<', result._repr_html_())


def test_a_class_that_no_word_speaks_for_gets_none(keyword_run, tmp_path, capsys):
    flags = ["--label", "good", "--explainer", "loo", "--csv", tmp_path / "a.csv"]
    assert records(capsys, keyword_run, "sad", *flags)[0]["rationale"] == []
    header, row = (tmp_path / "a.csv").read_text().split()
    assert header.endswith("rationale,explained") and row.endswith(",,good")


@pytest.mark.parametrize("method", ["fresh", "a2r"])
def test_auto_stays_within_what_the_model_read(make_run, toy, method):
    run = make_run(method=method, k=(30,))
    run.model.settings = replace(run.model.settings, threshold=-99.0)
    rows = rows_of(run, toy.test[:9])
    for p in scoring.test(run.model, rows, scoring.pick_explainers(run.model)):
        assert (p.ranking.selected["auto"] == p.ranking.selected[30]).all()


def test_labels_that_cannot_be_explained(keyword_run):
    assert "none of bad, good" in refusal([keyword_run, SAD, "--label", "fine"], explain)
    old = [ROOT / "tests/runs/format-1", "a", "b", "--label", "neutral"]
    assert "needs --explainer gate or loo" in refusal(old, explain)


@pytest.mark.parametrize("method", ["refer", "sgt", "fresh", "a2r"])
def test_every_choice_of_words_goes_through_select(make_run, monkeypatch, method):
    def first_word(self, scores, words, percent):
        return torch.zeros_like(scores).index_fill(1, torch.tensor(0), 1)

    monkeypatch.setattr(Method, "select", first_word)
    run = make_run(method=method)
    run.model.stage = list(run.model.stages)[-1]
    kept = []
    run.model.task.register_forward_pre_hook(lambda _, given: kept.extend(given[1:]))
    run.model.train().loss(collate(rows_of(run)))["loss"].backward()
    assert kept and all(keep[:, 1:].eq(1 - keep[:, :1]).all() for keep in kept)
    for p in scoring.test(run.model, rows_of(run), scoring.pick_explainers(run.model)):
        for ranking in p.rankings.values():
            assert all(np.flatnonzero(r).tolist() == [0] for r in ranking.selected.values())


def test_the_table_has_each_row_by_id_and_no_formula(keyword_run, tmp_path, capsys):
    rows = [["a7", "tall, sad baker"], ["-1", '=HYPERLINK("x") happy'], ["@c", ""], ["d", "é\nsad"]]
    with (file := tmp_path / "a.csv").open("w", newline="") as out:
        csv.writer(out).writerows([["id", "text"], *rows])
    for _ in range(2):  # it may replace its own table
        run(capsys, keyword_run, "--file", file, "--k", 100, "--csv", table := tmp_path / "b.csv")
    with table.open(encoding="utf-8-sig", newline="") as written:
        found = list(csv.DictReader(written))
    assert list(found[0]) == ["id", "text", "prediction", "probability", "rationale"]
    assert [row["id"] for row in found] == ["a7", "-1", "'@c", "d"]
    texts = ["tall, sad baker", '\'=HYPERLINK("x") happy', "", "é\nsad"]
    assert [row["text"] for row in found] == [row["rationale"] for row in found] == texts
    assert [row["prediction"] for row in found] == ["bad", "good", "", "bad"]
    for source, target in ((file, file), (table, table)):
        assert "choose another name" in refusal(
            [keyword_run, "--file", source, "--csv", target], explain
        )


def test_the_page_shows_confusions_words_and_the_worst_errors_first(keyword_run, tmp_path):
    rows = [
        f"<b> {i} baker was {word},{label}"
        for i in range(6)
        for word, label in (("sad", "bad"), ("happy", "good"))
    ]
    rows += ["farmer singer tall happy,bad", "pilot nurse baker tall old happy,bad"]
    (file := tmp_path / "a.csv").write_text("\n".join(["text,label", *rows]))
    score.main([keyword_run, "--dataset", str(file), "--html", str(tmp_path / "a.html")])
    html = (tmp_path / "a.html").read_text()
    assert "<th>bad</th><td>6</td><td>2</td><td>8</td><td>0.857</td>" in html
    assert "<b>bad</b> sad&nbsp;" in html and "<b>good</b> happy&nbsp;" in html
    assert "pilot&nbsp;" not in html  # it is in too few rows
    page = Page(html)
    articles = [a["class"] for tag, a in page.tags if tag == "article"]
    assert articles == ["refer wrong"] * 2 + ["refer"] * 12 and "<b>" in page.texts
    first, second = map(float, re.findall(r"</b> p = ([\d.]+)", html)[:2])
    assert first >= second


@pytest.mark.parametrize("method", METHODS)
def test_every_method_logs_its_task_loss(make_run, tiny, tiny_t5, toy, method):
    run = make_run(method=method, encoder=tiny_t5 if METHODS[method].writes else tiny)
    for stage in run.model.stages.keys() - {"extractor"}:  # in that one the task model is fixed
        run.model.stage = stage
        assert run.model.loss(collate(rows_of(run, toy.train[:2])))["task"] > 0


def test_runs_are_compared_over_their_seeds(tiny, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = ["--max-steps", "20", "--batch-size", "2", "--eval-size", "20"]
    names = {
        "a-0": ["--seed", "0"],
        "a-1": ["--seed", "1"],
        "a-2": ["--k", "20"],
        "b": [],
        "b-2": [],
    }
    folders = [train_quickly(n, tiny, "toy", *short, *names[n]) for n in names]
    assert [line["step"] for line in log(folders[0]) if "val" in line] == [5, 10, 15, 20]
    capsys.readouterr()
    compare.main([*folders, "--plot", str(tmp_path / "a.png")])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[:3] for line in lines[1:5]] == [
        ["a", "k=(50,)", "2"],
        ["a-2", "k=(20,)", "1"],
        ["b", "k=(50,)", "1"],
        ["b-2", "k=(50,)", "1"],
    ]
    comps = [results(folder)["test"]["comp"] for folder in folders[:2]]
    assert f"{np.mean(comps):.3f} ± {abs(comps[0] - comps[1]) / 2**0.5:.3f}" in lines[1]
    assert (tmp_path / "a.png").read_bytes().startswith(b"\x89PNG")
    assert "is not a run" in refusal([tmp_path], compare)
