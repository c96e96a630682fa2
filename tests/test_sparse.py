"""Block-sparse attention, against transformers' BigBird and against a dense reference."""

import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import model
from conftest import DISTILROBERTA, MINILM, real_file
from data import Example
from files import UserError
from formats import collate, encode
from hardware import autocast, kernels, sparse
from hardware.sparse import attend_sparsely, block_pattern
from model import Encoder, draw_pattern
from pretrained import hub, load_encoder

SHAPE = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "intermediate_size": 64,
}


def transformers_pattern(config, layer, blocks):
    """In evaluation, transformers makes every random block block 0."""
    return block_pattern(
        torch.zeros(config.heads, blocks - 2, config.random_blocks, dtype=torch.long)
    )


@pytest.fixture(scope="module")
def big_bird(tmp_path_factory):
    """A random BigBird, written by transformers in the layout of google/bigbird-roberta-base."""
    folder = tmp_path_factory.mktemp("big_bird")
    torch.manual_seed(0)
    theirs = transformers.BigBirdForPreTraining(transformers.BigBirdConfig(**SHAPE))
    for (
        parameter
    ) in theirs.parameters():  # biases and norms too, and large enough to tell the two GELUs apart
        parameter.data += 0.2 * torch.randn_like(parameter)
    theirs.config.save_pretrained(folder)
    torch.save(theirs.state_dict(), folder / "pytorch_model.bin")
    return folder


def inputs(*lengths, width=None):
    ids = torch.randint(
        101,
        50358,
        (len(lengths), width or max(lengths)),
        generator=torch.Generator().manual_seed(0),
    )
    return ids, torch.zeros_like(ids), torch.arange(ids.shape[1]) < torch.tensor(lengths)[:, None]


@pytest.mark.parametrize("length", [200, 704, 705, 1024, 4096])
def test_states_and_gradients_match_transformers(big_bird, length, tmp_path):
    ours, theirs = (
        load_encoder(str(big_bird)),
        transformers.BigBirdModel.from_pretrained(big_bird).eval(),
    )
    ours.pattern = transformers_pattern
    ids, types, mask = inputs(length)
    hidden, expected = ours(ids, types, mask), theirs(ids, mask.long()).last_hidden_state
    assert theirs.attention_type == ("block_sparse" if length > 704 else "original_full")
    torch.testing.assert_close(hidden, expected, atol=1e-4, rtol=0)

    probe = torch.randn_like(hidden) / length**0.5  # gradients of about 1, at any length
    for states in (hidden, expected):
        states.backward(probe)
    gradients = {name: p.grad for name, p in theirs.named_parameters() if p.grad is not None}
    theirs.config.save_pretrained(tmp_path)
    torch.save(gradients, tmp_path / "pytorch_model.bin")  # loaded as weights, they get our names
    expected_gradients = load_encoder(str(tmp_path)).state_dict()
    torch.testing.assert_close(
        {n: p.grad for n, p in ours.named_parameters()}, expected_gradients, atol=1e-4, rtol=0
    )


def attend_densely(q, k, v, bias, pattern):
    """Full attention, with each key's weight multiplied by the number of times that its block is
    seen.
    """
    heads, blocks = len(pattern), pattern.shape[1] + 2
    seen = torch.zeros(heads, blocks, blocks, dtype=q.dtype)
    seen[:, [0, -1]] = 1
    for head, rows in enumerate(pattern.tolist()):
        for i, row in enumerate(rows, 1):
            for j in row:
                seen[head, i, j] += j >= 0
    size = q.shape[2] // blocks
    seen = seen.repeat_interleave(size, 1).repeat_interleave(size, 2)
    return (q @ k.mT / q.shape[-1] ** 0.5 + bias + seen.log()).softmax(-1) @ v


@pytest.mark.parametrize("seed", range(6))
def test_attention_matches_a_dense_reference_on_any_pattern(seed, monkeypatch):
    torch.manual_seed(seed)
    blocks, size, random_blocks = 4 + 3 * seed, 2 + seed, seed % 4
    monkeypatch.setattr(sparse, "CHUNK", 10 ** (seed + 1))  # from one head at a time to all
    pattern = block_pattern(torch.randint(blocks, (3, blocks - 2, random_blocks)))
    tensors = [torch.randn(2, 3, blocks * size, 4, dtype=torch.float64) for _ in "qkv"]
    tensors.append(torch.randn(2, 1, 1, blocks * size, dtype=torch.float64))
    tensors[3][0, ..., -1] = -torch.inf  # padding
    probe, results = torch.randn_like(tensors[0]), []
    for attention in (attend_sparsely, attend_densely):
        out = attention(*(x.requires_grad_() for x in tensors), pattern)
        results.append([out, *torch.autograd.grad(out, tensors, probe)])
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("first_only", [False, True])
def test_encoder_and_gate_gradient_match_a_dense_reference(big_bird, monkeypatch, first_only):
    encoder, (ids, types, mask), results = load_encoder(str(big_bird)), inputs(1000, 300, 800), []
    for attention in (attend_sparsely, attend_densely):
        monkeypatch.setattr(model, "attend_sparsely", attention)
        gate = torch.ones(ids.shape, requires_grad=True)
        hidden = encoder(ids, types, mask, gate, first_only and attention is attend_sparsely)
        results.append(
            [
                hidden[:, 0],
                *torch.autograd.grad(hidden[:, 0, 0].sum() + hidden[:, 0, 1].prod(), gate),
            ]
        )
    torch.testing.assert_close(*results, atol=1e-5, rtol=0)
    assert results[0][1].ne(0).equal(mask)


