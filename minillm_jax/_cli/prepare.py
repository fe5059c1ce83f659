from collections.abc import Sequence

from minillm_jax._cli._common import parse, show
from minillm_jax._errors import require


def command(
    files: tuple[str, ...],
    /,
    out: str,
    tokenizer: str | None = None,
    vocab_size: int = 2048,
    text_column: str | None = None,
    chat_template: str | None = None,
    validation_fraction: float = 0.02,
    force: bool = False,
) -> None:
    """Tokenise files into a store that training maps into memory.

    Args:
        files: Text, JSON Lines (also gzipped) or Parquet files, or folders of them.
        out: The folder for the store.
        tokenizer: A tokenizer.json, its folder or a Hub id. By default a byte-level BPE is trained.
        vocab_size: The size of the tokenizer to train. The default fits every preset.
        text_column: The field that holds the text, if it is not called text.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        validation_fraction: The share at the end of the data that is held out.
        force: Replace what is at --out.
    """
    from minillm_jax._data.prepare import Preparation, open_prepared, prepare
    from minillm_jax._data.tokenizer import Tokenizer
    from minillm_jax._files import locate

    require(files, "Name the files to prepare.")
    require(
        not open_prepared(files), f"{files[0]} holds tokens already; give it to train as it is."
    )
    how = Preparation(
        tokenizer=Tokenizer.open(tokenizer) if tokenizer else None,
        vocab_size=vocab_size,
        text_column=text_column,
        chat_template=chat_template,
        validation_fraction=validation_fraction,
    )
    prepare(files, locate(out), how, force=force, also_reads=[tokenizer])
    store = open_prepared([out])
    assert store is not None
    summary = {
        "store": out,
        "kind": store.train.kind,
        "train_tokens": len(store.train.tokens),
        "validation_tokens": len(store.validation.tokens) if store.validation else 0,
        "vocab_size": store.tokenizer and store.tokenizer.vocab_size,
    }
    show(summary, as_json=False)


def main(arguments: Sequence[str]) -> None:
    parse(command, "prepare", arguments)
