"""A model from a class or a function, a loop of the user's own, and copies of a model."""

import copy
import functools
import json
import pickle
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridge
import minillm_jax
from examples.unet import UNet
from minillm_jax import Decoder, InputError, activations, generate, score, train
from minillm_jax._train.devices.placement import place
from minillm_jax._train.setup.job import resolve
from tests import models
from tests.accelerators.devices import TPU, pretending
from tests.support import (
    TINY,
    assert_same_bits,
    config,
    error,
    finish,
    metrics,
    random_tokens,
    sharp_model,
    start,
)

IDS = random_tokens(2, 9)
STILL = {"batches": lambda _: IDS, "steps": 1, "lr": 0, "seed": 3}
SHAPE = config(n_layers=1, vocab_size=300)
COPIES = {
    "clone": nnx.clone,
    "merge": lambda model: nnx.merge(*nnx.split(model)),
    "deepcopy": copy.deepcopy,
    "pickle": lambda model: pickle.loads(pickle.dumps(model)),
    "tree": lambda model: jax.tree.map(jnp.copy, model),
}


def sharp_unet():
    model = UNet(config(n_layers=4), rngs=nnx.Rngs(0))
    return jax.tree.map(lambda x: 6 * x if x.ndim == 2 else x, model)


@pytest.mark.parametrize(
    "factory",
    [
        lambda rngs: Decoder(SHAPE, rngs=rngs),
        functools.partial(Decoder, SHAPE),
        functools.partial(Decoder, config=SHAPE),
    ],
)
def test_a_factory_gives_the_weights_of_the_seed(factory):
    expected = Decoder(SHAPE, rngs=nnx.Rngs(3)).weights()
    assert_same_bits(train(model=factory, out="run", **STILL).weights(), expected)


@pytest.mark.slow
def test_a_changed_model_is_built_already_sharded():
    finish(start("", devices=8, module="tests.train.factory_on_eight_devices"))
    found = json.loads(Path("results.json").read_text())
    assert found["watched"] > 20 and found["error"] == 0
    assert found["on one"] < found["model"] / 7.9
    assert found["on one"] / 2 < found["peak"] < found["model"] / 6


def untraceable(rngs):
    model = Decoder(SHAPE, rngs=rngs)
    model.embed[...] *= 1 / float(model.embed[...].max())
    return model


def leaking(rngs):
    model, scale = Decoder(SHAPE, rngs=rngs), jnp.linspace(1, 2, 48)
    model.layers[0].ffn = nnx.Sequential(model.layers[0].ffn, lambda x: x * scale)
    return model


@pytest.mark.parametrize("factory", [untraceable, leaking])
def test_a_factory_that_cannot_be_traced_is_built_whole(factory, caplog):
    trained = train(model=factory, out="run", **STILL)
    assert "built whole on one device" in caplog.text
    assert error(trained(IDS), factory(nnx.Rngs(3))(IDS)) < 1e-6


def test_a_factory_that_caches_a_traced_array_is_told_so():
    table = functools.cache(lambda: jnp.linspace(1, 2, 48))

    def factory(rngs):
        model, scale = Decoder(SHAPE, rngs=rngs), table()
        model.layers[0].ffn = nnx.Sequential(model.layers[0].ffn, lambda x: x * scale)
        return model

    with pytest.raises(InputError, match=r"as functools\.cache does"):
        train(model=factory, out="run", **STILL)


def wider(config, rngs):
    return Decoder(config.replace(ffn_dim=2 * config.ffn_dim), rngs=rngs)


def test_a_factory_may_derive_its_config(corpus, minillm):
    module = f"--module {__file__}:wider"
    for steps in (1, 2):
        minillm(f"train {TINY} --data corpus.txt --out run --eval-every 0 {module} --steps {steps}")
    minillm(f"generate run {module} --prompt The --max-new-tokens 1")
    assert bridge.load("run").config.ffn_dim == 128


def test_a_factorys_weights_may_start_as_one_array_or_as_a_trained_model(corpus):
    trained = sharp_model(SHAPE)

    def factory(rngs):
        model = Decoder(SHAPE, weights=trained.weights())
        model.first = nnx.Param(noise := jax.random.normal(rngs.params(), (4,)))
        model.second = nnx.Param(noise)
        return model

    built = train(model=factory, out="run", **STILL).weights()
    assert_same_bits({name: built[name] for name in trained.weights()}, trained.weights())
    assert error(built["first"], built["second"]) == 0
    with pytest.raises(InputError, match="tokenizer"):  # A new one would mean nothing to it.
        train(model=factory, data=corpus, out="other", steps=1)


def test_an_own_loop_follows_in_the_cache_the_packing_and_the_activations(caplog):
    model, tokens = sharp_unet(), random_tokens(2, 12)
    logits = model(tokens)
    assert error(logits, without_skips(model)(tokens)) > 0.05
    first, cache = model.extend(tokens[:, :-1], model.new_cache(2, 12))
    assert error(np.concatenate([first, model.extend(tokens[:, -1:], cache)[0]], 1), logits) < 1e-5
    packed = model(tokens.reshape(1, -1), segments=np.repeat([[1, 2]], 12, axis=1))
    assert error(packed.reshape(logits.shape), logits) < 1e-5
    assert (
        generate(model, tokens, 1, top_k=1)[0][:, 0].tolist() == logits[:, -1].argmax(-1).tolist()
    )
    assert len(activations(model, tokens).hidden_states) == 5 and not caplog.text


