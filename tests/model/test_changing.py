"""The decoder as people change it, differentiate it and look into it."""

import hashlib
import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError, ModelConfig, activations, generate, layers, score
from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from minillm_jax._model.calls import set_context
from minillm_jax._model.config import PRESETS
from minillm_jax._model.probes import keeps_examples_apart
from minillm_jax._model.skeleton import named_arrays
from minillm_jax._model.stack import repeats
from minillm_jax._model.traits import what_differs
from minillm_jax._model.transforms import call_on_copy
from minillm_jax._ops.execution import Execution
from tests import models
from tests.models import CHANGED, evaluating
from tests.support import TEXT, assert_same_bits, config, error, random_tokens, sharp_model

TOKENS = random_tokens(2, 12)


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, "07aa95268dc2"),
        ({"qk_norm": True, "qkv_bias": True, "tie_embeddings": False}, "fb1310bcae4e"),
        ({"init": "pico"}, "07aa95268dc2"),
    ],
)
def test_a_seed_gives_the_weights_of_the_first_release(changes, expected):
    weights = Decoder(config(**changes), rngs=nnx.Rngs(3)).weights()
    signs = b"".join(name.encode() + np.packbits(w > 0).tobytes() for name, w in weights.items())
    assert hashlib.sha256(signs).hexdigest()[:12] == expected


@pytest.mark.parametrize("name", PRESETS)
def test_a_presets_sizes_follow_as_replace_has_them(name):
    for changes in ({"d_model": 2304}, {"n_heads": 48, "d_model": 192}, {"n_layers": 1}):
        assert ModelConfig.preset(name, **changes) == ModelConfig.preset(name).replace(**changes)


def test_the_layers_build_themselves():
    shape, rngs, x = config(), nnx.Rngs(0), jnp.ones((2, 5, 48))
    block = layers.Block(shape, rngs=rngs)
    assert block.ffn.gate.weight.get_metadata("axes") == ("ffn", "model")
    assert float(block.ffn.down.weight[...].std()) == pytest.approx(0.01, rel=0.1)
    assert error(block.ffn.gate.weight[...], block.ffn.up.weight[...]) > 1
    linear = layers.Linear(shape, 48, 7, rngs=rngs, bias=True)
    assert error(linear(x[0]), x[0] @ linear.weight[...].T) < 1e-6
    assert block.ffn(layers.RMSNorm(shape, rngs=rngs)(x)).shape == x.shape


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in CHANGED if name not in ("wrapper", "foreign")])
def test_the_loss_is_cross_entropy_of_the_changed_logits(name):
    model = evaluating(CHANGED[name]())
    logits = model(TOKENS)
    assert error(logits, sharp_model()(TOKENS)) > 0.05
    expected = optax.softmax_cross_entropy_with_integer_labels(logits, TOKENS).mean()
    assert error(model.loss(TOKENS, TOKENS), expected) < 1e-6


@pytest.mark.slow
@pytest.mark.parametrize("name", ["subclass", "unembed", "swapped", "windowed", "mixed layers"])
def test_the_cache_goes_through_the_changes(name):
    model = evaluating(CHANGED[name]())
    cache, pieces = model.new_cache(2, 12), []
    for chunk in np.split(TOKENS, [7, 8], axis=1):
        logits, cache = model.extend(chunk, cache)
        pieces.append(logits)
    assert error(np.concatenate(pieces, 1), model(TOKENS)) < 2e-6


def test_extend_refuses_a_model_that_a_cache_would_get_wrong():
    model = CHANGED["shifted"]()
    with pytest.raises(InputError, match="KV cache"):
        model.new_cache(2, 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*CHANGED, "looks ahead"])
def test_generate_samples_the_module_that_it_is_given(name, caplog):
    model = CHANGED.get(name, lambda: models.LooksAhead(nnx.Rngs(0)))()
    before, prompts = named_arrays(model), [[5, 6, 7], [8]]
    new, _ = generate(model, prompts, 3, top_k=1)
    assert_same_bits(named_arrays(model), before)
    call = nnx.jit(lambda model, ids: model(ids))
    for prompt, row in zip(prompts, new.tolist(), strict=True):
        for at, token in enumerate(row):
            assert token == call(evaluating(model), jnp.array([prompt + row[:at]]))[0, -1].argmax()
    assert ("sampled slowly" in caplog.text) == (name == "shifted")


def test_a_foreign_module_reads_as_far_back_as_it_is_told():
    model, prompt = evaluating(CHANGED["foreign"]()), random_tokens(1, 38)
    row = [*prompt[0], *generate(model, prompt, 4, top_k=1, context_len=40)[0][0]]
    assert row[-1] == model(jnp.array([row[-41:-1]]))[0, -1].argmax()
    with pytest.raises(InputError, match="precision bfloat16 acts through our layers"):
        generate(model, prompt, precision="bfloat16")


