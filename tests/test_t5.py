import pytest
import torch
import transformers

import data
import pretrained
import t5
from conftest import T5_SMALL, esnli_file
from files import UserError
from formats import collate, encode, read_file
from pretrained import load_tokenizer
from pte import Prompter


@pytest.fixture(scope="module", params=[T5_SMALL, "google/flan-t5-small"])
def pair(request):
    theirs = transformers.T5ForConditionalGeneration.from_pretrained(request.param).eval()
    return pretrained.load_t5(request.param), theirs, request.param


def real_batch(name, rows):
    examples = data.sample(read_file(esnli_file("esnli_test.csv"), data.NLI_LABELS), rows, 0)
    tokenizer = Prompter(load_tokenizer(name).source)
    return collate([encode(example, tokenizer, 512) for example in examples])


@torch.no_grad()
def test_logits_match_transformers(pair):
    ours, theirs, _ = pair
    ids, outputs = (
        torch.randint(3, 32000, (2, 150)),
        torch.randint(3, 32000, (2, 140)),
    )  # past the last bucket
    mask = torch.arange(150) < torch.tensor([[150], [9]])
    expected = theirs(input_ids=ids, attention_mask=mask, decoder_input_ids=outputs).logits
    torch.testing.assert_close(
        ours.logits(ours.decode(outputs, ours.encode(ids, mask), [])),
        expected,
        atol=1e-4,
        rtol=1e-5,
    )


@torch.no_grad()
def test_greedy_output_matches_transformers_on_real_rows(pair):
    """Untuned, both answer in a word.

    So they are made to start a sentence, and then end at different lengths.
    """
    ours, theirs, name = pair
    batch, start = real_batch(name, 48), load_tokenizer(name).ids("The man")
    forced = torch.tensor([[t5.START, *start]] * 48)
    expected = theirs.generate(
        input_ids=batch.ids, attention_mask=batch.mask, decoder_input_ids=forced, max_new_tokens=12
    )
    expected = [
        row[: (row + [t5.END]).index(t5.END)] for row in expected[:, forced.shape[1] :].tolist()
    ]
    assert ours.generate(ours.encode(batch.ids, batch.mask), [start] * 48, 12) == expected
    assert len(set(map(len, expected))) > 2


def test_the_prompt_is_tokenized_as_transformers_does():
    batch, theirs = real_batch(T5_SMALL, 300), transformers.AutoTokenizer.from_pretrained(T5_SMALL)
    for row in batch.rows:
        premise, hypothesis = (" ".join(text.split()) for text in row.example.texts)
        assert (
            row.tokens["id"].tolist()
            == theirs(f"mnli hypothesis: {hypothesis} premise: {premise}").input_ids
        )


@torch.no_grad()
def test_cached_decoding_is_uncached_decoding(tiny_t5):
    network = pretrained.load_t5(tiny_t5)
    network.tokens.weight[t5.END] *= 4  # so that rows end, at different steps
    network.tokens.weight *= 0.02  # so that the output is not just the last token again
    ids, mask = torch.randint(3, 32000, (30, 9)), torch.arange(9) < torch.randint(1, 10, (30, 1))
    prefixes = [torch.randint(3, 32000, (i % 4,)).tolist() for i in range(30)]
    together = network.generate(network.encode(ids, mask), prefixes, 10)
    for row, real, prefix, ours in zip(ids, mask, prefixes, together, strict=True):
        memory, output = network.encode(row[real][None], real[real][None]), [t5.START, *prefix]
        while len(output) <= len(prefix) + 10 and output[-1] != t5.END:
            output.append(
                int(
                    network.logits(network.decode(torch.tensor([output]), memory, []))[
                        0, -1
                    ].argmax()
                )
            )
        assert ours == [token for token in output[1 + len(prefix) :] if token != t5.END]
    assert len(set(map(len, together))) > 1

    cache, outputs = [], torch.randint(3, 32000, (1, 20))
    steps = [network.decode(token, memory, cache) for token in outputs.split(1, dim=1)]
    torch.testing.assert_close(torch.cat(steps, 1), network.decode(outputs, memory, []))


def test_an_encoder_is_not_taken_for_a_t5(tiny):
    with pytest.raises(UserError, match="is bert .* needs t5"):
        pretrained.load_t5(tiny)
