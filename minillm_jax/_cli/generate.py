from collections.abc import Sequence
from typing import Annotated

import tyro

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._base.terminal import echo_text
from minillm_jax._base.types import Precision
from minillm_jax._cli._common import NO_HINTS, ONE_HOST, HintFlags, HostFlags, on_every_host, parse


@on_every_host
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
    generation_config: bool = True,
    hints: HintFlags = NO_HINTS,
    *,
    host: HostFlags = ONE_HOST,
) -> None:
    """Continue a prompt, printing the text as it is made.

    A setting that no flag gives follows the model's generation_config.json, and then our default.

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
        repetition_penalty: Above 1, makes the tokens so far less likely.
        min_p: Draw only tokens with at least this share of the likeliest one's probability.
        stop: Stop after any of these texts.
        generation_config: --no-generation-config samples by the flags and our defaults alone.
    """
    from bridge._read.load import open_snapshot
    from minillm_jax._cli._generation_config import read_generation
    from minillm_jax._data.chat.prompts import prompt_ids, stop_ids
    from minillm_jax._data.text.detokenize import Continuation
    from minillm_jax._data.text.tokenizer import GENERATION_CONFIG, Tokenizer, sidecar_json
    from minillm_jax._data.text.tokenizer_warnings import warn_about_tokenizer
    from minillm_jax._inference.generate import stream
    from minillm_jax._inference.sampler import Sampler
    from minillm_jax._model.traits import context_len, decoder_config, vocab_size
    from minillm_jax._train.devices.spread import loaded_to_fit
    from minillm_jax._train.setup.factory import named_module

    require(prompt, "Give --prompt, the text to continue.")
    require(chat or system is None, "--system needs --chat.")
    snapshot = open_snapshot(source, hints, "bfloat16" if precision == "bfloat16" else "float32")
    own_module = named_module(module, snapshot)
    words = Tokenizer.of_model(snapshot.sidecars, tokenizer, source, snapshot.vocab_size)
    if words is None:
        raise InputError(f"{source} has no tokenizer.json; name one with --tokenizer.")
    words = words.with_chat_template(chat_template)
    warn_about_tokenizer(words)
    model = loaded_to_fit(snapshot, own_module, source)
    # A module that states no context reads no further back than it learnt to.
    context = None if decoder_config(model) else snapshot.seq_len
    rows = [prompt_ids(text, words, chat, system) for text in prompt]
    embedded = vocab_size(model, min(max(map(len, rows)), context or context_len(model) or 2**31))
    words.require_embedded((id_ for row in rows for id_ in row), embedded, "The prompt")
    own_stops = stop_ids(words, chat)
    if not eos_id and (outside := [id_ for id_ in own_stops if id_ >= embedded]):
        log.warning(
            "The model cannot stop at %r, since that is token %d and it has only %d; resize its "
            "embedding to the tokenizer's %d.",
            words.backend.id_to_token(outside[0]),
            outside[0],
            embedded,
            words.vocab_size,
        )
    flags = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    flags |= {"max_new_tokens": max_new_tokens, "repetition_penalty": repetition_penalty}
    stated = sidecar_json(words.files, GENERATION_CONFIG) if generation_config else {}
    longest, where = max(map(len, rows)), f"The {GENERATION_CONFIG} of {source}"
    use, bans = read_generation(stated, flags | {"stop_strings": stop}, longest, where)
    sampler = Sampler(
        temperature=use.temperature,
        top_k=use.top_k if use.do_sample else 1,
        top_p=use.top_p,
        eos_ids=eos_id or tuple(id_ for id_ in own_stops if id_ < embedded),
        valid_vocab=words.vocab_size,
        repetition_penalty=use.repetition_penalty,
        min_p=use.min_p,
        typical_p=use.typical_p,
        epsilon_cutoff=use.epsilon_cutoff,
        eta_cutoff=use.eta_cutoff,
        bans=bans,
    )
    outputs = [
        Continuation(words, [] if chat else row, "" if chat else text, sampler.eos_ids, use.stops)
        for row, text in zip(rows, prompt, strict=True)
    ]
    for new, _ in stream(
        model, rows, use.new_tokens(longest), sampler, seed, precision, None, context
    ):
        for output, tokens in zip(outputs, new.tolist(), strict=True):
            for token in tokens:
                output.add(token)
        echo_text(outputs[0].take())  # The other rows wait their turn.
        if all(output.has_stopped for output in outputs):
            break
    echo_text("\n---\n".join(output.take(is_last=True) for output in outputs) + "\n")


def main(arguments: Sequence[str]) -> None:
    parse(command, "generate", arguments)