def test_a_model_may_rule_tokens_out():
    class Even(Decoder):
        def unembed(self, hidden):
            return jnp.where(jnp.arange(97) % 2, -jnp.inf, super().unembed(hidden))

    assert not (generate(models.subclass(Even), TOKENS, 20)[0] % 2).any()


class Rounded(nnx.Param):
    def __getitem__(self, index):
        return super().__getitem__(index).round(1)


def test_a_patched_class_is_not_the_stock_decoder(monkeypatch):
    monkeypatch.setattr(layers.SwiGLU, "__call__", lambda self, x: x)
    assert "layers.0.ffn.__call__ is overridden" in what_differs(sharp_model())


def test_a_layer_that_reaches_far_back_is_not_packed():
    class Dilated(layers.SwiGLU):
        def __call__(self, x):
            return super().__call__(x) + jnp.pad(x, ((0, 0), (64, 0), (0, 0)))[:, :-64]

    assert not keeps_examples_apart(models.swapped(lambda shape, rngs: Dilated(shape, rngs=rngs)))


def shared_block(model):
    model.layers[1] = model.layers[0]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda m: setattr(m.norm, "eps", 0.1), "norm.eps is 0.1"),
        (lambda m: setattr(m, "extra", nnx.Param(jnp.ones(2))), "extra is added"),
        (lambda m: setattr(m, "head", nnx.Param(m.embed[...] + 1)), "head is added"),
        (lambda m: setattr(m, "unembed", lambda hidden: hidden), "unembed is overridden"),
        (lambda m: setattr(m.layers[1], "ffn", jnp.tanh), "layers.1.ffn is a"),
        (lambda m: m.layers.pop(), "layers.1 is gone"),
        (lambda m: m.layers.append(layers.Block(m.config, rngs=nnx.Rngs(0))), "layers.2 is added"),
        (lambda m: m.embed.set_value(jnp.ones((98, 48))), r"embed has the shape \(98, 48\)"),
        (lambda m: setattr(m, "embed", Rounded(m.embed[...])), "embed changes its value"),
        (shared_block, "layers.1 is shared"),
    ],
)
def test_no_pytorch_layout_takes_a_changed_model(change, words):
    model = sharp_model()
    change(model)
    for export in (lambda: bridge.save(model, "out"), lambda: bridge.to_torch(model)):
        with pytest.raises(InputError, match=words):
            export()


def test_what_leaves_the_function_alone_is_still_the_stock_decoder():
    class Helped(Decoder):
        def greet(self):
            return self.name

    model = models.subclass(Helped)
    model.name = "mine"
    model.config = model.config.replace(rope_theta=77.0, dropout=0.2)
    assert what_differs(model) is None
    bridge.save(model, "out")
    assert error(bridge.load("out")(TOKENS), model(TOKENS)) < 1e-6
    assert error(sharp_model()(TOKENS), model(TOKENS)) > 0.01


@pytest.mark.parametrize("name", ["subclass", "swapped", "mixed layers", "foreign"])
def test_the_jax_layout_holds_any_module(name):
    model = CHANGED[name]()
    bridge.save(model, "out", layout="jax")
    with pytest.raises(InputError, match="into=module"):
        bridge.load("out")
    loaded = bridge.load("out", into=model if name == "foreign" else nnx.eval_shape(CHANGED[name]))
    assert type(loaded) is type(model)
    assert_same_bits(named_arrays(loaded), named_arrays(model))


