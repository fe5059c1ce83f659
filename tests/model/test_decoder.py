import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

from minillm_jax import Decoder, InputError, ModelConfig
from minillm_jax._model.sizes import count_parameters
from minillm_jax._ops import chunked_loss
from minillm_jax._ops.execution import Execution
from tests.support import config, error, random_tokens, sharp_model

PARAMETERS = {
    "minillm-12m": 12_194_688,
    "minillm-124m": 123_587_328,
    "pico-tiny": 11_282_784,
    "pico-small": 64_595_328,
    "pico-medium": 181_095_168,
    "pico-large": 569_808_384,
    "smollm2-135m": 134_515_008,
    "llama3-8b": 8_030_261_248,
}


@pytest.mark.parametrize("preset", PARAMETERS)
def test_presets_have_the_published_sizes(preset):
    assert count_parameters(ModelConfig.preset(preset)) == PARAMETERS[preset]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_heads": 5}, "5 heads do not divide"),
        ({"d_model": 42}, "head size is 7"),
        ({"n_kv_heads": 4}, "4 KV heads do not divide"),
        ({"n_layers": 0}, "n_layers is 0"),
        ({"dropout": 1.0}, "dropout is 1.0"),
        ({"rope_theta": float("nan")}, "rope_theta is nan"),
    ],
)
def test_an_impossible_shape_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        config(**changes)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        ([[1, 97]], "id 97 is outside"),
        ([[1, -1]], "id -1 is outside"),
        ([[2**32 + 1]], "is outside"),
        ([[0] * 301], "past the model's context"),
        ([1, 2], "shape"),
        ([[1.0]], "integers"),
        ([[1], [1, 2]], "differ in length"),
    ],
)
def test_bad_tokens_are_refused(tokens, message):
    with pytest.raises(InputError, match=message):
        sharp_model()(tokens)


@pytest.mark.parametrize("bad", [97, -1])
def test_under_a_callers_jit_a_bad_id_gives_nan(bad):
    model, good, spoilt = sharp_model(), jnp.array([[1, 2]]), jnp.array([[1, bad]])
    assert np.isnan(jax.jit(model.__call__)(spoilt)[0, 1]).all()
    assert np.isnan(jax.jit(model.loss)(good, spoilt))


@pytest.mark.parametrize("chunks", [[1] * 6, [17, 1, 5, 1], [3, 270, 1]])
def test_cached_decoding_equals_the_full_pass(chunks):
    model = sharp_model(config(qk_norm=True, qkv_bias=True))
    tokens = random_tokens(2, sum(chunks))
    cache, pieces = model.new_cache(2, sum(chunks) + 2), []
    for chunk in np.split(tokens, np.cumsum(chunks)[:-1], axis=1):
        logits, cache = model.extend(chunk, cache)
        pieces.append(logits)
    assert error(np.concatenate(pieces, 1), model(tokens)) < 2e-6


def test_a_full_cache_is_refused_or_under_jit_gives_nan():
    model, tokens = sharp_model(), random_tokens(1, 3)
    _, cache = model.extend(tokens, model.new_cache(1, 4))
    with pytest.raises(InputError, match="6 tokens do not fit"):
        model.extend(tokens, cache)
    assert np.isnan(jax.jit(model.extend)(tokens, cache)[0]).all()


def test_dropout_needs_a_key():
    model, tokens, key = sharp_model(config(dropout=0.5)), random_tokens(1, 9), jax.random.key(0)
    np.testing.assert_array_equal(model(tokens), sharp_model()(tokens))
    assert error(model(tokens, dropout_key=key), model(tokens)) > 0.1


def test_every_float32_matmul_asks_for_full_precision():
    """A CPU gives it anyway, so only the program shows whether a GPU or TPU would."""
    tokens = random_tokens(1, 290)
    program = jax.jit(jax.grad(lambda model: model.loss(tokens, tokens))).lower(sharp_model())
    matmuls = re.findall(r"dot_general.*", program.as_text())
    assert len(matmuls) > 20
    assert all("precision = [HIGHEST, HIGHEST]" in matmul for matmul in matmuls)


@pytest.mark.parametrize("cap", [None, 3.0])
def test_the_chunked_loss_is_the_plain_one_and_never_holds_all_logits(cap, monkeypatch):
    monkeypatch.setitem(chunked_loss.LOGITS_PER_DEVICE, "cpu", 1000)
    random = np.random.default_rng(0)
    hidden, head, shares = (random.random(s, np.float32) for s in [(2, 37, 8), (97, 8), (2, 37)])
    targets = random_tokens(2, 37)

    def chunked(hidden, head):
        return chunked_loss.chunked_cross_entropy(
            chunked_loss.Form(), Execution(), cap, hidden, head, targets, shares
        )

    def plain(hidden, head):
        logits = cap * jnp.tanh(hidden @ head.T / cap) if cap else hidden @ head.T
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, targets)
        return (losses * shares).sum()

    found, expected = (jax.value_and_grad(f, (0, 1))(hidden, head) for f in (chunked, plain))
    assert max(jax.tree.leaves(jax.tree.map(error, found, expected))) < 1e-6
    program = jax.jit(jax.grad(chunked)).lower(hidden, head).as_text()
    shapes = [list(map(int, x.split("x"))) for x in re.findall(r"<([\dx]+)xf32>", program)]
    assert max(np.prod(shape) for shape in shapes if 97 in shape) <= 1000


def test_it_is_an_ordinary_nnx_module():
    model, tokens = Decoder(config(), rngs=nnx.Rngs(0)), random_tokens(2, 9)
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    before = model.loss(tokens, tokens)
    optimizer.update(model, nnx.grad(lambda model: model.loss(tokens, tokens))(model))
    assert model.loss(tokens, tokens) < before
