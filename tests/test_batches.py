import random
from itertools import pairwise

import numpy as np
import pytest
import torch

from conftest import EXAMPLES, rows_of
from data import Example
from formats import by_length, collate, encode, within_budget
from pretrained import load_tokenizer
from scoring import predictions


def test_words_and_tokens_map_both_ways(make_run):
    rows = rows_of(make_run())
    batch = collate(rows)
    by_token, by_word = torch.rand(batch.ids.shape), torch.rand(batch.words.shape)
    for i, row in enumerate(rows):
        word = row.tokens["word"].tolist()
        means = [
            by_token[i, : len(word)][row.tokens["word"] == w].mean() for w in range(len(row.gold))
        ]
        torch.testing.assert_close(batch.to_words(by_token)[i][batch.words[i]], torch.stack(means))
        expected = [7 if w < 0 else by_word[i, w].item() for w in word]
        assert batch.to_tokens(by_word, 7)[i][batch.mask[i]].tolist() == expected


@pytest.mark.parametrize("seed", range(5))
def test_truncation_keeps_whole_first_words_and_their_highlights(tiny, seed):
    rng, tokenizer = random.Random(seed), load_tokenizer(tiny)
    for _ in range(200):
        texts = [
            rng.choices(["the", "baker", "zebra", "x" * 40], k=rng.randint(1, 20))
            for _ in range(rng.randint(1, 2))
        ]
        marks = tuple(bytes(rng.choices([0, 1], k=len(words))) for words in texts)
        example, limit = Example(tuple(map(" ".join, texts)), 0, marks), rng.randint(8, 120)
        row, whole = encode(example, tokenizer, limit), encode(example, tokenizer, 10_000)
        assert row.tokens.size <= limit and min(row.lengths) >= 1
        assert row.truncated == (whole.tokens.size > limit) and not whole.truncated
        assert row.gold.tobytes() == b"".join(
            m[:n] for m, n in zip(marks, row.lengths, strict=True)
        )
        assert set(row.tokens["word"]) == {-1, *range(len(row.gold))}


def test_the_longer_text_is_cut_first(tiny):
    example = Example(("the " * 2000, "baker was sad"), 0)
    assert encode(example, load_tokenizer(tiny), 20).lengths == (14, 3)


@pytest.mark.parametrize("n", [1, 31, 32, 1280])
def test_batches_hold_each_row_once(make_run, toy, n):
    rows = rows_of(make_run(), toy.train[:n])
    batches = by_length(rows, 8, np.random.default_rng(0))
    assert sorted(id(row) for batch in batches for row in batch) == sorted(map(id, rows))
    assert len(batches) == -(-n // 8) and max(map(len, batches)) <= 8


def test_batches_have_little_padding_and_vary_by_seed(make_run, toy):
    rows = rows_of(make_run(), toy.train)
    epochs = [by_length(rows, 8, np.random.default_rng(seed)) for seed in (0, 1)]
    assert np.mean([collate(batch).mask.float().mean() for batch in epochs[0]]) > 0.98
    first, second = ({frozenset(map(id, batch)) for batch in epoch} for epoch in epochs)
    assert len(first & second) < 5


@pytest.mark.parametrize("budget", [1, 40, 100, 10_000])
def test_parts_keep_to_the_token_budget(make_run, toy, budget):
    rows = rows_of(make_run(), [*toy.train[:50], *EXAMPLES, *toy.train[50:99]])
    parts = list(within_budget(rows, budget))
    assert [id(row) for part in parts for row in part] == list(map(id, rows))
    assert all(len(part) == 1 or collate(part).ids.numel() <= budget for part in parts)
    assert all(
        collate([*part, following[0]]).ids.numel() > budget for part, following in pairwise(parts)
    )


def test_a_cpu_predicts_in_parts_of_like_length(make_run, monkeypatch):
    monkeypatch.undo()  # conftest widens the spread
    run = make_run()
    examples = [Example(("the " * n, "baker")) for n in range(1, 50)]
    rows = run.encode(examples, "lengths")
    parts = predictions.parts_to_predict(run.model, rows)
    assert [*part for part in parts] == rows and 1 < len(parts) < len(rows) / 2
    assert all(part[-1].size <= 1.2 * part[0].size for part in parts)
