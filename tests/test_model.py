import json
import pickle
import shutil
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch
import transformers

from conftest import DISTILROBERTA, MINILM
from files import UserError
from hardware import attend, autocast, dropout, kernels, linear
from pretrained import hub, load_encoder

PAIRS = (
    ["Two women are embracing while holding to-go packages.", "Hi"],
    ["The sisters hug goodbye.", "Café!"],
)


def assert_same_states(ours, theirs, ids, types, mask):
    with torch.no_grad():
        expected = theirs.eval()(
            input_ids=ids, token_type_ids=types, attention_mask=mask
        ).last_hidden_state
        torch.testing.assert_close(
            ours(ids, types, mask.bool())[mask > 0], expected[mask > 0], atol=1e-4, rtol=0
        )
        torch.testing.assert_close(
            ours(ids, types, mask.bool(), first_only=True), expected[:, :1], atol=1e-4, rtol=0
        )


@pytest.mark.parametrize("name", [MINILM, DISTILROBERTA])
def test_real_weights_match_transformers(name):
    tokenize = transformers.AutoTokenizer.from_pretrained(name)
    x = tokenize(*PAIRS, padding=True, return_token_type_ids=True, return_tensors="pt")
    theirs = transformers.AutoModel.from_pretrained(name)
    assert_same_states(
        load_encoder(name), theirs, x["input_ids"], x["token_type_ids"], x["attention_mask"]
    )


def test_random_big_bird_in_the_hubs_layout_matches_transformers(tmp_path):
    torch.manual_seed(0)
    shape = {
        "hidden_size": 48,
        "num_hidden_layers": 3,
        "num_attention_heads": 4,
        "intermediate_size": 96,
    }
    theirs = transformers.BigBirdForPreTraining(transformers.BigBirdConfig(**shape))
    for (
        parameter
    ) in theirs.parameters():  # biases and norms too, and large enough to tell the two GELUs apart
        parameter.data += 0.2 * torch.randn_like(parameter)
    weights = theirs.state_dict() | {"bert.embeddings.position_ids": torch.arange(4096)[None]}
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "big_bird", **shape})
    )  # the rest by default
    ids, mask = (
        torch.randint(101, 50358, (2, 200)),
        (torch.arange(200) < torch.tensor([[200], [77]])).long(),
    )
    assert_same_states(load_encoder(str(tmp_path)), theirs.bert, ids, torch.zeros_like(ids), mask)


def edited(tiny, tmp_path, edit_weights=lambda weights: weights, **config):
    folder = shutil.copytree(tiny, tmp_path / "edited")
    weights = safetensors.torch.load_file(Path(tiny, "model.safetensors"))
    safetensors.torch.save_file(edit_weights(weights), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(hub.read_config(tiny) | config))
    return str(folder)


def test_the_old_unzipped_format_is_refused_with_a_remedy_that_works(tiny, tmp_path):
    weights = safetensors.torch.load_file(Path(tiny, "model.safetensors"))
    shutil.copy(Path(tiny, "config.json"), tmp_path)
    torch.save(weights, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match="old, unzipped format.*model.safetensors"):
        load_encoder(str(tmp_path))
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        load_encoder(str(tmp_path)).state_dict(), load_encoder(tiny).state_dict()
    )


def test_berts_first_names_load(tiny, tmp_path):
    def rename(key):
        return "bert." + key.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")

    folder = edited(
        tiny, tmp_path, lambda w: {rename(k): v for k, v in w.items()} | {"cls.bias": torch.ones(1)}
    )
    torch.testing.assert_close(load_encoder(folder).state_dict(), load_encoder(tiny).state_dict())


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (
            lambda w: {k: v for k, v in w.items() if "1.output.dense.bias" not in k},
            "layers.1.down.bias",
        ),
        (lambda w: {k: v for k, v in w.items() if "0.attention.self.key" not in k}, "layers.0.key"),
        (lambda w: w | {"encoder.layer.0.adapter.weight": torch.ones(1)}, "adapter"),
        (lambda w: w | {"embeddings.LayerNorm.bias": torch.ones(5)}, "norm.bias"),
    ],
)
def test_loading_is_strict(tiny, tmp_path, edit, named):
    with pytest.raises(UserError, match=named):
        load_encoder(edited(tiny, tmp_path, edit))


@pytest.mark.parametrize(
    "config",
    [{"model_type": "gpt2"}, {"hidden_act": "relu"}, {"position_embedding_type": "relative_key"}],
)
def test_another_architecture_is_refused(tiny, tmp_path, config):
    with pytest.raises(UserError, match=next(iter(config))):
        load_encoder(edited(tiny, tmp_path, **config))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_cut_file_is_named(tiny, tmp_path, name, share):
    path = Path(edited(tiny, tmp_path), name)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(UserError, match=f"{name}: cannot be read"):
        load_encoder(str(path.parent))


