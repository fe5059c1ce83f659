import collections
import dataclasses
import math
from collections.abc import Sequence

from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, show


def command(
    source: str, /, scan: bool = False, json: bool = False, hints: HintFlags = NO_HINTS
) -> None:
    """Show a checkpoint's layout, config, dtypes, size and step.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        scan: Read every weight too, and report those with NaN or infinite values.
        json: Print one JSON object.
    """
    from bridge._load import checked_weights, open_checkpoint, open_saved, own_modules_run
    from minillm_jax._data.tokenizer import TOKENIZER
    from minillm_jax._storage.saved import Saved

    if run := own_modules_run(source):
        saved, layout, tensors = open_saved(source, hints, None), "jax", None
        has_optimizer = run.record().settings is not None
    else:
        opened = open_checkpoint(source, hints)
        saved, tensors = Saved.of_snapshot(opened.snapshot), opened.tensors
        layout, has_optimizer = opened.layout.name if opened.layout else "jax", opened.has_optimizer
    if scan:
        for weight in (saved.weights if run else checked_weights(saved.weights, None)).values():
            weight.read()
    weights = (tensors or saved.weights).values()
    config = dataclasses.asdict(saved.config) if saved.config else {}
    config.pop("init", None)
    facts = {
        "layout": layout,
        **({"module": saved.differs} if saved.differs else {}),
        "parameters": sum(math.prod(weight.shape) for weight in saved.weights.values()),
        "bytes": sum(weight.nbytes for weight in weights),
        "dtypes": dict(collections.Counter(weight.dtype.name for weight in weights)),
        "step": saved.step,
        "optimizer": has_optimizer,
        "tokenizer": TOKENIZER in saved.companions,
    }
    show(facts | ({"config": config} if json else config), json)


def main(arguments: Sequence[str]) -> None:
    parse(command, "inspect", arguments)
