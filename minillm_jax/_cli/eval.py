import math
import tempfile
from collections.abc import Mapping, Sequence

from minillm_jax._base.errors import CheckFailed, log, require, some_of
from minillm_jax._base.types import Precision, TokenDtype
from minillm_jax._cli._common import (
    NO_HINTS,
    ONE_HOST,
    HintFlags,
    HostFlags,
    on_every_host,
    parse,
    show,
)
from minillm_jax._cli._models import open_model
from minillm_jax._data.store.token_width import Width


@on_every_host
def command(
    source: str,
    /,
    data: tuple[str, ...] = (),
    tasks: tuple[str, ...] = (),
    limit: int | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    system: str | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    precision: Precision = "float32",
    tokenizer: str | None = None,
    text_column: str | None = None,
    chat_template: str | None = None,
    json: bool = False,
    module: str | None = None,
    columns: tuple[str, ...] = (),
    token_dtype: TokenDtype | None = None,
    separate_documents: bool | None = None,
    hints: HintFlags = NO_HINTS,
    *,
    host: HostFlags = ONE_HOST,
) -> None:
    """Score a model on data, by its loss, perplexity and bits per byte, or on benchmarks.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        data: Files are scored whole. Of a store or a data set, the validation split is scored.
        tasks: In place of --data, lm-evaluation-harness's tasks or groups, or files of your own.
        limit: Score only the first so many examples of each task.
        num_fewshot: Solved examples to put before each. By default as the task says.
        chat: Put the tasks to the model through its chat template.
        system: An instruction to put before each of a task's prompts.
        seq_len: Tokens read at a time. The model's context by default, and for data up to 2,048.
        batch_size: Sequences scored at once. By default about 4,096 tokens a device.
        precision: The precision of the forward pass.
        tokenizer: A tokenizer.json, its folder or a Hub id, if the checkpoint has none.
        text_column: The field that holds the text, if it is not called text.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        json: Print one JSON object.
        module: FILE.py:NAME, the module that a run of your own model was trained from.
        columns: The data's names for our fields, such as prompt=question completion=answer.
        token_dtype: The width of the ids in a .bin file with no header, if they leave it open.
        separate_documents: Keep documents from attending to each other. By default as the run did.
    """
    require(bool(data) != bool(tasks), "Give --data, the files or the store to score, or --tasks.")
    of_tasks = {"limit": limit, "num-fewshot": num_fewshot, "chat": chat or None, "system": system}
    of_data = {"batch-size": batch_size, "text-column": text_column, "columns": columns or None}
    of_data |= {"token-dtype": token_dtype, "separate-documents": separate_documents}
    for flag, value in (of_data if tasks else of_tasks).items():
        require(value is None, f"--{flag} needs --{'data' if tasks else 'tasks'}.")
    if tasks:
        from minillm_jax._inference.tasks import Tasks

        loaded = Tasks(tasks, limit, num_fewshot, chat, system)
        opened = open_model(source, hints, precision, module, tokenizer, chat_template, True)
        return _show_scores(loaded.score(opened.harnessed(seq_len)), json)

    from bridge._read.load import open_snapshot
    from minillm_jax._checkpoint.run_folder import RunFolder
    from minillm_jax._data.batches.sequences import document_end
    from minillm_jax._data.read.fields import Columns
    from minillm_jax._data.read.listing import Lister
    from minillm_jax._data.read.records import MASKED
    from minillm_jax._data.store.prepare import Preparation, prepare
    from minillm_jax._data.store.prepared import all_prepared
    from minillm_jax._data.store.store import open_store
    from minillm_jax._data.text.tokenizer import Tokenizer
    from minillm_jax._io.paths import locate
    from minillm_jax._model.traits import vocab_size
    from minillm_jax._train.evaluate import evaluate
    from minillm_jax._train.setup.factory import named_module
    from minillm_jax._train.trainee import Trainee

    snapshot = open_snapshot(source, hints, "float32")
    model = Trainee(
        snapshot.module_for(named_module(module, snapshot), source),
        snapshot.config,
        snapshot.arrays,
    )
    if seq_len is None and model.decoder_config is None:
        seq_len = snapshot.seq_len
    seq_len = model.sequence_length(seq_len)
    words = Tokenizer.of_model(snapshot.sidecars, tokenizer, source, snapshot.vocab_size)
    with tempfile.TemporaryDirectory() as scratch:
        rows, fields = vocab_size(model.module, seq_len), Columns.parse(columns, text_column)
        stores = all_prepared(data, width=Width(rows, token_dtype))
        for name, store in zip(data, stores, strict=False):
            require(
                store.validation or not store.header,
                f"{name} has no validation split; give the files themselves.",
            )
        if stores and fields != Columns():
            log.warning("The data is tokens already, so columns can have no effect.")
        if not stores:
            how = Preparation(
                tokenizer=words, columns=fields, chat_template=chat_template, validation_fraction=0
            )
            sources = Lister(fields).sources(data, "scoring")
            stores = [open_store(prepare(sources, locate(scratch) / "tokens", how))]
        for store in stores:
            store.require_tokenizer(words, snapshot.sidecars, is_trained=True)
            store.require_fits(rows, words, chat_template, some_of(data))
        if separate_documents is None and snapshot.run and stores[0].train.kind not in MASKED:
            separate_documents = (RunFolder(snapshot.run).record().settings or {}).get(
                "separate_documents"
            )
        eos = document_end(stores, words, model.can_pack) if separate_documents else None
        figures = evaluate(model, stores, some_of(data), seq_len, batch_size, precision, eos)
    if not all(map(math.isfinite, figures.values())):
        raise CheckFailed(
            f"The score is not finite ({figures}); check the weights with `minillm inspect`."
        )
    return show(figures, json)


def _show_scores(scores: Mapping[str, Mapping[str, float]], as_json: bool) -> None:
    if as_json:
        return show(scores, as_json)
    lines = {}
    for task, metrics in scores.items():
        for name in (name for name in metrics if "_stderr" not in name):
            metric, comma, answers_filter = name.partition(",")
            error = metrics.get(f"{metric}_stderr{comma}{answers_filter}")
            lines[f"{task}/{name}"] = f"{metrics[name]:.4f}" + (
                "" if error is None else f" +- {error:.4f}"
            )
    return show(lines or {"scores": None}, as_json)


def main(arguments: Sequence[str]) -> None:
    parse(command, "eval", arguments)
