"""Faults planted in a PyTorch module, each of which must be caught, placed and, if usual, named."""

import functools
import inspect

import pytest

import bridge
from minillm_jax import Decoder
from minillm_jax._model.rope import pairing_order
from tests.pytorch import SHAPES, hugging_face, torch, twin

SHAPE = SHAPES["pico"].replace(n_layers=4)


def change(weight, how):
    weight.data = how(weight.data).clone()


def patched_inside(module, owner, name, replacement):
    """While `module` runs, and only then, `owner.name` is `replacement(real, ...)`."""
    real = getattr(owner, name)
    module.register_forward_pre_hook(
        lambda *_: setattr(owner, name, functools.partial(replacement, real))
    )
    module.register_forward_hook(lambda *_: setattr(owner, name, real))


def attending(replacement):
    return lambda module: patched_inside(
        module, torch.nn.functional, "scaled_dot_product_attention", replacement
    )


def rotating(replacement):
    return lambda module: patched_inside(
        module, inspect.getmodule(module), "rotate_pairs", replacement
    )


def output(how):
    return lambda module: module.register_forward_hook(lambda _, __, out: how(out))


def swap_gate_and_up(ffn):
    ffn.w_0, ffn.w_1 = ffn.w_1, ffn.w_0


def gelu(ffn):
    ffn.forward = lambda x: ffn.w_2(torch.nn.functional.gelu(ffn.w_0(x)) * ffn.w_1(x))


def add_bias(attention):
    attention.o_proj.bias = torch.nn.Parameter(torch.zeros(48))


def window_of_200(real, q, k, v, **_):
    visible = torch.ones(q.shape[2], q.shape[2], dtype=torch.bool).tril().triu(-200)
    return real(q, k, v, attn_mask=visible, enable_gqa=True)


def positions_wrap_at_256(real, x, first, theta):
    return torch.cat([real(part, first, theta) for part in x.split(256, dim=1)], dim=1)


def tiled_kv_heads(real, q, k, v, **options):
    return real(q, k.repeat(1, 3, 1, 1), v.repeat(1, 3, 1, 1), **options)


def halves(real, x, *rest):
    return real(x[..., pairing_order(8, 8, to_halves=False)], *rest)