@pytest.mark.parametrize(
    ("kinds", "expected"),
    [
        ("aaaa", [(0, 1, 4)]),
        ("ababab", [(0, 2, 3)]),
        ("aabaaba", [(0, 3, 2), (6, 1, 1)]),
        ("baaa", [(0, 1, 1), (1, 1, 3)]),
        ("abc", [(0, 1, 1), (1, 1, 1), (2, 1, 1)]),
    ],
)
def test_the_repeating_pattern_is_found(kinds, expected):
    assert list(repeats(kinds)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("remat", ["none", "full"])
def test_scanning_changes_nothing_when_layers_differ_and_keep_state(remat):
    model = models.swapped(models.Counting, config(n_layers=5, dropout=0.1))
    for block in model.layers[::2]:
        block.attention.window = 3

    def run(execution, split):
        context = layers.Context(execution, dropout_key=jax.random.key(0))
        logits, changed = call_on_copy(nnx.merge(*split), lambda x: set_context(x, context)(TOKENS))
        return logits, changed

    scanned = jax.jit(run, static_argnums=0).trace(
        Execution(scan=True, remat=remat), nnx.split(model)
    )
    assert re.findall(r"length=(\d+)", str(scanned.jaxpr)).count("2") == 1
    logits, changed = scanned.lower().compile()(nnx.split(model))
    expected, expected_changes = run(Execution(), nnx.split(model))
    assert error(logits, expected) < 1e-6 and dict(changed) == dict(expected_changes)
    assert dict(changed)["layers", 3, "ffn", "tokens"][...] == TOKENS.size


@pytest.mark.slow
@pytest.mark.parametrize("time", [6, 140])
def test_forward_mode_hessians_and_per_example_gradients(time):
    model, tokens = sharp_model(config(n_layers=1)), random_tokens(2, time)
    direction = jax.tree.map(lambda w: 0.1 * w, sharp_model(model.config, seed=1))

    def loss(model, tokens=tokens):
        return model.loss(tokens, tokens)

    def flat(tree):
        return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])

    gradient = jax.jit(jax.grad(loss))
    slope = jax.jvp(loss, (model,), (direction,))[1]
    assert error(slope, flat(gradient(model)) @ flat(direction)) < 1e-4
    product = jax.jit(lambda m, d: jax.jvp(jax.grad(loss), (m,), (d,))[1])(model, direction)
    up, down = (gradient(optax.tree.add_scale(model, h, direction)) for h in (0.02, -0.02))
    assert error(flat(product), (flat(up) - flat(down)) / 0.04) < 2e-3
    each = jax.vmap(jax.grad(loss), (None, 0))(model, tokens[:, None])
    assert error(flat(jax.tree.map(lambda g: g.mean(0), each)), flat(gradient(model))) < 1e-5


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_sow_works_from_inside_a_block():
    class Sowing(layers.SwiGLU):
        def __call__(self, x):
            self.sow(nnx.Intermediate, "input", x)
            return super().__call__(x)

    model = models.swapped(lambda shape, rngs: Sowing(shape, rngs=rngs))
    _, captured = nnx.capture(model, nnx.Intermediate)(TOKENS)
    [found] = captured["layers"][1]["ffn"]["input"].get_value()
    model(TOKENS)
    assert found.shape == (2, 12, 48) and error(model.layers[1].ffn.input[0], found) < 1e-6


def test_padding_positions_and_segments():
    model, row = sharp_model(), TOKENS[:1, :5]
    alone, mask = model(row)[0], np.array([[0, 0, 1, 1, 1, 0, 1, 1, 0]])
    padded = np.full(mask.shape, 3)
    padded[mask == 1] = row[0]
    assert error(model(padded, attention_mask=mask)[mask == 1], alone) < 1e-6
    packed = model(np.tile(row, 2), segments=np.repeat([[4, 7]], 5, axis=1))
    assert error(packed[0, 5:], alone) < 1e-6
    assert error(model(row, positions=[[9, 10, 11, 12, 13]])[0], alone) < 1e-5
    assert error(model(row, positions=[[0, 2, 4, 6, 8]])[0], alone) > 0.01
    with pytest.raises(InputError, match="attention_mask has"):
        model(row, attention_mask=mask)
    with pytest.raises(TypeError, match="'mask'"):
        model(row, mask=mask)


def test_activations_are_those_of_transformers():
    from tests.pytorch import hugging_face, torch

    module, mask = hugging_face(), np.array([[1] * 12, [0] * 3 + [1] * 9])
    module.set_attn_implementation("eager")
    ours = activations(bridge.from_torch(module), TOKENS, attention_mask=mask)
    wanted = {"output_hidden_states": True, "output_attentions": True}
    theirs = module(torch.tensor(TOKENS).long(), attention_mask=torch.tensor(mask), **wanted)
    assert len(ours.hidden_states) == 3
    for found, expected in zip(ours.hidden_states[:2], theirs.hidden_states, strict=False):
        assert error(found[:, 3:], expected[:, 3:]) < 1e-5
    for found, expected in zip(ours.attention_weights, theirs.attentions, strict=True):
        assert error(found[:, :, 3:], expected[:, :, 3:]) < 1e-5


def test_a_text_is_scored_token_by_token(tmp_path):
    write_sidecars(tmp_path, Tokenizer.train([TEXT], 300).files)
    model, text = models.subclass(models.Tempered, config(vocab_size=300)), "A naïve loop"
    scores = score(model, text, tokenizer=tmp_path)
    ids = np.array([Tokenizer.open(str(tmp_path)).encode(text)])
    assert "".join(scores.pieces) == text[1:] and scores.ids.tolist() == ids[0, 1:].tolist()
    expected = -optax.softmax_cross_entropy_with_integer_labels(model(ids[:, :-1]), ids[:, 1:])
    assert error(scores.log_probs, expected[0]) < 1e-6
    assert score(model, ids[0]).log_probs.tolist() == scores.log_probs.tolist()
    with pytest.raises(InputError, match="no tokenizer"):
        score(model, text)