@pytest.mark.filterwarnings("ignore:Detected pickle protocol")
def test_a_pickle_runs_no_code(tiny, tmp_path):
    class Toucher:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    shutil.copy(Path(tiny, "config.json"), tmp_path)
    (tmp_path / "pytorch_model.bin").write_bytes(pickle.dumps(Toucher()))
    with pytest.raises(UserError, match="pytorch_model.bin"):
        load_encoder(str(tmp_path))
    assert not (tmp_path / "touched").exists()


def test_safetensors_reader_matches_the_library(tmp_path):
    names = "float64 float32 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
    tensors = {name: (9 * torch.rand(3, 5)).to(getattr(torch, name)) for name in names}
    tensors |= {"scalar": torch.tensor(2.5)}
    safetensors.torch.save_file(tensors, tmp_path / "x", metadata={"format": "pt"})
    torch.testing.assert_close(hub.read_safetensors(tmp_path / "x"), tensors, atol=0, rtol=0)


def test_gate_gradient_is_that_of_a_factor_on_attention_weights(tiny):
    """Given log(gate) as an additive mask, transformers scales each key's weight by the gate."""
    torch.manual_seed(0)
    ids, probe = torch.randint(4, 50, (2, 9)), torch.randn(2, 32)
    gate = torch.ones(2, 9, requires_grad=True)
    theirs = transformers.BertModel.from_pretrained(tiny, attn_implementation="eager")
    expected = theirs.encoder(
        theirs.embeddings(ids), attention_mask=gate.log()[:, None, None]
    ).last_hidden_state
    ours = load_encoder(tiny)(ids, torch.zeros_like(ids), gate > 0, gate, first_only=True)
    (g,), (expected_g,) = (
        torch.autograd.grad((h[:, 0] * probe).sum(), gate) for h in (ours, expected)
    )
    assert expected_g.abs().max() > 0.01
    torch.testing.assert_close(g, expected_g, atol=1e-5, rtol=0)


def test_dropout_acts_in_training_only(tiny):
    encoder, ids = load_encoder(tiny), torch.randint(4, 50, (2, 9))
    inputs = (ids, torch.zeros_like(ids), ids > 0)
    plain, encoder.dropout = encoder(*inputs), 0.1
    assert encoder.eval()(*inputs).equal(plain)
    assert not encoder.train()(*inputs).allclose(plain)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_dropout_drops_its_share_independently(dtype):
    torch.manual_seed(0)
    first, second = (dropout(torch.ones(500, 400, dtype=dtype), 0.1).float() for _ in range(2))
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9], abs=0.005)
    assert first.eq(0).float().mean() == pytest.approx(0.1, abs=0.003)
    assert (first + second).eq(0).float().mean() == pytest.approx(0.01, abs=0.001)


def test_the_fused_kernel_is_told_when_only_the_bias_needs_a_gradient():
    """As in the first layer of a frozen model. Meta tensors take the same branch as CUDA's."""
    q, bias = (
        torch.empty(1, 2, 5, 8, device="meta"),
        torch.empty(1, 1, 1, 5, device="meta", requires_grad=True),
    )
    with mock.patch("torch.nn.functional.scaled_dot_product_attention") as kernel:
        attend(q, q, q, bias, 0)
    assert kernel.call_args.args[0].requires_grad


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("shape", [(0, 8), (1, 8), (3, 5, 8), (2, 0, 8)])
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
@torch.no_grad()
def test_our_linear_is_torchs_and_forgets_old_weights(shape, dtype, tolerance, monkeypatch):
    """The detour is forced, and `linear` is left no F.linear to fall back on."""
    if dtype == "bfloat16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bfloat16 on this CPU")
    monkeypatch.setattr(kernels, "has_bf16", lambda _: True)
    if 0 not in shape:
        monkeypatch.setattr(kernels, "F", None)
    weight = torch.nn.Parameter(torch.empty(6, 8))
    strided = torch.randn(*shape[:-1], 16)[..., ::2]
    inputs = torch.randn(shape), strided, torch.randn(shape[::-1]).transpose(0, -1)
    for bias in (torch.zeros(6), None, torch.randn(6)):
        weight.normal_()
        for x in inputs:
            expected = x @ weight.T + (0 if bias is None else bias)
            with autocast("cpu", dtype):
                found = linear(x, weight, bias)
            assert found.dtype == getattr(torch, dtype)
            torch.testing.assert_close(found.float(), expected, atol=tolerance, rtol=tolerance)
