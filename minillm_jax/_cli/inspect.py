import collections
import dataclasses
import math
from collections.abc import Sequence

from bridge._hints import Hints
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.types import TokenDtype
from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, show

USUAL_SEQ_LEN = 2048


def command(
    source: str | None = None,
    /,
    scan: bool = False,
    json: bool = False,
    data: tuple[str, ...] = (),
    tokenizer: str | None = None,
    text_column: str | None = None,
    columns: tuple[str, ...] = (),
    chat_template: str | None = None,
    seq_len: int | None = None,
    sequences: int | None = None,
    token_dtype: TokenDtype | None = None,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Show a checkpoint's layout, config, dtypes, size and step, or data as a model will see it.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id. With --data, it
            gives the tokenizer and the context.
        scan: Read every weight too, and report those with NaN or infinite values.
        json: Print one JSON object.
        data: Whatever train takes. Its counts and lengths are shown, and a few sequences.
        tokenizer: A tokenizer.json, its folder or a Hub id. Without any, one is trained.
        text_column: The field that holds the text, if it is not called text.
        columns: The data's names for our fields, such as prompt=question completion=answer.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        seq_len: Tokens per sequence. By default the model's context, up to 2,048.
        sequences: How many to show. By default 3.
        token_dtype: The width of the ids in a .bin file with no header, if they leave it open.
    """
    if not data:
        for_data = (tokenizer, text_column, columns or None, chat_template, seq_len, sequences)
        require(set(for_data) == {None}, "The flags for tokenising and sequences need --data.")
        if source is None:
            raise InputError("Name a checkpoint, or give --data.")
        return _inspect_checkpoint(source, scan, json, hints)
    from minillm_jax._cli._inspect_data import inspect_data
    from minillm_jax._data.read.fields import Columns
    from minillm_jax._data.store.prepare import Preparation
    from minillm_jax._data.text.tokenizer import Tokenizer

    require(not scan, "--scan reads a checkpoint's weights, so it cannot go with --data.")
    require(seq_len is None or seq_len > 0, f"seq_len is {seq_len}; give 1 or more.")
    require((sequences or 0) >= 0, f"sequences is {sequences}; give 0 or more.")
    sidecars, config, length = {}, None, USUAL_SEQ_LEN
    if source:
        from bridge._read.load import open_snapshot

        snapshot = open_snapshot(source, hints, None)
        sidecars, config = snapshot.sidecars, snapshot.config
        length = snapshot.seq_len or min(config.context_len if config else length, length)
    how = Preparation(
        tokenizer=Tokenizer.of_model(sidecars, tokenizer, source),
        vocab_size=None if source else 2048,
        columns=Columns.parse(columns, text_column),
        chat_template=chat_template,
    )
    count, rows = 3 if sequences is None else sequences, config.vocab_size if config else None
    return inspect_data(data, how, rows, seq_len or length, count, json, token_dtype)


def _inspect_checkpoint(source: str, scan: bool, json: bool, hints: Hints) -> None:
    from bridge._read.load import checked_weights, open_checkpoint, open_snapshot, own_modules_run
    from minillm_jax._data.text.tokenizer import TOKENIZER
    from minillm_jax._model.config import ModelConfig

    if run := own_modules_run(source):
        snapshot, layout, tensors = open_snapshot(source, hints, None), "jax", None
        has_optimizer = run.record().settings is not None
    else:
        opened = open_checkpoint(source, hints)
        snapshot, tensors = opened.snapshot, opened.tensors
        layout, has_optimizer = opened.layout.name if opened.layout else "jax", opened.has_optimizer
    if scan:
        for weight in (
            snapshot.weights if run else checked_weights(snapshot.weights, None)
        ).values():
            weight.read()
    weights = (tensors or snapshot.weights).values()
    config = dataclasses.asdict(snapshot.config) if snapshot.config else {}
    config.pop("init", None)
    facts = {
        "layout": layout,
        **({"module": snapshot.differs} if snapshot.differs else {}),
        "parameters": sum(math.prod(weight.shape) for weight in snapshot.weights.values()),
        "bytes": sum(weight.nbytes for weight in weights),
        "dtypes": dict(collections.Counter(weight.dtype.name for weight in weights)),
        "step": snapshot.step,
        "optimizer": has_optimizer,
        "tokenizer": TOKENIZER in snapshot.sidecars,
    }
    options = dataclasses.fields(ModelConfig)[list(ModelConfig.__annotations__).index("windows") :]
    unused = {one.name for one in options if config.get(one.name) == one.default}
    in_use = {name: value for name, value in config.items() if name not in unused}
    show(facts | ({"config": config} if json else in_use), json)


def main(arguments: Sequence[str]) -> None:
    parse(command, "inspect", arguments)
