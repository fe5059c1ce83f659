"""How a step is laid out on the devices at hand: mesh, microbatches, precision and kernel."""

from collections.abc import Sequence

import jax

from minillm_jax._errors import require
from minillm_jax._model.attention import choose_kernel
from minillm_jax._model.config import ModelConfig, Precision, Remat
from minillm_jax._model.execution import Execution
from minillm_jax._model.weights import count_parameters
from minillm_jax._sharding import MeshShape, choose_mesh, divisors, make_mesh
from minillm_jax._train.resolve import Resolved
from minillm_jax._train.step import StepPlan

LARGE_MODEL = 300_000_000  # Parameters. With gradients and AdamW, a third of the smallest TPU.
BYTES_PER_PARAMETER = 20  # Weights, two moments, the gradient and its running sum.
CPU_MICROBATCH_VALUES = 2**19  # Of the residual stream. More than this falls out of the cache.


def place(
    resolved: Resolved, devices: Sequence[jax.Device], *, packed: bool = False
) -> tuple[StepPlan, str]:
    """The plan of the step, and why its attention kernel was chosen."""
    settings, config, device = resolved.settings, resolved.config, devices[0]
    large = count_parameters(config) > LARGE_MODEL
    shape = choose_mesh(settings.mesh, len(devices), config, settings.batch_size, large=large)
    rows = settings.batch_size // shape.batch_shards
    microbatch, remat = settings.microbatch_size, settings.remat
    if microbatch is None or remat is None:
        room = _sequences_that_fit(config, resolved.seq_len, shape, device)
        remat = remat or ("full" if room < 1 and device.platform != "cpu" else "none")
        microbatch = microbatch or max(size for size in divisors(rows) if size <= max(room, 1))
    require(
        rows % microbatch == 0,
        f"--microbatch-size {microbatch} does not divide the {rows} sequences that each device "
        f"gets of a step; choose one of {divisors(rows)}.",
    )
    precision = settings.precision or default_precision(device)
    kernel, reason = choose_kernel(device, config, precision, packed=packed)
    scan = device.platform == "tpu" if settings.scan_layers is None else settings.scan_layers
    run = Execution(precision, kernel, make_mesh(shape, devices), remat, scan)
    plan = StepPlan(
        config, resolved.recipe, run, rows // microbatch, settings.seed, settings.deterministic
    )
    return plan, reason


def default_precision(device: jax.Device) -> Precision:
    return "float32" if device.platform == "cpu" else "mixed"


def chosen(plan: StepPlan, batch_size: int) -> dict[str, str | int | bool | Remat]:
    """The settings that give this plan again."""
    assert plan.run.mesh is not None
    shape = MeshShape(**plan.run.mesh.shape)
    return {
        "precision": plan.run.precision,
        "mesh": str(shape),
        "microbatch_size": batch_size // shape.batch_shards // plan.microbatches,
        "remat": plan.run.remat,
        "scan_layers": plan.run.scan,
    }


def _sequences_that_fit(
    config: ModelConfig, seq_len: int, shape: MeshShape, device: jax.Device
) -> float:
    """A cautious guess, without rematerialisation. `minillm plan` asks the compiler instead."""
    if device.platform == "cpu":
        return CPU_MICROBATCH_VALUES / (seq_len * config.d_model)
    memory = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 2**34)
    state = BYTES_PER_PARAMETER * count_parameters(config) / (shape.fsdp * shape.tensor)
    per_token = config.n_layers * (40 * config.d_model + 12 * config.ffn_dim / shape.tensor)
    return (0.75 * memory - state) / (per_token * seq_len)
