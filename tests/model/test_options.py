"""Every field of `ModelConfig`: its flag, its place in a run, and its second writing in float64."""

import dataclasses
import importlib.util

import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import ModelConfig, RopeScaling, layers
from tests.support import TINY, config, error, random_tokens, sharp_model

SIZES = ("vocab_size", "context_len", "d_model", "n_layers", "n_heads", "n_kv_heads", "ffn_dim")
# Each field's flag, and the value that it stands for. They are all turned on together.
OPTIONS = {
    "head_dim": ("--head-dim 12", 12),
    "tie_embeddings": ("--no-tie-embeddings", False),
    "norm_eps": ("--norm-eps 0.01", 0.01),
    "rope_theta": ("--rope-theta 50", 50),
    "rope_scaling": ("--rope-scaling kind=linear factor=2", RopeScaling(kind="linear", factor=2)),
    "qkv_bias": ("--qkv-bias", True),
    "qk_norm": ("--qk-norm", True),
    "dropout": ("--dropout 0.1", 0.1),
    "init": ("--weight-init pico", "pico"),
    "windows": ("--windows 0 5 0", (0, 5, 0)),
    "rope_layers": ("--rope-layers 1 true false", (True, True, False)),
    "window_rope_theta": ("--window-rope-theta 20", 20),
    "rope_dim": ("--rope-dim 8", 8),
    "qk_norm_across_heads": ("--qk-norm-across-heads", True),
    "norm_place": ("--norm-place both", "both"),
    "norm_offset": ("--norm-offset", True),
    "activation": ("--activation gelu_tanh", "gelu_tanh"),
    "attention_scale": ("--attention-scale 0.2", 0.2),
    "attention_cap": ("--attention-cap 3", 3),
    "embedding_scale": ("--embedding-scale 2", 2),
    "residual_scale": ("--residual-scale 0.5", 0.5),
    "logit_divisor": ("--logit-divisor 2", 2),
    "logit_cap": ("--logit-cap 4", 4),
    "n_experts": ("--n-experts 4", 4),
    "experts_per_token": ("--experts-per-token 3", 3),
    "norm_topk_prob": ("--no-norm-topk-prob", False),
    "router_aux_loss_coef": ("--router-aux-loss-coef 0.1", 0.1),
}
VALUES = {name: value for name, (_, value) in OPTIONS.items()}


def test_every_field_is_listed():
    assert {field.name for field in dataclasses.fields(ModelConfig)} == {*SIZES, *OPTIONS}


def against_float64(model, tokens):
    torch = pytest.importorskip("torch")
    from bridge._compare.stock.exact import Exact

    weights = {name: torch.tensor(np.asarray(x)) for name, x in model.weights().items()}
    return error(model(tokens), Exact(model.config, weights)(torch.tensor(tokens).long()))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_alone_is_the_float64_models(name):
    needed = {"qk_norm_across_heads": {"qk_norm": True}, "window_rope_theta": {"windows": (5,)}}
    of_experts = ("experts_per_token", "norm_topk_prob", "router_aux_loss_coef")
    needed |= {option: {"n_experts": 4} for option in of_experts}
    shape = config(n_layers=3 if name in ("windows", "rope_layers") else 1, **needed.get(name, {}))
    assert (
        against_float64(sharp_model(shape.replace(**{name: VALUES[name]})), random_tokens(1, 12))
        < 1e-5
    )


def test_the_float64_model_and_the_cache_compute_all_options_together():
    model, tokens = sharp_model(config(n_layers=3, **VALUES)), random_tokens(2, 12)
    assert against_float64(model, tokens) < 1e-5
    first, cache = model.extend(tokens[:, :-1], model.new_cache(2, 12))
    last, _ = model.extend(tokens[:, -1:], cache)
    assert error(np.concatenate([first, last], 1), model(tokens)) < 1e-5


def test_every_flag_reaches_the_model_and_is_fixed_for_the_run(corpus, minillm):
    flags = " ".join(flag for flag, _ in OPTIONS.values())
    minillm(f"train {TINY} --data corpus.txt --out run --steps 1 --eval-every 0 {flags}")
    minillm(f"train --out run --steps 2 {flags}")
    stored = bridge.load("run").config
    assert {name: getattr(stored, name) for name in VALUES} == VALUES
    for other in ("--no-qkv-bias", "--windows 4", "--rope-scaling kind=linear factor=3"):
        assert "would change its result" in minillm(f"train --out run {other}", code=2).err
    if importlib.util.find_spec("torch"):
        assert "nothing to compare it with" in minillm("parity run", code=2).err


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--rope-scaling kind=linear factr=2", "Did you mean 'factor'"),
        ("--rope-scaling kind=linear", "factor is missing"),
        ("--rope-scaling kind=yarn factor=2", "needs original_context_len"),
        ("--rope-layers maybe", "rope_layers"),
        ("--logit-cap -1", "logit_cap is -1"),
    ],
)
def test_a_bad_option_is_named(flag, words, minillm):
    assert words in minillm(f"train --data x --out run {flag}", code=2).err


@pytest.mark.parametrize(
    ("before", "change"),
    [({}, {"rope_layers": (True, False)}), ({"windows": (4, 0)}, {"window_rope_theta": 10.0})],
)
def test_an_assigned_config_gives_each_layer_its_own_rope(before, change):
    model = sharp_model(config(**before))
    model.extra = layers.Block(config(), rngs=nnx.Rngs(0))
    model.config = model.config.replace(dropout=0.3, **change)
    expected = [block.attention.rope for block in sharp_model(model.config).layers]
    assert [block.attention.rope for block in model.layers] == expected
    assert expected[0] != expected[1] and model.extra.dropout == 0.3
