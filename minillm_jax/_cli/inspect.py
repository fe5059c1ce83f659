import collections
import dataclasses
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
    from bridge._load import checked_cast, open_checkpoint
    from minillm_jax._data.tokenizer import TOKENIZER
    from minillm_jax._model.weights import count_parameters

    opened = open_checkpoint(source, hints)
    snapshot, weights = opened.snapshot, (opened.tensors or opened.snapshot.weights).values()
    if scan:
        for weight in checked_cast(snapshot, None).weights.values():
            weight.read()
    config = dataclasses.asdict(snapshot.config)
    del config["init"]
    facts = {
        "layout": opened.layout.name if opened.layout else "jax",
        "parameters": count_parameters(snapshot.config),
        "bytes": sum(weight.nbytes for weight in weights),
        "dtypes": dict(collections.Counter(weight.dtype.name for weight in weights)),
        "step": snapshot.step,
        "optimizer": opened.has_optimizer,
        "tokenizer": TOKENIZER in snapshot.companions,
    }
    show(facts | ({"config": config} if json else config), json)


def main(arguments: Sequence[str]) -> None:
    parse(command, "inspect", arguments)
