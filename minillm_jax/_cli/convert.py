from collections.abc import Sequence
from typing import Annotated, Literal

import tyro

from bridge._hints import Hints
from minillm_jax._base.errors import CheckFailed, import_extra, log, require
from minillm_jax._base.terminal import echo
from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache

RUN_BY = {"gguf": "llama.cpp", "peft": "peft"}


def command(
    source: str,
    dest: str,
    /,
    to: Annotated[str, tyro.conf.arg(metavar="LAYOUT")],
    with_optimizer: bool = False,
    dtype: Literal["float32", "bfloat16", "float16", "q8_0", "Q8_0"] | None = None,
    tokenizer: str | None = None,
    verify: bool = False,
    mapping: str | None = None,
    module: str | None = None,
    sizes: dict[str, int] | None = None,
    allow: tuple[Literal["changed-code"], ...] = (),
    force: bool = False,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Move a model, or a run with its optimizer, to another layout.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        dest: Where to write: a file for minillm, llama2c and gguf, a folder for the others.
        to: jax (our own), llama (Hugging Face's, in the model's family), gguf (llama.cpp's),
            peft (a LoRA run's adapter), minillm, pico, meta, llama2c, litgpt, transformers4 (as
            llama, with each expert's own optimizer state), FILE.py:NAME of
            a bridge.Layout, or the mapping.toml of a translation, for its original class.
        with_optimizer: Carry the optimizer's state, step count and settings too.
        dtype: Cast the weights. By default they stay as stored. q8_0 is for gguf.
        tokenizer: A tokenizer.json, its folder or a Hub id to send along, if the source has none.
            none leaves the tokenizer out.
        verify: Then compare what was written with the source, one in Flax and one in PyTorch.
        mapping: Convert any safetensors into your own port, by this mapping from `minillm match`.
            DEST is then a .safetensors file, or for an NNX module a checkpoint folder.
        module: FILE.py:NAME, the port for a mapping, or a class or function that makes it.
        sizes: This model's, if they are not the mapping's, such as `head_dim 64`.
        allow: Go back to the original class although the port now computes something else.
        force: Replace what is at DEST.
    """
    import jax

    from bridge._layouts.fitting import unsaid_by
    from bridge._layouts.registry import layout_named
    from bridge._read.load import checked_cast, open_checkpoint
    from bridge._write.save import convert

    if verify:
        from minillm_jax._train.cluster import require_one_host

        import_extra("torch", "torch", "--verify")
        require_one_host("--verify")
    else:  # Orbax starts JAX, which would take a GPU's memory, or wait for a TPU's other hosts.
        jax.config.update("jax_platforms", "cpu")
    if to.endswith(".toml"):
        from bridge._translate.way_back import convert_back

        require(module, "Give the port too, as --module FILE.py:NAME.")
        _refuse_others(
            "A translation's mapping",
            "step",
            hints,
            mapping=mapping,
            sizes=sizes,
            with_optimizer=with_optimizer,
            verify=verify,
        )
        require(str(dtype).lower() != "q8_0", "Only the gguf layout has q8_0.")
        assert module
        convert_back(
            source,
            dest,
            to,
            module,
            hints=hints,
            dtype=dtype,
            tokenizer=tokenizer,
            allows_changes=bool(allow),
            force=force,
        )
        log.info("Wrote %s.", dest)
        return
    require(not allow, "--allow is for the way back from a translation; leave it out.")
    if mapping or module or sizes:
        from bridge._parity.by_mapping import convert_by_mapping

        require(
            mapping and module and to == "jax", "Give --mapping, --module and --to jax together."
        )
        _refuse_others(
            "--mapping",
            "ignore_keys",
            hints,
            dtype=dtype,
            with_optimizer=with_optimizer,
            verify=verify,
        )
        assert mapping and module
        keys = hints.ignore_keys or ()
        convert_by_mapping(
            source,
            dest,
            mapping,
            module,
            sizes=sizes,
            ignore_keys=keys,
            tokenizer=tokenizer,
            force=force,
        )
        log.info("Wrote %s.", dest)
        return
    options = {
        "dtype": dtype,
        "with_optimizer": with_optimizer,
        "tokenizer": tokenizer,
        "force": force,
    }
    require(not (verify and to in RUN_BY), f"--verify cannot run {RUN_BY.get(to)}; leave it out.")
    target = to if to in ("jax", *RUN_BY) else layout_named(to, "--to", "jax, gguf, peft, ")
    others = {name: value for name, value in vars(hints).items() if name != "layout"}
    convert(source, dest, target, source_layout=hints.layout, **options, **others)  # type: ignore[arg-type]
    log.info("Wrote %s.", dest)
    if not verify:
        return
    from bridge._compare.sides.drawn import DEFAULT_LENGTH
    from bridge._parity.check import parity
    from bridge._parity.modules import named_layout, reference_module

    use_compilation_cache()
    original = open_checkpoint(source, hints)
    unsaid = {} if isinstance(target, str) else unsaid_by(target, original.snapshot.config)
    written = open_checkpoint(dest, Hints(layout=target, **unsaid))  # type: ignore[arg-type]
    # What was written runs in the framework that it is for. A cast is the one change allowed.
    if to == "jax" and dtype is None:
        model, theirs = written.snapshot.astype("float32").to_model(), original
    else:
        model, theirs = checked_cast(original.snapshot, dtype).astype("float32").to_model(), written
    length = min(written.snapshot.config.context_len, DEFAULT_LENGTH)
    report = parity(model, reference_module(theirs), seq_len=length, layout=named_layout(theirs))
    if not report.ok:
        raise CheckFailed(report.finding)
    echo(report.finding)


def _refuse_others(subject: str, own: str, hints: Hints, **flags: object) -> None:
    given = [
        x.replace("_", "-") for x, value in (vars(hints) | flags).items() if value and x != own
    ]
    require(not given, f"{subject} takes no --{', --'.join(given)}.")


def main(arguments: Sequence[str]) -> None:
    parse(command, "convert", arguments)
