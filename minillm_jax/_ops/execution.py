"""How a forward pass is carried out, as opposed to which function it computes."""

import contextlib
import dataclasses
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike
from jaxtyping import Array

from minillm_jax._base.errors import require
from minillm_jax._base.types import Precision, Remat, Shape
from minillm_jax._ops.sharding import MeshShape, sharding

Kernel = Literal["xla", "cpu", "cudnn", "splash"]
AUTOCAST = "BF16_BF16_F32"
LANES = 128  # Every block of attention is a multiple of this.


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
    """The attention kernel."""
    mesh: Mesh | None = None
    remat: Remat = "none"
    """How much of each layer the backward pass computes again instead of keeping."""
    scan: bool = False
    """Compile the repeating pattern of layers once and loop over it, instead of compiling each."""
    custom_vjp: bool = False
    """Use our own backward passes. They are faster, but allow only one reverse-mode derivative."""
    tuning: Tuning = Tuning()
    forms: Literal["xla", "cpu", "gpu"] = "xla"
    """Which device's fast forms the other operations take."""
    microbatches: int = 1
    """How many parts a step's batch is cut into. Their gradients are accumulated."""
    sums_locally: bool = False
    """Each replica along `data` takes its rows apart from the others', and then sends its sum."""
    is_replica: bool = False
    """Inside that, where a batch is one replica's rows."""
    why_this_kernel: str = dataclasses.field(default="", compare=False)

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
    def mesh_shape(self) -> MeshShape:
        return MeshShape() if self.mesh is None else MeshShape(**self.mesh.shape)

    @property
    def batch_shards(self) -> int:
        return self.mesh_shape.fsdp if self.is_replica else self.mesh_shape.batch_shards

    def unrolled(self) -> "Execution":
        """Without scan or remat, through which Python could fill no cache and keep no record."""
        return dataclasses.replace(self, scan=False, remat="none")

    def without_kernel(self, why: str) -> "Execution":
        tuning = self.tuning if self.kernel == "xla" else Tuning()
        return dataclasses.replace(self, kernel="xla", tuning=tuning, why_this_kernel=why)

    def as_default(self) -> contextlib.AbstractContextManager[None]:
        """Brings the precision to the matmuls of layers that are not ours."""
        # A TPU rounds like this by default, and its Pallas kernels take no named algorithm.
        rounded = "default" if self.platform == "tpu" else AUTOCAST
        return jax.default_matmul_precision("highest" if self.precision == "float32" else rounded)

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

    def sharding(self, shape: Shape, *axes: str | None) -> NamedSharding:
        assert self.mesh is not None
        own = ("batch of a replica" if self.is_replica and x == "batch" else x for x in axes)
        return sharding(self.mesh, *own, shape=shape)

    def shard(self, x: Array, *axes: str | None) -> Array:
        if self.mesh is None:
            return x
        return jax.lax.with_sharding_constraint(x, self.sharding(x.shape, *axes))

    def as_residual(self, x: Array) -> Array:
        """In the residual stream's dtype, and sharded by the batch."""
        return self.shard(x.astype(self.residual_dtype), "batch")
