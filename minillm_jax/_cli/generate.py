import json
from collections.abc import Sequence
from typing import Annotated

import tyro

from minillm_jax._base.errors import require
from minillm_jax._base.progress import progress
from minillm_jax._base.terminal import echo_text
from minillm_jax._base.types import Precision
from minillm_jax._cli._common import NO_HINTS, ONE_HOST, HintFlags, HostFlags, on_every_host, parse
from minillm_jax._cli._models import USUAL_SAMPLING, SamplingFlags, open_model


@on_every_host
def command(
    source: str,
    /,
    prompt: Annotated[tuple[str, ...], tyro.conf.UseAppendAction] = (),
    prompts: str | None = None,
    max_new_tokens: int | None = None,
    chat: bool = False,
    system: str | None = None,
    chat_template: str | None = None,
    tokenizer: str | None = None,
    precision: Precision = "float32",
    module: str | None = None,
    sampling: SamplingFlags = USUAL_SAMPLING,
    hints: HintFlags = NO_HINTS,
    *,
    host: HostFlags = ONE_HOST,
) -> None:
    """Continue a prompt, printing the text as it is made, or a file of them, printing JSON Lines.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        prompt: The text to continue. Give it several times for a batch.
        prompts: A text file with a prompt on each line, or a table with `prompt` or `messages`.
        max_new_tokens: The most tokens to add. By default 64.
        chat: Send the prompt as a user's message, through the chat template.
        system: With --chat, a system message to put first.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        tokenizer: A tokenizer.json, its folder or a Hub id, if the checkpoint has none.
        precision: bfloat16 halves the memory that the weights take.
        module: FILE.py:NAME, the module that a run of your own model was trained from.
    """
    from minillm_jax._data.chat.prompt_files import read_prompts
    from minillm_jax._data.chat.prompts import prompt_ids

    require(
        bool(prompt) != bool(prompts), "Give --prompt, the text to continue, or --prompts, a file."
    )
    require(chat or system is None, "--system needs --chat.")
    require(0 <= sampling.seed < 2**32, f"seed is {sampling.seed}; choose one from 0 to 2**32 - 1.")
    opened = open_model(source, hints, precision, module, tokenizer, chat_template)
    if prompts:
        records, rows, (chat, *_) = zip(
            *read_prompts(prompts, opened.words, chat, system), strict=True
        )
        writer = opened.writer(sampling, max_new_tokens, chat)
        with progress("Generating", len(rows)) as advance:
            for record, new in zip(
                records, writer.in_batches(rows, sampling.seed, not chat), strict=True
            ):
                added = {"generated": new.take(is_last=True), "stopped": new.has_stopped}
                print(json.dumps(record | added, default=str), flush=True)
                advance(1)
        return
    ids = [prompt_ids(text, opened.words, chat, system) for text in prompt]
    writer = opened.writer(sampling, max_new_tokens, chat)
    for outputs in writer.stream(ids, sampling.seed, None if chat else prompt):
        echo_text(outputs[0].take())  # The other rows wait their turn.
    echo_text("\n---\n".join(output.take(is_last=True) for output in outputs) + "\n")


def main(arguments: Sequence[str]) -> None:
    parse(command, "generate", arguments)
