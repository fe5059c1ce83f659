"""One host of a made-up cluster. Its arguments name what is special about it."""

import json
import os
import sys
from unittest import mock

import jax
import numpy as np
from flax import nnx
from jax._src import hardware_utils
from jax._src.clusters import cloud_tpu_cluster, cluster

import minillm_jax
from minillm_jax._ops import tpu
from minillm_jax._train.cluster import is_part_of_a_slice
from minillm_jax._train.devices import autotune
from tests.support import config

if "tpu-vm" in sys.argv:
    cloud_tpu_cluster.running_in_cloud_tpu_vm = cluster.running_in_cloud_tpu_vm = True
    hardware_utils.num_available_tpu_chips_and_device_id = lambda: (4, None)
if "asks-the-server" in sys.argv:
    assert os.environ["GCE_METADATA_IP"].startswith("127.")  # The test's own.
    os.environ.pop("TPU_SKIP_MDS_QUERY", None)  # JAX set it, as it saw no chips.
if "wrong-kernel" in sys.argv:
    right = tpu.attention
    tpu.attention = lambda q, *rest: right(2 * q, *rest)
autotune.free_on_device = lambda: 2**23 if "little-memory" in sys.argv else 2**34

if "started" in sys.argv:
    jax.devices()
with mock.patch.dict(jax.config._value_holders, jax_platforms=mock.Mock(value=None)):
    is_a_part = is_part_of_a_slice()
    minillm_jax.join_hosts()  # As where no platform is named. The devices are CPUs all the same.
found = {"host": jax.process_index(), "hosts": jax.process_count(), "is a part": is_a_part}
if "train" in sys.argv:
    ids = np.ones((64, 129), np.int32)
    minillm_jax.train(
        **{"model": minillm_jax.Decoder(config(n_layers=1), rngs=nnx.Rngs(0)), "out": "run"},
        **{"batches": lambda _: ids, "steps": 1, "mesh": "fsdp=2"},
        **{"precision": "mixed", "attention": "splash"},
    )
    found["cache"] = jax.config.jax_enable_compilation_cache
print("found", json.dumps(found))
