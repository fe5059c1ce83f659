from collections.abc import Sequence
from typing import Any

from minillm_jax._base.errors import CheckFailed, import_extra, log, require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import parse, use_compilation_cache


def command(
    *,
    jax_module: str,
    torch_module: str,
    inputs: str | None = None,
    mapping: str | None = None,
    tolerance: float | None = None,
    out: str | None = None,
    save_partial: str | None = None,
    save_weights: str | None = None,
    seed: int = 0,
    force: bool = False,
) -> None:
    """Find which PyTorch tensor each weight of a JAX port is, and prove it by parity.

    Args:
        jax_module: FILE.py:NAME, an NNX or Equinox module or a pair (apply, params), or a class or
            function that makes one.
        torch_module: FILE.py:NAME, a PyTorch module, or a class or function that makes one.
        inputs: FILE.py:NAME, or a .npy or .npz file. Random ids by default.
        mapping: Fit this saved mapping to the two models and prove it, instead of searching.
        tolerance: Accept outputs that differ by up to this relative L2, and say where they do.
        out: Write the mapping here, as TOML.
        save_partial: If no mapping is found, write the part that was here, to finish by hand.
        save_weights: Write the port with the module's weights here: a .safetensors file, or for an
            NNX module a checkpoint folder.
        seed: Decides the random ids and weights.
        force: Replace a mapping or weights that are already there.
    """
    import_extra("torch", "torch", "Matching weights")
    from flax import nnx

    import bridge
    from bridge._match.file import MAPPING
    from bridge._parity import stored
    from bridge._parity.named import Named
    from bridge._write.outputs import model_output
    from minillm_jax._io.destination import Destination
    from minillm_jax._io.paths import holds, locate
    from minillm_jax._train.cluster import require_one_host

    require_one_host("match")
    use_compilation_cache()
    given = None if mapping is None else bridge.load_mapping(mapping)
    named = Named(seed, jax_module=jax_module, torch_module=torch_module, inputs=inputs)
    port, is_one_file = named.port(), (save_weights or "").endswith(".safetensors")
    reads = named.files + ([mapping] if mapping else [])
    require(
        not save_weights or is_one_file or isinstance(port.model, nnx.Module),
        "Only an NNX module makes a checkpoint folder; end --save-weights in .safetensors.",
    )
    require(
        not (out and save_weights and holds(save_weights, out)),
        "--out must lie outside --save-weights.",
    )
    for path, kind in (
        (out, MAPPING),
        (save_partial, MAPPING),
        (save_weights, stored.WEIGHTS if is_one_file else model_output()),
    ):
        if path is not None:
            Destination(locate(path), kind, force, reads).require_free()
    module = named.module()
    options: dict[str, Any] = {"mapping": given, "tolerance": tolerance, "seed": seed}
    try:
        found = bridge.match(port.model, module, named.inputs(), params=port.params, **options)
    except CheckFailed as failure:
        if save_partial is not None and failure.mapping:
            failure.mapping.save(save_partial, force=force)
            log.info("Wrote %s.", save_partial)
        raise
    echo(found, found.report)
    if out is not None:
        found.save(out, force=force)
        log.info("Wrote %s.", out)
    if save_weights is not None:
        if is_one_file:
            stored.save_weights(
                stored.lazy_weights(found.to_jax(module)), save_weights, force, reads
            )
        else:
            bridge.save(found.to_jax(module), save_weights, "jax", force=force)
        log.info("Wrote %s.", save_weights)


def main(arguments: Sequence[str]) -> None:
    parse(command, "match", arguments)
