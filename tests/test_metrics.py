import csv

import numpy as np
import pytest
from sklearn import metrics as sk

import metrics
from conftest import real_file


@pytest.fixture(params=range(5))
def rng(request):
    return np.random.default_rng(request.param)


def draw(rng):
    """Scores with ties, and gold masks with at least one word."""
    scores = [rng.normal(size=n).round(rng.integers(3)) for n in rng.integers(1, 30, 40)]
    return scores, [
        (rng.random(len(s)) < 0.3) | (np.arange(len(s)) == rng.integers(len(s))) for s in scores
    ]


def test_task_metrics_match_scikit_learn(rng):
    predicted, gold = rng.choice([0, 1, 4], 50), rng.choice([0, 1, 2], 50)
    assert metrics.accuracy(predicted, gold) == pytest.approx(sk.accuracy_score(gold, predicted))
    assert metrics.macro_f1(predicted, gold) == pytest.approx(
        sk.f1_score(gold, predicted, average="macro")
    )


def test_token_f1_matches_scikit_learn(rng):
    scores, gold = draw(rng)
    selected = [s > 0 for s in scores]
    for ours, average in (
        (metrics.token_f1(selected, gold), "binary"),
        (metrics.paper_token_f1(scores, gold), "macro"),
    ):
        each = [sk.f1_score(g, s, average=average) for s, g in zip(selected, gold, strict=True)]
        assert ours == pytest.approx(np.mean(each))


def test_auprc_matches_scikit_learn(rng):
    scores, gold = draw(rng)
    curves = [sk.precision_recall_curve(g, s) for s, g in zip(scores, gold, strict=True)]
    assert metrics.auprc(scores, gold) == pytest.approx(
        np.mean([sk.auc(r, p) for p, r, _ in curves])
    )


def test_faithfulness_follows_the_class_predicted_on_the_whole_input():
    whole, cut = np.array([[0.9, 0.1], [0.4, 0.6]]), np.array([[0.2, 0.8], [0.3, 0.7]])
    assert (
        metrics.comprehensiveness(whole, cut)
        == metrics.sufficiency(whole, cut)
        == pytest.approx((0.7 - 0.1) / 2)
    )


def test_spans_end_with_their_text():
    mask = np.array([1, 0, 1, 1, 1, 1, 0], bool)
    assert metrics.spans(mask) == [range(1), range(2, 6)]
    assert metrics.spans(mask, (4, 3)) == [range(1), range(2, 4), range(4, 6)]


def test_iou_f1_by_hand():
    selected = [[range(0, 2), range(5, 6)], [range(0, 1)]]
    gold = [[range(0, 4)], [range(0, 3), range(7, 8)]]  # IOUs of 1/2, a hit, and 1/3, a miss
    assert metrics.iou_f1(selected, gold) == pytest.approx(2 * 0.25 * 0.5 / 0.75)


def test_nrg_by_hand():
    low_to_high = np.array([1.0, 2.0, 5.0])
    gains = metrics.nrg(low_to_high, low_to_high[::-1], low_to_high, np.ones(3), -low_to_high)
    expected = {
        "fnrg": [0, 0.5, 1],
        "pnrg": [0.5, 0.625, 1],
        "tnrg": [1, 0.75, 0],
        "cnrg": [0.5, 0.625, 2 / 3],
    }
    assert gains == {name: pytest.approx(values) for name, values in expected.items()}


@pytest.mark.parametrize("dataset", ["esnli", "cose"])
def test_nrg_reproduces_the_papers_tables(dataset):
    rows = list(csv.DictReader(real_file(f"../paper_table_{dataset}.csv").read_text().splitlines()))
    table = {
        name: np.array([float(row[name]) for row in rows]) for name in rows[0] if name != "method"
    }
    for name, gain in metrics.nrg(
        *(table[n] for n in ("comp", "suff", "token_f1", "auprc", "task"))
    ).items():
        assert gain == pytest.approx(table[name], abs=1e-4)
