"""Run by test_factories.py. It watches the bytes on each device while a model is built."""

import collections
import json
from pathlib import Path
from unittest import mock

import jax
import numpy as np
from flax import nnx

from examples.unet import UNet
from minillm_jax import train
from tests.support import config, error, random_tokens

SHAPE = config(vocab_size=8192, d_model=128, n_heads=8, n_kv_heads=8, ffn_dim=8192, n_layers=2)


def bytes_on_the_fullest_device():
    held = collections.Counter()
    for array in jax.live_arrays():
        for device in array.sharding.device_set:
            held[device] += (
                array.nbytes * np.prod(array.sharding.shard_shape(array.shape)) // array.size
            )
    return int(max(held.values(), default=0))


def main():
    peaks, wait = [], jax.block_until_ready

    def watched(arrays):  # Building waits for each operation in turn.
        peaks.append(bytes_on_the_fullest_device())
        return wait(arrays)

    ids = random_tokens(8, 9)
    options = {"batches": lambda _: ids, "steps": 1, "lr": 0, "mesh": "fsdp=8", "seed": 3}
    with mock.patch.object(jax, "block_until_ready", watched):
        built = train(model=lambda rngs: UNet(SHAPE, rngs=rngs), out="run", **options).weights()
    whole = UNet(SHAPE, rngs=nnx.Rngs(3)).weights()
    results = {
        "peak": max(peaks),
        "watched": len(peaks),
        "model": sum(x.nbytes for x in whole.values()),
        "on one": sum(x.addressable_shards[0].data.nbytes for x in built.values()),
        "error": max(error(built[name], whole[name]) for name in whole),
    }
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
