"""Run by test_sharding.py, since the number of devices is fixed when JAX starts."""

import contextlib
import json
import signal
from pathlib import Path

import numpy as np
import optax
from flax import nnx

from minillm_jax import train
from minillm_jax._model.skeleton import named_arrays
from tests.models import Foreign
from tests.support import metrics, random_tokens


def run(out, mesh="data=2,fsdp=2,tensor=2", **more):
    options = {"optimizer": optax.sgd(0.1, 0.9), "freeze": "norm.*", "steps": 4, "mesh": mesh}
    options["batches"] = lambda step: random_tokens(8, 9, seed=step)
    return named_arrays(train(model=Foreign(nnx.Rngs(0)), out=out, **options | more))


def preempt(event):
    if event.step == 2:
        signal.raise_signal(signal.SIGTERM)


def main():
    run("whole", "data=8")
    split = run("split")
    with contextlib.suppress(SystemExit):
        run("stopped", callbacks=[preempt])
    stopped_at, resumed = len(metrics("stopped")), run("stopped")
    results = {
        "stopped at": stopped_at,
        "same bits": all(np.array_equal(resumed[name], split[name]) for name in split),
        "parts": {
            name: split[name].size // split[name].addressable_shards[0].data.size
            for name in ("embed.embedding", "places", "head.kernel")
        },
    }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