# The module that gets the fault, how, and the cause that must be named.
FAULTS = {
    "pairing in the code": ("layers.1.attention", rotating(halves), "RoPE pairing"),
    "pairing in a weight": (
        "layers.3.attention",
        lambda m: change(m.k_proj.weight, lambda w: w[pairing_order(16, 8, to_halves=True)]),
        "RoPE pairing",
    ),
    "theta": (
        "layers.2.attention",
        lambda m: setattr(m, "theta", 1e4),
        "theta: PyTorch uses 10000",
    ),
    "epsilon": (
        "layers.0.attention_norm",
        lambda m: setattr(m, "eps", 1e-6),
        "epsilon: PyTorch uses 1e-06",
    ),
    "gate and up": ("layers.2.swiglu", swap_gate_and_up, "swapped gate and up"),
    "transposed o": (
        "layers.3.attention",
        lambda m: change(m.o_proj.weight, torch.t),
        "transposed",
    ),
    "transposed q": (
        "layers.0.attention",
        lambda m: change(m.q_proj.weight, torch.t),
        "transposed",
    ),
    "KV head order": ("layers.1.attention", attending(tiled_kv_heads), "KV head order"),
    "scale": (
        "layers.3.attention",
        attending(lambda real, *qkv, **o: real(*qkv, **o, scale=1 / 8)),
        "attention scale",
    ),
    "no mask": (
        "layers.2.attention",
        attending(lambda real, *qkv, **_: real(*qkv, enable_gqa=True)),
        "causal mask",
    ),
    "a weight 0.1% off": (
        "layers.3.swiglu",
        lambda m: change(m.w_2.weight, lambda w: w * 1.001),
        None,
    ),
    "an output 0.1% off": ("layers.1.swiglu_norm", output(lambda out: out * 1.001), None),
    "a window of 200": ("layers.2.attention", attending(window_of_200), None),
    "positions wrap": ("layers.3.attention", rotating(positions_wrap_at_256), None),
    "RoPE in bfloat16": (
        "layers.0.attention",
        rotating(lambda real, x, *rest: real(x.bfloat16(), *rest).float()),
        None,
    ),
    "GELU": ("layers.0.swiglu", gelu, None),
    "a scaled embedding": ("embedding_proj", output(lambda out: out * 48**0.5), None),
    "1 + the norm's weight": ("output_norm", lambda m: change(m.weight, lambda w: w + 1), None),
    "capped logits": ("de_embedding_proj", output(lambda out: 30 * (out / 30).tanh()), None),
    "NaN": ("layers.1.swiglu", output(lambda out: out * torch.nan), None),
    "a scaled residual": (
        "layers.2",
        output(lambda out: (out[0] * 1.001, out[1])),
        "residual stream",
    ),
    "a bias": ("layers.1.attention", add_bias, "different parameters"),
}


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_placed_and_named(fault):
    path, plant, cause = FAULTS[fault]
    module = twin("pico", SHAPE)
    model = bridge.from_torch(module)
    plant(module.get_submodule(path))
    report = bridge.parity(model, module)
    assert not report.ok and report.first_divergence == path
    assert (cause or "cause not identified") in report.finding
    blocks = [row for row in report.rows if row.level in ("norm", "attention", "feed-forward")]
    if fault != "NaN":  # Each block gets PyTorch's own input, so the fault does not smear.
        assert {row.name for row in blocks if not row.ok} <= {path}


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["theta", "gate and up", "no mask", "KV head order"])
def test_faults_are_found_in_mixed_precision_too(fault):
    path, plant, cause = FAULTS[fault]
    module = twin("pico", SHAPE)
    model = bridge.from_torch(module)
    plant(module.get_submodule(path))
    report = bridge.parity(model, module, precision="mixed")
    assert report.first_divergence == path and cause in report.finding


@pytest.mark.slow
def test_a_wrong_model_cannot_widen_its_own_tolerance():
    module = twin("pico", SHAPE)
    model = bridge.from_torch(module)
    clean = {row.name: row.tolerance for row in bridge.parity(model, module).rows}
    FAULTS["capped logits"][1](module.de_embedding_proj)
    for row in bridge.parity(model, module).rows:
        assert row.tolerance <= 2 * clean[row.name]


@pytest.mark.slow
def test_a_fault_in_the_flax_config_is_placed_in_a_transformers_model():
    module = hugging_face("qwen3")
    model = bridge.from_torch(module)
    wrong = Decoder(model.config.replace(rope_theta=1e4), weights=model.weights())
    with pytest.raises(AssertionError, match=r"model.layers.0.self_attn.*uses 500000, not 10000"):
        bridge.assert_parity(wrong, module)


def test_nan_on_both_sides_does_not_pass():
    module = twin("pico", SHAPE)
    change(module.output_norm.weight, lambda w: w * torch.nan)
    assert not bridge.parity(bridge.from_torch(module), module, rtol=1e9).ok


@pytest.mark.slow
def test_a_fault_in_the_backward_pass_alone_needs_gradients():
    module = twin("pico", SHAPE)
    model = bridge.from_torch(module)
    output(lambda out: out.detach())(module.layers[2].swiglu)
    assert bridge.parity(model, module, seq_len=32).ok
    report = bridge.parity(model, module, seq_len=32, gradients=True, train_steps=3)
    assert report.first_divergence == "layers.2.swiglu"
    assert {row.level for row in report.rows if not row.ok} == {"gradient", "training", "update"}


def test_a_changed_flax_model_is_never_checked_as_the_stock_one():
    module = twin("pico", SHAPE)
    model = bridge.from_torch(module)
    model.layers[1].attention.window = 4
    report = bridge.parity(model, module)
    assert not report.ok and report.first_divergence == "layers.1.attention"
