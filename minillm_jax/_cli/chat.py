import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._base.terminal import echo_text, tell
from minillm_jax._base.types import Precision
from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache
from minillm_jax._cli._models import USUAL_SAMPLING, SamplingFlags, open_model

if TYPE_CHECKING:
    from minillm_jax._data.text.tokenizer import Tokenizer

CLEAR, EXIT = "/clear", "/exit"


def command(
    source: str,
    /,
    system: str | None = None,
    max_new_tokens: int = 512,
    chat_template: str | None = None,
    tokenizer: str | None = None,
    precision: Precision = "float32",
    module: str | None = None,
    sampling: SamplingFlags = USUAL_SAMPLING,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Hold a conversation. Each line is a message, and one that ends in a backslash goes on.

    /clear starts again, and /exit or Ctrl-D ends it.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        system: A system message to put first.
        max_new_tokens: The most tokens of an answer.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        tokenizer: A tokenizer.json, its folder or a Hub id, if the checkpoint has none.
        precision: bfloat16 halves the memory that the weights take.
        module: FILE.py:NAME, the module that a run of your own model was trained from.
    """
    from minillm_jax._data.chat.template import ChatTemplate
    from minillm_jax._inference.conversation import KeptCache
    from minillm_jax._model.traits import context_len
    from minillm_jax._train.cluster import require_one_host

    require(max_new_tokens > 0, f"max_new_tokens is {max_new_tokens}; give 1 or more.")
    require_one_host("chat")
    use_compilation_cache()
    opened = open_model(source, hints, precision, module, tokenizer, chat_template)
    ChatTemplate(opened.words)  # A model that has none is refused before anything is typed.
    writer, cache = (
        opened.writer(sampling, max_new_tokens, True),
        KeptCache.of(opened.model, precision),
    )
    context = opened.context_len or context_len(opened.model) or sys.maxsize
    turns: list[dict[str, str]] = []
    for number, message in enumerate(_messages()):
        if message.strip() == CLEAR:
            turns = []
            continue
        try:
            asked = [*turns, {"role": "user", "content": message}]
            turns, ids = _fitting(asked, opened.words, system, context, max_new_tokens)
        except InputError as error:
            if not sys.stdin.isatty():
                raise
            tell(f"error: {error}")
            continue
        answer, seed = "", (sampling.seed + number) % 2**32
        for [output] in writer.stream([ids], seed, chunks=cache.stream if cache else None):
            echo_text(text := output.take())
            answer += text
        echo_text((text := output.take(is_last=True)) + "\n")
        turns.append({"role": "assistant", "content": answer + text})


def _messages() -> Iterator[str]:
    if is_typed := sys.stdin.isatty():
        importlib.import_module("readline")  # Lets `input` edit a line.
    lines: list[str] = []
    with contextlib.suppress(EOFError):
        while (line := input(("... " if lines else "> ") * is_typed)).strip() != EXIT:
            lines.append(
                (line := line.removeprefix("\ufeff").removesuffix("\r")).removesuffix("\\")
            )
            if not line.endswith("\\"):
                yield from filter(str.strip, ["\n".join(lines)])
                lines = []
    yield from filter(str.strip, ["\n".join(lines)])


def _fitting(
    turns: list[dict[str, str]], words: "Tokenizer", system: str | None, context: int, new: int
) -> tuple[list[dict[str, str]], list[int]]:
    """Without the oldest exchanges, if they leave no room for an answer. With their ids."""
    from minillm_jax._data.chat.prompts import conversation_ids

    for start in range(0, len(turns), 2):
        ids = conversation_ids(turns[start:], words, system)
        if len(ids) <= context - min(new, context // 4):
            break
    require(
        len(ids) <= context,
        f"The message takes {len(ids):,} tokens, past the context of {context:,}; shorten it.",
    )
    if start:
        log.warning("The context is full, so the model forgets the %d oldest messages.", start)
    return turns[start:], ids


def main(arguments: Sequence[str]) -> None:
    parse(command, "chat", arguments)
