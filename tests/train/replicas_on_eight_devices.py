"""The caller's code, where each replica sums its own gradients. Run by test_sharding.py."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from minillm_jax import losses
from minillm_jax._data.batches.batch import Batch
from minillm_jax._plan.program import Program
from minillm_jax._train.devices.placement import place
from minillm_jax._train.gradients import loss_and_gradients
from minillm_jax._train.setup.job import resolve
from minillm_jax._train.state import first_state
from tests.support import error, random_tokens


class Net(nnx.Module):
    def __init__(self, extra):
        rngs = nnx.Rngs(0)
        self.embed, self.scale = nnx.Embed(97, 16, rngs=rngs), nnx.Variable(jnp.float32(2))
        self.extra = nnx.data(extra and extra(rngs))

    def __call__(self, tokens):
        x = self.embed(tokens) * self.scale[...]
        return self.embed.attend(self.extra(x) if self.extra else x)


class Counter(nnx.Module):
    def __init__(self, rngs):
        self.rows = nnx.Variable(jnp.int32(0))

    def __call__(self, x):
        self.rows[...] += len(x)
        return x


def nan_where_empty(model, batch):
    each = -losses.log_probs(model(batch.tokens), batch.targets) * batch.mask
    return each.sum() / batch.mask.sum(), {
        "ids": (batch.tokens * batch.mask).sum() / batch.mask.sum()
    }


@losses.mean_over("sequences", together=2)
def of_pairs(model, batch):
    scores = model(batch.tokens).mean((1, 2))
    return jnp.square(scores[::2] - scores[1::2]).mean()


@losses.mean_over("sequences")
def of_dropout(model, batch):
    """The first call's mask, as 0 and 1. Over replicas that drop alike, the mean is 0 or 1 too."""
    kept = model.extra(jnp.ones(16)) / 2 * (model.extra.rngs.count[...] == 1)
    return model(batch.tokens).mean(), {f"kept {n}": 4 * kept[n] for n in range(16)}


class Wide(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.embed = nnx.Embed(97, 512, rngs=rngs)
        self.layers = nnx.List(nnx.Linear(512, 512, rngs=rngs) for _ in range(8))

    def __call__(self, tokens):
        return self.embed.attend(nnx.Sequential(*self.layers)(self.embed(tokens)))


def temporaries(sums_locally):
    given = {"batch_size": 32, "seq_len": 8, "mesh": "data=2,fsdp=4", "microbatch_size": 1}
    job = resolve(given, model=Wide())
    step = job.step(dataclasses.replace(place(job, jax.devices()), sums_locally=sums_locally))
    return step.trace((32, 8), False).lower().compile().memory_analysis().temp_size_in_bytes


def found(model, loss_fn, batch, mesh, microbatch_size):
    given = {"batch_size": 32, "seq_len": 8, "mesh": mesh, "microbatch_size": microbatch_size}
    job = resolve(given, model=model, loss_fn=loss_fn)
    step = job.step(place(job, jax.devices()[: 1 if mesh == "data=1" else 8]))
    arrays = job.model.first_arrays(step.blank.of_module)
    arguments = first_state(arrays, step.blank, job.optimizer, job.frozen), batch, jax.random.key(0)
    function = jax.jit(loss_and_gradients, static_argnums=0)
    text = step.trace((32, 8), False).lower().compile().as_text()
    return jax.device_get(function(step.objective, *arguments)), Program(text).bytes_sent().get(
        "all-reduce", 0
    )


def main():
    ids, mask = random_tokens(32, 9), np.ones((32, 8), np.float32)
    mask[:5], mask[5:, 6:] = 0, 0.5
    batch, results = Batch(ids[:, :-1], ids[:, 1:], mask), {}
    for loss_fn in (nan_where_empty, of_pairs):
        ((loss, outcome), gradients), sent = found(Net(None), loss_fn, batch, "data=8", 2)
        ((exact, whole), expected), _ = found(Net(None), loss_fn, batch, "data=1", 32)
        pairs = (loss, outcome.metrics, gradients), (exact, whole.metrics, expected)
        worst = max(jax.tree.leaves(jax.tree.map(error, *pairs)))
        results[loss_fn.__name__] = [worst, sent]

    model = Net(lambda rngs: nnx.Dropout(0.5, rngs=rngs))
    ((_, outcome), _), sent = found(model, of_dropout, batch, "data=8", 1)
    ((_, alone), _), _ = found(model, of_dropout, batch, "data=1", 8)
    same = all((alone.variables[x] == outcome.variables[x]).all() for x in alone.variables)
    results["dropout"] = [same, sent, sorted({float(x) for x in outcome.metrics.values()})]

    model = Net(lambda rngs: nnx.BatchNorm(16, rngs=rngs))
    pairs = [found(model, None, batch, *layout)[0] for layout in (("data=8", 2), ("data=1", 16))]
    results["batch norm"] = max(jax.tree.leaves(jax.tree.map(error, *pairs)))
    ((_, outcome), _), _ = found(Net(Counter), None, batch, "data=8", 2)
    results["rows"] = int(outcome.variables["extra.rows"])
    results["memory"] = temporaries(True) / temporaries(False)
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
