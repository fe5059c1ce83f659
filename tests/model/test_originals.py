"""The decoder against the originals themselves."""

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, generate
from scripts import originals
from tests.pytorch import SHAPES, fields, logits_of, loss_of, original, torch, twin
from tests.support import config, error, random_tokens

LAYOUTS = ["minillm", "pico"]


def random_shape(layout, seed):
    random = np.random.default_rng(seed)
    heads, kv_heads = [(6, 2), (6, 3), (4, 1), (3, 3)][seed % 4]
    shared = {
        "vocab_size": int(random.integers(50, 200)),
        "d_model": heads * int(random.choice([8, 12, 16])),
        "n_heads": heads,
        "n_layers": int(random.integers(1, 4)),
    }
    if layout == "minillm":
        return config(**shared, n_kv_heads=heads, ffn_dim=0, tie_embeddings=seed % 2 == 0)
    own = {"ffn_dim": int(random.integers(30, 100)), "norm_eps": 10.0 ** -(3 + seed)}
    return config(**shared, **own, n_kv_heads=kv_heads, rope_theta=5e5, tie_embeddings=False)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.slow
def test_logits_loss_and_every_gradient(layout, seed):
    shape = random_shape(layout, seed)
    module = original(layout, shape, seed)
    model = bridge.from_torch(module)
    ids = random_tokens(2, 231 + 20 * seed, shape.vocab_size, seed)
    tokens, targets = ids[:, :-1], ids[:, 1:]
    assert model.config == shape
    assert error(model(tokens), logits_of(module, tokens)) < 1e-5

    loss, gradients = jax.value_and_grad(lambda m: m.loss(tokens, targets))(model)
    expected = loss_of(module, tokens, targets)
    expected.backward()
    assert error(loss, expected) < 1e-6
    found = bridge.to_torch(gradients, layout)
    for name, parameter in module.named_parameters():
        assert error(found[name], parameter.grad) < 1e-5, name


@pytest.mark.parametrize("mask", ["none", "weights", "all zero", "sum below one"])
def test_masked_loss_and_ignored_targets(mask):
    module = original("minillm")
    tokens, targets = random_tokens(2, 20), random_tokens(2, 20, seed=1)
    targets[0, :7] = -100
    weights = np.random.default_rng(0).random((2, 20), np.float32)
    given = {"weights": weights, "all zero": 0 * weights, "sum below one": weights / 100}.get(mask)
    _, expected = module(
        *(torch.tensor(x).long() for x in (tokens, targets)),
        None if given is None else torch.tensor(given),
    )
    found = bridge.from_torch(module).loss(tokens, targets, given)
    assert float(found) == pytest.approx(expected.item(), rel=1e-6)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_fresh_weights_are_drawn_as_the_originals_draw_them(layout):
    shape = SHAPES[layout].replace(d_model=192, ffn_dim=256, n_layers=3, init=layout)
    original(layout)  # Skips where there are none.
    torch.manual_seed(0)
    ours = bridge.to_torch(Decoder(shape, rngs=nnx.Rngs(0)), layout)
    for name, theirs in originals.build(layout, fields(layout, shape)).state_dict().items():
        levels = torch.tensor([0.02, 0.25, 0.75, 0.98])  # They tell a uniform from a normal.
        assert error(ours[name].quantile(levels), theirs.quantile(levels)) < 0.04, name


@pytest.mark.parametrize("tied", [True, False])
def test_parameter_counts(tied):
    module = original("minillm", SHAPES["minillm"].replace(tie_embeddings=tied))
    model = bridge.from_torch(module)
    assert model.num_params() == module.num_params()
    assert model.num_params(non_embedding=False) == module.num_params(non_embedding=False)


def test_dropout_spreads_the_logits_as_the_original_does():
    module = original("minillm", SHAPES["minillm"].replace(dropout=0.2, n_layers=1))
    model, tokens = bridge.from_torch(module), random_tokens(1, 12).repeat(3000, 0)
    torch.manual_seed(0)
    theirs = logits_of(module.train(), tokens).numpy()
    ours = np.asarray(model(tokens, dropout_key=jax.random.key(0)))
    assert error(ours.mean(0), theirs.mean(0)) < 0.03
    assert error(ours.std(0).mean(-1), theirs.std(0).mean(-1)) < 0.01


def test_mixed_precision_is_as_near_to_float32_as_autocast_is():
    module, tokens = original("minillm"), random_tokens(2, 200)
    exact = logits_of(module, tokens)
    with torch.autocast("cpu", torch.bfloat16):
        theirs = error(logits_of(module, tokens), exact)
    ours = error(bridge.from_torch(module)(tokens, precision="mixed"), exact)
    assert theirs / 4 < ours < 1.25 * theirs


@pytest.mark.parametrize("prompt_length", [1, 10, 24, 30])
def test_greedy_tokens_also_past_the_context(prompt_length):
    module = original("minillm", SHAPES["minillm"].replace(context_len=24, tie_embeddings=False))
    prompts = random_tokens(3, prompt_length)
    expected, _ = module.generate(torch.tensor(prompts).long(), 30, top_k=1, valid_vocab=90)
    new, _ = generate(bridge.from_torch(module), prompts, 30, top_k=1, valid_vocab=90)
    assert len(np.unique(new)) > 10
    np.testing.assert_array_equal(new, expected)


@pytest.mark.parametrize("rows", [1, 3])
def test_eos_fills_a_row_and_stops_early(rows):
    module = original("minillm", SHAPES["minillm"].replace(tie_embeddings=False))
    prompts = torch.tensor(random_tokens(rows, 5)).long()
    eos = int(module.generate(prompts, 6, top_k=1)[0][0, -1])
    expected = module.generate(prompts, 12, temperature=0.0, eos_id=eos)
    found = generate(bridge.from_torch(module), prompts.numpy(), 12, temperature=0.0, eos_id=eos)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_samples_are_spread_as_the_originals_are():
    module, prompts = original("minillm"), random_tokens(1, 3).repeat(20_000, 0)
    options = {"temperature": 0.7, "top_k": 5, "valid_vocab": 60}
    torch.manual_seed(0)
    theirs = module.generate(torch.tensor(prompts).long(), 1, **options)[0].numpy()
    ours = generate(bridge.from_torch(module), prompts, 1, **options)[0]
    ours, theirs = (np.bincount(x.ravel(), minlength=97) / x.size for x in (ours, theirs))
    assert np.count_nonzero(ours) == 5
    assert np.abs(ours - theirs).max() < 0.015


@pytest.mark.parametrize("layout", LAYOUTS)
def test_twins_are_the_originals(layout):
    theirs, ours, tokens = original(layout), twin(layout, seed=1), random_tokens(2, 290)
    assert list(dict(ours.named_parameters())) == list(dict(theirs.named_parameters()))
    ours.load_state_dict(theirs.state_dict(), strict=True)
    assert error(logits_of(ours, tokens), logits_of(theirs, tokens)) < 1e-5