def without_skips(model):
    plain = nnx.clone(model)
    plain.skip_weights[...] = jnp.zeros(2)
    return plain


class Foreign(nnx.Module, pytree=False):
    """A block that is not ours, with further arguments, two results and a counter."""

    def __init__(self, rngs):
        self.parts = [nnx.Linear(48, 48, rngs=rngs)]
        self.calls = models.Counter(jnp.int32(0))

    def __call__(self, x, context, dropout, twice):
        self.calls[...] += 1
        y = dropout(jnp.tanh(self.parts[0](x)))
        return {"a number": y.mean(), "x": x + (2 * y if twice else y)}


class Mixed(Decoder):
    def __init__(self, rngs):
        super().__init__(config(n_layers=1, dropout=0.1), rngs=rngs)
        self.layers.append(Foreign(rngs))
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.extra = minillm_jax.layers.Block(self.config, rngs=rngs)

    def apply_blocks(self, x, context):
        assert isinstance(self.layers[1], Foreign)
        x = self.layers[0](x, context.at(0))
        found = self.layers[1](x, context.at(1), self.dropout, twice=True)
        return self.extra(found["x"] + found["a number"], context.at(2))


def test_each_block_of_an_own_loop_is_rematerialised():
    job = resolve({"batch_size": 2, "seq_len": 8, "remat": "full"}, model=Mixed)
    program = str(job.step(place(job, jax.devices())).trace((2, 8), False).jaxpr)
    assert len(re.findall(r"differentiated=True", program)) == 3
    for remat in ("none", "full"):
        trained = train(model=Mixed, out=remat, remat=remat, **STILL | {"steps": 2, "lr": 0.01})
        assert trained.layers[1].calls[...] == 2 and type(trained.layers[1]) is Foreign
    assert error(metrics("full", "grad_norm"), metrics("none", "grad_norm")) < 1e-5
    assert [x.shape for x in activations(trained, IDS).hidden_states] == [(2, 9, 48)] * 4


class Stacked(Decoder):
    def __init__(self, rngs):
        super().__init__(SHAPE, rngs=rngs)
        keys = jax.random.split(rngs.params(), 2)
        self.layers = nnx.vmap(lambda key: minillm_jax.layers.Block(SHAPE, rngs=nnx.Rngs(key)))(
            keys
        )

    def apply_blocks(self, x, context):
        return jax.lax.scan(lambda x, block: (block(x, context), None), x, self.layers)[0]


def test_blocks_that_the_user_stacks_and_scans_train_but_have_no_cache(caplog):
    trained = train(model=Stacked, out="run", remat="full", **STILL)
    assert error(metrics("run"), [trained.loss(IDS[:, :-1], IDS[:, 1:])]) < 1e-5
    generate(trained, [[1, 2]], 1)
    assert "such as lax.scan, so it is sampled slowly" in caplog.text and "whole" not in caplog.text
    with pytest.raises(InputError, match=r"such as lax\.scan"):
        activations(trained, IDS)


def test_an_own_loop_is_unrolled_unless_scanning_is_asked_for():
    with pretending(TPU):
        jobs = [resolve({}, model=kind) for kind in (Decoder, UNet)]
        assert [place(job, [TPU]).scan for job in jobs] == [True, False]
    with pytest.raises(InputError, match="apply_blocks of its own"):
        train(model=UNet, out="run", scan_layers=True, **STILL)


def test_every_copy_of_a_model_behaves_as_the_model_does(corpus):
    fresh, options = Decoder(SHAPE, rngs=nnx.Rngs(0)), {"steps": 1, "batch_size": 2, "seq_len": 8}
    for copier in COPIES.values():
        fresh = copier(fresh)
    trained = train(model=fresh, data=corpus, out="run", eval_every=0, **options)
    for name, copier in COPIES.items():
        assert score(copier(trained), "the value").pieces == score(trained, "the value").pieces
        bridge.save(copier(trained), name, "jax")
        assert Path(name, "tokenizer.json").read_bytes() == Path("run/tokenizer.json").read_bytes()


def test_models_of_two_seeds_are_one_kind_of_pytree():
    one, other = (Decoder(SHAPE, rngs=nnx.Rngs(seed)) for seed in (0, 1))
    mean = jax.tree.map(lambda x, y: (x + y) / 2, one, other)
    assert error(mean.embed[...], (one.embed[...] + other.embed[...]) / 2) == 0


def test_a_run_records_the_versions_that_made_it():
    train(model=sharp_model(SHAPE), out="run", **STILL)
    record = json.loads(Path("run/run.json").read_text())
    assert record["versions"]["jax"] == jax.__version__
    assert record["versions"]["minillm-jax"] == minillm_jax.__version__
    older = record["versions"] | {"jax": "0.0.1"}
    Path("run/run.json").write_text(json.dumps(record | {"versions": older}))
    train(out="run", **STILL | {"steps": 2})
    resumed = json.loads(Path("run/run.json").read_text())
    assert (resumed["versions"], resumed["earlier_versions"]) == (record["versions"], {"1": older})


def test_a_model_with_a_field_from_another_version_is_refused():
    bridge.save(sharp_model(SHAPE), "model", "jax")
    record = json.loads(Path("model/run.json").read_text())
    record["model"]["parallel_residual"] = True
    Path("model/run.json").write_text(json.dumps(record))
    with pytest.raises(InputError, match="has parallel_residual, which this version"):
        bridge.load("model")
