from collections.abc import Sequence
from typing import Literal

from minillm_jax._base.errors import require
from minillm_jax._cli._common import parse, show


def command(
    files: tuple[str, ...],
    /,
    out: str,
    tokenizer: str | None = None,
    vocab_size: int = 2048,
    text_column: str | None = None,
    chat_template: str | None = None,
    validation_fraction: float | None = None,
    force: bool = False,
    columns: tuple[str, ...] = (),
    shard: str | None = None,
    allow: Literal["held-out"] | None = None,
) -> None:
    """Tokenise files into a store that many runs can read.

    Args:
        files: Text, JSON, CSV, Parquet or Arrow files, also compressed, folders or patterns of
            them, or hf://datasets/OWNER/NAME.
        out: The folder for the store.
        tokenizer: A tokenizer.json, its folder or a Hub id. By default a byte-level BPE is trained.
        vocab_size: The size of the tokenizer to train. The default fits every preset.
        text_column: The field that holds the text, if it is not called text.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        validation_fraction: The share at the end of each source that is held out. By default a
            folder's own validation split, or else 0.02.
        force: Replace what is at --out.
        columns: The data's names for our fields, such as prompt=question completion=answer.
        shard: NUMBER/COUNT, from 0. Write only that part of the store, as one of COUNT jobs.
        allow: held-out trains on files that their names or a card put in another split.
    """
    from minillm_jax._data.read.fields import Columns
    from minillm_jax._data.store.prepare import Preparation, prepare
    from minillm_jax._data.store.prepared import all_prepared
    from minillm_jax._data.store.shards import Shard
    from minillm_jax._data.store.store import open_store
    from minillm_jax._data.store.summary import summary
    from minillm_jax._data.text.tokenizer import Tokenizer
    from minillm_jax._io.paths import locate

    require(files, "Name the files to prepare.")
    require(not all_prepared(files), f"{files[0]} holds tokens already; give it to train as it is.")
    how = Preparation(
        tokenizer=Tokenizer.open(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        columns=Columns.parse(columns, text_column),
        chat_template=chat_template,
        validation_fraction=validation_fraction,
        shard=None if shard is None else Shard.parse(shard),
        trains_on_held_out=bool(allow),
    )
    folder = prepare(how.list_sources(files), locate(out), how, force=force, also_reads=[tokenizer])
    show({"store": str(folder) if shard else out} | summary(open_store(folder)), as_json=False)


def main(arguments: Sequence[str]) -> None:
    parse(command, "prepare", arguments)