@pytest.mark.parametrize("blocks", [12, 13, 64])
def test_pattern_is_global_window_and_three_others(big_bird, blocks):
    config = load_encoder(str(big_bird)).config
    pattern = draw_pattern(config, 0, blocks)
    for head in pattern.tolist():
        for i, row in enumerate(head, 1):
            fixed, seen = {0, i - 1, i, i + 1, blocks - 1}, [j for j in row if j >= 0]
            assert (
                fixed < set(seen) <= set(range(blocks))
                and len(set(seen)) == len(seen) == len(fixed) + 3
            )
    assert not pattern[0].equal(pattern[1]) and not pattern.equal(draw_pattern(config, 1, blocks))
    assert pattern[..., 5:].max() > 0.8 * blocks  # over the whole document


def test_an_example_is_the_same_alone_padded_or_beside_a_longer_one(big_bird):
    encoder, lengths = load_encoder(str(big_bird)), (5, 704, 705, 768, 769, 1500, 1490)
    ids, types, mask = inputs(*lengths, width=1700)
    together = encoder(ids, types, mask)
    for i, length in enumerate(
        lengths
    ):  # short ones first: they must not switch the model for good
        for width in (length, 1700):
            alone = encoder(*(x[i : i + 1, :width] for x in (ids, types, mask)))
            torch.testing.assert_close(alone[0, :length], together[i, :length], atol=1e-5, rtol=0)


def test_training_computes_what_evaluation_does(big_bird):
    encoder = load_encoder(str(big_bird))
    assert encoder.train()(*inputs(1024)).equal(encoder.eval()(*inputs(1024)))


def test_no_tensor_grows_with_the_square_of_the_length(big_bird):
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            self.size = max(
                [self.size, *(x.numel() for x in tree_leaves(out) if isinstance(x, torch.Tensor))]
            )
            return out

    encoder = load_encoder(str(big_bird))
    with Largest() as largest:
        encoder(*inputs(4096), gate=torch.ones(1, 4096, requires_grad=True)).sum().backward()
    assert 4096 * 32 <= largest.size <= 4096 * 8 * 64


@pytest.mark.parametrize("name", [MINILM, DISTILROBERTA])
def test_a_short_encoder_is_warm_started_for_long_inputs(name):
    short, long = load_encoder(name), load_encoder(name, 1100)
    assert long.positions.weight.equal(short.positions.weight.repeat(3, 1)[:1100])
    assert (long.config.blocks(1100), short.config.sparse) == (18, False)
    ids, types, mask = inputs(40)
    assert long(ids % 30000, types, mask).equal(short(ids % 30000, types, mask))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(("dtype", "effect"), [("float32", 0), ("bfloat16", 0), ("bfloat16", 4)])
def test_faithfulness_reaches_the_extractor_through_sparse_attention(
    big_bird, tmp_path, make_run, toy, dtype, effect, device
):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    folder = shutil.copytree(big_bird, tmp_path / "big_bird")
    shutil.copy(real_file("bigbird/spiece.model"), folder)
    run = make_run(encoder=str(folder), plausibility=0, effect=effect, dtype=dtype, device=device)
    texts = [" ".join(example.texts[0] for example in toy.train[:n]) for n in (200, 180)]
    rows = [encode(Example((text,), 1), run.tokenizer, 4096) for text in texts]
    assert min(len(row.gold) for row in rows) > 2 * 704  # so both halves are sparse too
    with autocast(run.model.settings.device, run.model.settings.dtype):
        loss = run.model.train().loss(collate(rows, device))["loss"]
    loss.backward()
    gradient = (run.model.extractor.effect_head or run.model.extractor.head).weight.grad
    assert gradient.isfinite().all() and gradient.ne(0).all()


def test_the_backward_pass_recomputes_with_the_same_choice_of_kernels(big_bird, monkeypatch):
    """With cuDNN's allowed in only one of the two passes, a GPU stops with an error."""
    cudnn_allowed = []
    real = torch.nn.functional.scaled_dot_product_attention

    def spy(*arguments, **options):
        cudnn_allowed.append(torch.backends.cuda.cudnn_sdp_enabled())
        return real(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(kernels, "on_plain_cpu", lambda _: False)
    with autocast("cpu", "float32"):
        hidden = load_encoder(str(big_bird))(*inputs(800))
    forward_calls = len(cudnn_allowed)
    hidden.sum().backward()
    assert len(cudnn_allowed) > forward_calls and not any(cudnn_allowed)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_matches_cpu(big_bird):
    results = []
    for device in ("cpu", "cuda"):
        gate = torch.ones(3, 1500, device=device, requires_grad=True)
        hidden = load_encoder(str(big_bird)).to(device)(
            *(x.to(device) for x in inputs(1500, 300, 800)), gate
        )[:, 0]
        results.append([hidden.cpu(), torch.autograd.grad(hidden[:, 0].sum(), gate)[0].cpu()])
    torch.testing.assert_close(*results, atol=1e-4, rtol=0)


def test_real_big_bird_gives_its_recorded_output():
    """The figures are those that transformers' tests record for these weights."""
    try:
        hub.find("google/bigbird-roberta-base", "pytorch_model.bin")
    except UserError:
        pytest.skip("google/bigbird-roberta-base cannot be downloaded here")
    encoder: Encoder = load_encoder("google/bigbird-roberta-base")
    encoder.config, encoder.pattern = replace(encoder.config, block=16), transformers_pattern
    ids = torch.tensor([[10] * 200 + [2] * 40 + [1]])
    hidden = encoder(ids, torch.zeros_like(ids), ids > 0)[0]
    assert hidden[64, 300:305].tolist() == pytest.approx(
        [-0.12942, -0.16474, 0.042422, -0.33603, 0.094379], abs=1e-4
    )
    assert hidden[77, 300:303].tolist() == pytest.approx([0.043762, -0.16645, 0.1795], abs=1e-4)
