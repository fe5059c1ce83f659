from collections.abc import Sequence
from typing import Annotated, Any

import tyro

from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache
from minillm_jax._errors import InputError, log, require
from minillm_jax._model.config import Precision

DEFAULTS = {"max_new_tokens": 64, "temperature": 1.0, "top_k": 50, "top_p": 1.0}


def command(
    source: str,
    /,
    prompt: Annotated[list[str], tyro.conf.UseAppendAction],
    max_new_tokens: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: tuple[int, ...] = (),
    seed: int = 0,
    chat: bool = False,
    system: str | None = None,
    chat_template: str | None = None,
    tokenizer: str | None = None,
    precision: Precision = "float32",
    module: str | None = None,
    repetition_penalty: float | None = None,
    min_p: float | None = None,
    stop: tuple[str, ...] | None = None,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Continue a prompt, printing the text as it is made.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        prompt: The text to continue. Give it several times for a batch.
        max_new_tokens: The most tokens to add. By default 64.
        temperature: Lower is more predictable; 0 is greedy. By default 1.
        top_k: Draw from this many of the likeliest tokens. 0 sets no limit. By default 50.
        top_p: Draw from the likeliest tokens that together have this probability. By default 1.
        eos_id: Stop at these token ids instead of the model's own.
        seed: Decides the draws.
        chat: Send the prompt as a user's message, through the chat template.
        system: With --chat, a system message to put first.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        tokenizer: A tokenizer.json, its folder or a Hub id, if the checkpoint has none.
        precision: bfloat16 halves the memory that the weights take.
        module: FILE.py:NAME, the module that a run of your own model was trained from.
        repetition_penalty: Above 1, makes the tokens so far less likely. This, --min-p and --stop
            follow the model's generation_config.json by default.
        min_p: Draw only tokens with at least this share of the likeliest one's probability.
        stop: Stop after any of these texts.
    """
    from bridge._load import open_saved
    from minillm_jax._cli._generation_config import read_generation_config
    from minillm_jax._data.oddities import announce_oddities
    from minillm_jax._data.prompts import prompt_ids, stop_ids
    from minillm_jax._data.streaming import Continuation
    from minillm_jax._data.tokenizer import Tokenizer
    from minillm_jax._generate import stream
    from minillm_jax._model.traits import context_len, decoder_config, vocab_size
    from minillm_jax._sampler import Sampler
    from minillm_jax._train.maker import named_module

    require(prompt, "Give --prompt, the text to continue.")
    require(chat or system is None, "--system needs --chat.")
    use_compilation_cache()
    saved = open_saved(source, hints, "bfloat16" if precision == "bfloat16" else "float32")
    home = saved.home(named_module(module, saved.config), source)
    words = Tokenizer.of_model(saved.companions, tokenizer)
    if words is None:
        raise InputError(f"{source} has no tokenizer.json; name one with --tokenizer.")
    words = words.with_chat_template(chat_template)
    announce_oddities(words)
    flags = {"max_new_tokens": max_new_tokens, "temperature": temperature}
    flags |= {"top_k": top_k, "top_p": top_p}
    typed = {name: value for name, value in flags.items() if value is not None}
    use: dict[str, Any] = DEFAULTS | typed
    stated = read_generation_config(saved.companions | words.files, use, set(typed))
    model = saved.fill(home)
    # A module that states no context reads no further back than it learnt to.
    context = None if decoder_config(model) else saved.seq_len
    rows = [prompt_ids(text, words, chat, system) for text in prompt]
    embedded = vocab_size(model, min(max(map(len, rows)), context or context_len(model) or 2**31))
    words.require_embedded((id_ for row in rows for id_ in row), embedded, "The prompt")
    own_stops = stop_ids(words, chat)
    if not eos_id and (outside := [id_ for id_ in own_stops if id_ >= embedded]):
        log.warning(
            "The model cannot stop at %r, since that is token %d and it has only %d; resize its "
            "embedding to the tokenizer's %d.",
            *(words.backend.id_to_token(outside[0]), outside[0], embedded, words.vocab_size),
        )
    sampler = Sampler(
        *(use["temperature"], use["top_k"], use["top_p"]),
        eos_ids=eos_id or tuple(id_ for id_ in own_stops if id_ < embedded),
        valid_vocab=words.vocab_size,
        repetition_penalty=stated.repetition_penalty
        if repetition_penalty is None
        else repetition_penalty,
        min_p=stated.min_p if min_p is None else min_p,
    )
    stops = stated.stops if stop is None else stop
    outputs = [
        Continuation(words, [] if chat else row, "" if chat else text, sampler.eos_ids, stops)
        for row, text in zip(rows, prompt, strict=True)
    ]
    for new, _ in stream(model, rows, use["max_new_tokens"], sampler, seed, precision, 1, context):
        for output, [token] in zip(outputs, new.tolist(), strict=True):
            output.add(token)
        print(outputs[0].take(), end="", flush=True)  # The other rows wait their turn.
        if all(output.has_stopped for output in outputs):
            break
    print("\n---\n".join(output.take(is_last=True) for output in outputs))


def main(arguments: Sequence[str]) -> None:
    parse(command, "generate", arguments)
