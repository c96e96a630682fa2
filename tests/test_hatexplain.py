"""HateXplain's two files, on harmless posts of our own, and its authors' way of scoring."""

import json

import numpy as np
import pytest
from sklearn.metrics import auc, f1_score, precision_recall_curve

import data
import score
import scoring
from conftest import real_file, results, rows_of, train_quickly
from files import UserError
from scoring.predictions import Prediction, Ranking


def post(tokens, labels, *masks):
    annotators = [{"label": label} for label in labels.split()]
    return {"post_tokens": tokens, "annotators": annotators, "rationales": list(masks)}


POSTS = {
    "union": post(
        ["a", "sad", "old", "pilot"], "normal offensive offensive", [0, 1, 0, 0], [0, 1, 1, 0]
    ),
    "plain": post(["a", "nurse"], "normal hatespeech normal"),
    "misfit": post(["so", "cold"], "hatespeech hatespeech normal", [0, 1], [1, 1, 1]),
    "spaces": post(["", "at home", "hot"], "offensive offensive offensive", [1, 0, 1]),
    "no majority": post(["today"], "normal offensive hatespeech"),
}


def write(folder, posts=POSTS):
    (folder / "hatexplain").mkdir()
    splits = {"train": ["union", "plain"], "val": ["misfit"], "test": ["spaces"]}
    (folder / "hatexplain/dataset.json").write_text(json.dumps(posts))
    (folder / "hatexplain/post_id_divisions.json").write_text(json.dumps(splits))
    return str(folder)


def test_a_post_has_the_majoritys_label_and_anyones_words(tmp_path, capsys):
    found = data.load_dataset("hatexplain", write(tmp_path))
    rows = found.train + found.val + found.test
    assert [(row.ids[0], found.labels[row.label], row.highlight) for row in rows] == [
        ("union", "offensive", (b"\0\1\1\0",)),
        ("plain", "normal", None),
        ("misfit", "hatespeech", (b"\0\1",)),
        ("spaces", "offensive", (b"\0\0\1",)),
    ]
    assert "left out 1 highlights" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("posts", "said"),
    [
        ({}, "union"),
        ([], "union"),
        (POSTS | {"plain": {}}, "plain.*post_tokens"),
        (POSTS | {"plain": post(["a"], "rude rude")}, "plain.*'rude' is unknown"),
    ],
)
def test_a_damaged_file_gets_one_line(posts, said, tmp_path):
    with pytest.raises(UserError, match=f"dataset.json, post {said}"):
        data.load_dataset("hatexplain", write(tmp_path, posts))


def test_the_real_splits():
    folder = real_file("hatexplain").parent
    found = data.load_dataset("hatexplain", str(folder))
    assert (len(found.val), len(found.test)) == (1922, 1924)
    assert sum(bool(row.highlight) for row in found.test) == 1142  # all but the normal ones


def test_the_authors_figures_by_hand(make_run):
    run = make_run(shape=(1, 0))
    example = data.Example(("the baker was happy ox sad at home",), 0)
    example = example.marked([bytes([0, 1, 0, 1, 1, 1, 0, 0])])
    (row,) = rows_of(run, [example])
    scores = np.array([0, 9, 1, 8, 7, 2, 6, 3], float)
    ranking = Ranking(scores, {50: scores > 5}, {})
    figures = scoring.score(
        run.model, [Prediction(row, np.ones(3), {"own": ranking})], "hatexplain"
    )

    # [CLS] the baker was happy o ##x sad at home [SEP]
    gold = [0, 0, 1, 0, 1, 1, 1, 1, 0, 0, 0]
    top_five = [0, 0, 1, 0, 1, 1, 1, 0, 1, 0, 0]
    precision, recall, _ = precision_recall_curve(gold, [-1, 0, 9, 1, 8, 7, 7, 2, 6, 3, -1])
    # Of five spans of one token only "baker" is a hit, and there are two gold spans.
    iou_f1 = 2 / (5 + 2)
    expected = dict(token_f1=f1_score(gold, top_five), iou_f1=iou_f1, auprc=auc(recall, precision))
    assert figures["hatexplain"] == pytest.approx(expected)


def test_both_commands_print_them(tiny, tmp_path, capsys):
    run = train_quickly(tmp_path / "run", tiny, "hatexplain", "--data-dir", write(tmp_path))
    assert results(run)["test"]["hatexplain"].keys() == {"token_f1", "iou_f1", "auprc"}
    score.main([run])
    assert capsys.readouterr().out.count("as HateXplain's authors count") == 2
