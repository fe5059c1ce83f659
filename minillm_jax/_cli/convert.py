import dataclasses
from collections.abc import Sequence
from typing import Literal

from bridge._hints import Hints
from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache
from minillm_jax._errors import CheckFailed, import_extra, log


def command(
    source: str,
    dest: str,
    /,
    to: Literal["jax", "minillm", "pico", "llama"],
    with_optimizer: bool = False,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    tokenizer: str | None = None,
    verify: bool = False,
    force: bool = False,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Move a model, or a run with its optimizer, to another layout.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        dest: Where to write: a file for minillm, a folder for the others.
        to: The layout to write. jax is our own, and llama is Hugging Face's.
        with_optimizer: Carry AdamW's moments, step count and settings too.
        dtype: Cast the weights. By default they stay as stored.
        tokenizer: A tokenizer.json, its folder or a Hub id to send along, if the source has none.
        verify: Then compare what was written with the source, one in Flax and one in PyTorch.
        force: Replace what is at DEST.
    """
    from bridge._load import checked_cast, open_checkpoint
    from bridge._save import convert

    if verify:
        import_extra("torch", "torch", "--verify")
    options = {
        "dtype": dtype,
        "with_optimizer": with_optimizer,
        "tokenizer": tokenizer,
        "force": force,
    }
    convert(source, dest, to, **options, **dataclasses.asdict(hints))  # type: ignore[arg-type]
    log.info("Wrote %s.", dest)
    if not verify:
        return
    from bridge._parity.check import parity
    from bridge._parity.modules import reference_module

    use_compilation_cache()
    original, written = open_checkpoint(source, hints), open_checkpoint(dest, Hints())
    # What was written runs in the framework that it is for. A cast is the one change allowed.
    if to == "jax" and dtype is None:
        report = parity(written.snapshot.astype("float32").to_model(), reference_module(original))
    else:
        model = checked_cast(original.snapshot, dtype).astype("float32").to_model()
        report = parity(model, reference_module(written))
    if not report.ok:
        raise CheckFailed(report.finding)
    print(report.finding)


def main(arguments: Sequence[str]) -> None:
    parse(command, "convert", arguments)
