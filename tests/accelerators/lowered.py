"""Lowers the trainer's step for a GPU or a TPU, on 8 CPU devices, and writes each program out."""

import dataclasses
import itertools
import math
import sys
from pathlib import Path
from typing import NamedTuple

from flax import nnx

from minillm_jax import Decoder
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train.devices.placement import place
from minillm_jax._train.setup.job import resolve
from tests.accelerators.devices import H100, TPU, pretending
from tests.support import config

TIME = 1152  # No other size in the model is this, and XLA's attention is tiled past 1,024.
DEVICES = {"cuda": H100, "tpu": TPU}
MESHES = ("data=1", "data=8", "fsdp=8", "data=4,tensor=2", "data=2,fsdp=2,tensor=2")


class Case(NamedTuple):
    mesh: str = "data=1"
    precision: str = "mixed"
    packed: bool = False
    window: int | None = None
    dropout: float = 0.0
    head_dim: int = 16
    n_experts: int = 0
    settings: tuple = ()

    @property
    def name(self):
        return "-".join(map(str, [*self[:-1], *itertools.chain(*self.settings)]))


MASKS = list(itertools.product((False, True), (None, 200)))
# Each mesh meets each mask, and each precision meets each mesh and each mask.
CASES = [
    Case(mesh, ("mixed", "bfloat16", "float32")[(row + column) % 3], *mask)
    for row, mesh in enumerate(MESHES)
    for column, mask in enumerate(MASKS)
]
CASES += [
    Case("fsdp=8", packed=True, settings=(("remat", "full"), ("scan_layers", True))),
    Case("data=8", settings=(("remat", "minimal"), ("microbatch_size", 1))),
    Case("data=8", dropout=0.1, window=200),
    Case("data=8", dropout=0.1, settings=(("microbatch_size", 1),)),
    Case(head_dim=256),
    Case(n_experts=4),
    Case("data=2,fsdp=2,tensor=2", packed=True, n_experts=4),
]
TUNED = Case(settings=(("attention_block", 384), ("fused_backward", True)))


def lowered(case, platform):
    shape = config(context_len=TIME, head_dim=case.head_dim, dropout=case.dropout)
    shape = dataclasses.replace(shape, windows=(0, case.window) if case.window else ())
    model = Decoder(shape.replace(n_experts=case.n_experts), rngs=nnx.Rngs(0))
    given = {"batch_size": 16, "mesh": case.mesh, "precision": case.precision}
    job = resolve(given | dict(case.settings), model=model)
    devices = [DEVICES[platform]] * math.prod(MeshShape.parse(case.mesh))
    with pretending(DEVICES[platform]):
        step = job.step(place(job, devices, packed=case.packed)).trace((16, TIME), case.packed)
        return step.lower(lowering_platforms=(platform,)).as_text()


if __name__ == "__main__":
    platform = sys.argv[1]
    for case in CASES + [TUNED] * (platform == "tpu"):
        Path(case.name).write_text(lowered(case, platform))
