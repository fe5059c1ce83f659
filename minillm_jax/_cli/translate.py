from collections.abc import Sequence

from minillm_jax._base.errors import import_extra, log, require
from minillm_jax._cli._common import parse, use_compilation_cache


def command(
    source: str | None = None,
    /,
    *,
    out: str,
    torch_module: str | None = None,
    inputs: str | None = None,
    tokenizer: str | None = None,
    seed: int = 0,
    force: bool = False,
) -> None:
    """Write the Flax port of a PyTorch model, with its mapping and its weights, and prove it.

    Args:
        source: A folder or a Hub id of any model of transformers, or a checkpoint of mini-llm or
            Pico.
        out: The folder for model.py, mapping.toml and weights/.
        torch_module: FILE.py:NAME, a PyTorch module, or a class or function that makes one, in
            place of SOURCE.
        inputs: An example, as FILE.py:NAME or a .npy or .npz file. A model of transformers, or one
            that takes only ids, needs none.
        tokenizer: A tokenizer.json, its folder or a Hub id to store with the weights, if it is not
            the model's own.
        seed: Decides the random inputs and weights of the check.
        force: Replace a translation that is already there, with any edits to it.
    """
    require(bool(source) != bool(torch_module), "Give either SOURCE or --torch-module.")
    import_extra("torch", "torch", "Translating")
    from bridge._parity.named import Named
    from bridge._translate.pretrained import open_module
    from bridge._translate.translate import destination_for, translate
    from minillm_jax._train.cluster import require_one_host

    require_one_host("translate")
    use_compilation_cache()
    named = Named(seed, torch_module=torch_module, inputs=inputs)
    destination_for(out, force, [*named.files, *filter(None, [source, tokenizer])]).require_free()
    module = open_module(source) if source else named.module()
    translate(module, named.inputs(), out=out, tokenizer=tokenizer, seed=seed, force=force)
    log.info("Wrote %s.", out)


def main(arguments: Sequence[str]) -> None:
    parse(command, "translate", arguments)
