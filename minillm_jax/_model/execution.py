"""How a forward pass is carried out, as opposed to which function it computes."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike
from jaxtyping import Array

from minillm_jax._errors import require
from minillm_jax._model.config import Precision, Remat
from minillm_jax._sharding import MeshShape, sharding

Kernel = Literal["xla", "cudnn", "splash"]
LANES = 128  # Every block of attention is a multiple of this.

FUSED_SUMS = {
    "xla_disable_hlo_passes": "tree_reduction_rewriter",
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}
"""Options under which a CPU computes a sum in the same loop as its terms, and not from a copy."""
EIGEN_MATMULS = {"xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_REDUCE"}
"""The option under which a CPU multiplies matrices with Eigen. It has no bfloat16 kernels."""


class Tuning(NamedTuple):
    """The attention kernel's own settings."""

    block: int = 0
    """Tokens. 0 leaves it to the kernel."""
    fused_backward: bool = False
    largest_head: int = 128
    """That cuDNN takes on this card."""
    dropout_seed: int | None = None
    """With one, cuDNN may draw dropout, which then follows from its own count of its calls."""


@dataclass(frozen=True)
class Execution:
    precision: Precision = "float32"
    kernel: Kernel = "xla"
    mesh: Mesh | None = None
    remat: Remat = "none"
    """How much of each layer the backward pass computes again instead of keeping."""
    scan: bool = False
    """Compile the repeating pattern of layers once and loop over it, instead of compiling each."""
    shortcuts: bool = False
    """Use our own backward passes. They are faster, but allow only one reverse-mode derivative."""
    tuning: Tuning = Tuning()
    fuses_sums: bool = False
    """Whether it is compiled with `FUSED_SUMS`."""

    def __post_init__(self) -> None:
        require(
            self.precision in get_args(Precision),
            f"precision is {self.precision!r}; choose float32, mixed or bfloat16.",
        )

    @classmethod
    def natural_for(cls, weights: DTypeLike | None) -> "Execution":
        return cls("bfloat16" if weights == jnp.bfloat16 else "float32")

    @property
    def matmul_dtype(self) -> DTypeLike:
        return jnp.float32 if self.precision == "float32" else jnp.bfloat16

    @property
    def residual_dtype(self) -> DTypeLike:
        return jnp.bfloat16 if self.precision == "bfloat16" else jnp.float32

    @property
    def platform(self) -> str:
        return jax.default_backend() if self.mesh is None else self.mesh.devices.flat[0].platform

    @property
    def saves_bytes(self) -> bool:
        """Whether to take the forms that spare a GPU's memory bandwidth, which it waits on."""
        return self.shortcuts and self.platform == "gpu"

    @property
    def batch_shards(self) -> int:
        return 1 if self.mesh is None else MeshShape(**self.mesh.shape).batch_shards

    @property
    def of_the_cache(self) -> "Execution":
        """A CPU would widen a bfloat16 cache whole, and round it again, for every token."""
        return dataclasses.replace(self, precision="float32") if self.platform == "cpu" else self

    def as_default(self) -> contextlib.AbstractContextManager[None]:
        """Keeps float32's precision in the matmuls of layers that are not ours."""
        if self.precision == "float32":
            return jax.default_matmul_precision("highest")
        return contextlib.nullcontext()

    def einsum(
        self, equation: str, left: Array, right: Array, out: DTypeLike | None = None
    ) -> Array:
        """Every matmul of the model. Left to itself, a GPU or TPU would round float32 inputs."""
        return jnp.einsum(
            equation,
            left.astype(self.matmul_dtype),
            right.astype(self.matmul_dtype),
            precision="highest" if self.precision == "float32" else "default",
            preferred_element_type=out or self.matmul_dtype,
        )

    def written_out(self, x: Array) -> Array:
        """A transposed side of a matmul, really moved. XLA would fold that into a slower matmul."""
        # Flat, because a CPU widens a bfloat16 array that still has a transposed layout.
        flat = x.astype(self.matmul_dtype).reshape(-1)
        return jax.lax.optimization_barrier(flat).reshape(x.shape)

    def shard(self, x: Array, *axes: str | None) -> Array:
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, sharding(self.mesh, *axes, shape=x.shape))
