from collections.abc import Sequence
from typing import Annotated

import tyro

from minillm_jax._cli._common import NO_HINTS, HintFlags, parse, use_compilation_cache
from minillm_jax._errors import InputError, require
from minillm_jax._model.config import Precision


def command(
    source: str,
    /,
    prompt: Annotated[list[str], tyro.conf.UseAppendAction],
    max_new_tokens: int = 64,
    temperature: float = 1.0,
    top_k: int = 50,
    top_p: float = 1.0,
    eos_id: tuple[int, ...] = (),
    seed: int = 0,
    chat: bool = False,
    system: str | None = None,
    chat_template: str | None = None,
    tokenizer: str | None = None,
    precision: Precision = "float32",
    module: str | None = None,
    hints: HintFlags = NO_HINTS,
) -> None:
    """Continue a prompt, printing the text as it is made.

    Args:
        source: A checkpoint in any layout: a file, a folder, a run or a Hub id.
        prompt: The text to continue. Give it several times for a batch.
        max_new_tokens: The most tokens to add.
        temperature: Lower is more predictable; 0 is greedy.
        top_k: Draw from this many of the likeliest tokens. 0 sets no limit.
        top_p: Draw from the likeliest tokens that together have this probability.
        eos_id: Stop at these token ids instead of the model's own.
        seed: Decides the draws.
        chat: Send the prompt as a user's message, through the chat template.
        system: With --chat, a system message to put first.
        chat_template: A Jinja file to use in place of the tokenizer's chat template.
        tokenizer: A tokenizer.json, its folder or a Hub id, if the checkpoint has none.
        precision: bfloat16 halves the memory that the weights take.
        module: FILE.py:NAME, the module that a run of your own model was trained from.
    """
    from bridge._load import open_saved
    from minillm_jax._data.chat import ChatTemplate
    from minillm_jax._data.tokenizer import Tokenizer
    from minillm_jax._generate import stream
    from minillm_jax._model.traits import decoder_config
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
    if chat:
        opening = [{"role": "system", "content": system}] if system else []
        turns = [[*opening, {"role": "user", "content": text}] for text in prompt]
        rows = [
            words.encode(ChatTemplate(words).render(messages, prompt=True)) for messages in turns
        ]
    else:  # An empty prompt starts a new document.
        rows = [words.bos_ids + words.encode(text) or words.eos_ids[:1] for text in prompt]
    stops = eos_id or tuple(words.eos_ids + (ChatTemplate(words).end_of_turn_ids() if chat else []))
    sampler = Sampler(temperature, top_k, top_p, stops, words.vocab_size)
    model = saved.fill(home)
    # A module that states no context reads no further back than it learnt to.
    context = None if decoder_config(model) else saved.seq_len
    readers = [words.reader([] if chat else row) for row in rows]
    texts = ["" if chat else text for text in prompt]
    for new, _ in stream(model, rows, max_new_tokens, sampler, seed, precision, 1, context):
        for index, [token] in enumerate(new.tolist()):
            texts[index] += "" if token in stops else readers[index](token)
        print(texts[0], end="", flush=True)  # The other rows wait their turn.
        texts[0] = ""
    print("\n---\n".join(texts))


def main(arguments: Sequence[str]) -> None:
    parse(command, "generate", arguments)
