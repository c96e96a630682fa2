import itertools
import random
import runpy
import sys

import pytest
import torch
import torch.nn.functional as F

from aimle import AIMLE, top_k_percent
from conftest import ROOT, SOURCE


def slow_top_k(scores, candidates, percent):
    items = [i for i, candidate in enumerate(candidates) if candidate]
    best = sorted(items, key=lambda i: (-scores[i], i))[: max(1, round(len(items) * percent / 100))]
    return [float(i in best) for i in range(len(scores))]


@pytest.mark.parametrize("seed", range(10))
def test_top_k_is_sorting_each_row(seed):
    torch.manual_seed(seed)
    scores = torch.randint(5, (60, 25)).float()  # many ties
    candidates = torch.rand(60, 25) < torch.rand(60, 1)  # holes, and some empty rows
    percents = random.Random(seed).choices([1, 5, 10, 20, 33, 50, 100], k=60)
    expected = list(map(slow_top_k, scores.tolist(), candidates.tolist(), percents))
    assert top_k_percent(scores, candidates, torch.tensor(percents)[:, None]).tolist() == expected


def test_counts_round_as_python_does():
    candidates = torch.arange(300) < torch.arange(1, 301)[:, None]
    for percent in range(1, 101):
        counts = top_k_percent(torch.zeros(300, 300), candidates, percent).sum(1).tolist()
        assert counts == [max(1, round(n * percent / 100)) for n in range(1, 301)]


def exact_gradient(scores, loss, k):
    """Gumbel top-k draws k items without replacement, by softmax. Sum over every such draw."""
    scores = scores.clone().requires_grad_()
    expected_loss = 0
    for draw in itertools.permutations(range(len(scores)), k):
        r, probability = torch.zeros_like(scores), 1
        for item in draw:
            probability = probability * scores.masked_fill(r > 0, -torch.inf).softmax(0)[item]
            r[item] = 1
        expected_loss = expected_loss + probability * loss(r)
    return torch.autograd.grad(expected_loss, scores)[0]


def estimate(aimle, scores, loss, samples=100_000):
    scores = scores.clone().requires_grad_()
    r = aimle(scores.expand(samples, -1), torch.ones(samples, len(scores), dtype=torch.bool), 50)
    return torch.autograd.grad(loss(r).mean(), scores)[0]


@pytest.mark.parametrize("central", [True, False])
@pytest.mark.parametrize("seed", range(3))
def test_matches_the_exact_gradient_of_a_linear_loss(seed, central):
    torch.manual_seed(seed)
    scores, costs = torch.randn(2, 6)
    exact = exact_gradient(scores, lambda r: r @ costs, 3)
    ours = estimate(AIMLE(first_beta=0.1, central=central), scores, lambda r: r @ costs)
    assert (ours - exact).norm() < 0.1 * exact.norm()  # direction and size


@pytest.mark.parametrize("seed", range(3))
def test_follows_the_exact_gradient_of_a_curved_loss(seed):
    torch.manual_seed(seed)
    scores, weights = torch.randn(2, 6)

    def loss(r):
        return F.softplus(r @ weights)

    assert (
        F.cosine_similarity(estimate(AIMLE(), scores, loss), exact_gradient(scores, loss, 3), dim=0)
        > 0.95
    )


@pytest.mark.parametrize("beta", [0.0, 3.0])
def test_beta_settles_where_the_target_number_of_choices_flip(beta):
    torch.manual_seed(0)
    aimle, flips = AIMLE(target=4, first_beta=beta), []
    for _ in range(400):
        scores = torch.randn(32, 20, requires_grad=True)
        aimle(scores, torch.ones(32, 20, dtype=torch.bool), 50).backward(torch.randn(32, 20))
        flips.append((scores.grad != 0).sum().item() / 32)
    assert sum(flips[-100:]) / 100 == pytest.approx(4, abs=0.3)
    assert set(aimle.state_dict()) == {"beta", "flips"}


@pytest.mark.parametrize("length", [800, 3000])
def test_long_rows_keep_getting_a_gradient(length):
    torch.manual_seed(0)
    aimle, silent = AIMLE(), 0
    for _ in range(200):
        scores = torch.randn(2, length, requires_grad=True)
        aimle(scores, torch.ones(2, length, dtype=torch.bool), 50).backward(torch.randn(2, length))
        silent += not scores.grad.any()
    assert silent <= 4


@pytest.mark.parametrize(("beta", "g"), [(0.0, 1.0), (0.5, 0.0)])
def test_gradient_is_zero_where_lambda_or_g_is(beta, g):
    scores = torch.randn(4, 8, requires_grad=True)
    AIMLE(first_beta=beta)(scores, torch.ones(4, 8, dtype=torch.bool), 50).backward(
        g * torch.randn(4, 8)
    )
    assert scores.grad.eq(0).all()


def test_what_is_no_candidate_has_no_effect():
    torch.manual_seed(0)
    candidates, scores, g, results = (
        torch.rand(8, 12) < 0.7,
        torch.randn(8, 12),
        torch.randn(8, 12),
        [],
    )
    for junk in (0.0, 1e6):
        torch.manual_seed(1)
        s = scores.masked_fill(~candidates, junk).requires_grad_()
        r = AIMLE()(s, candidates, 50)
        results.append(
            torch.stack([r, *torch.autograd.grad(r, s, g.masked_fill(~candidates, junk))])
        )
    assert torch.equal(*results)
    assert results[0][:, ~candidates].eq(0).all() and results[0][1].ne(0).any()


def test_a_rows_mean_score_has_no_effect():
    candidates, scores, g, results = (
        torch.rand(8, 12) < 0.7,
        torch.randn(8, 12),
        torch.randn(8, 12),
        [],
    )
    for shift in (0, 5 * torch.randn(8, 1)):
        torch.manual_seed(1)
        s = (scores + shift).requires_grad_()
        results.append(torch.autograd.grad(AIMLE()(s, candidates, 50), s, g))
    torch.testing.assert_close(*results)


def test_evaluation_has_no_noise():
    scores, candidates = torch.randn(50, 10), torch.ones(50, 10, dtype=torch.bool)
    assert AIMLE().eval()(scores, candidates, 50).equal(top_k_percent(scores, candidates, 50))
    assert not AIMLE().train()(scores, candidates, 50).equal(top_k_percent(scores, candidates, 50))


def test_never_reads_a_value_on_the_host():
    with torch.device("meta"):  # tensors without values: .item(), or a branch on one, would raise
        scores = torch.empty(4, 8, requires_grad=True)
        AIMLE()(scores, torch.empty(4, 8, dtype=torch.bool), 50).sum().backward()
    assert scores.grad.shape == (4, 8)


@pytest.mark.parametrize("name", ["aimle", "metrics"])
def test_file_stands_alone(name, monkeypatch):
    for ours in SOURCE:
        monkeypatch.setitem(
            sys.modules, ours.relative_to(ROOT).parts[0].removesuffix(".py"), None
        )  # importing it now raises
    assert runpy.run_path(str(ROOT / f"{name}.py"))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16])
def test_the_selection_is_exactly_0_or_1_in_training(dtype):
    scores, candidates = torch.randn(4, 8, dtype=dtype), torch.arange(8).expand(4, -1) < 6
    r = AIMLE()(scores.masked_fill(~candidates, -torch.inf).requires_grad_(), candidates, 50)
    assert r.unique().tolist() == [0, 1] and r.sum() == 12
