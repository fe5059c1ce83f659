"""Generated conversations and tokenizers, here and in transformers."""

import itertools
import json
import random
import re
from pathlib import Path

import pytest
import tokenizers

import bridge
from minillm_jax._data.chat.template import ChatTemplate
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._data.text.tokenizer_warnings import SAMPLES
from tests.data.templates import END, SPECIAL, START, TEMPLATES
from tests.data.words import CHATML, answer, call, save_byte_tokenizer, save_tokenizer, user
from tests.support import TEXT, config, sharp_model

transformers = pytest.importorskip("transformers")

WORDS = ["yes", "assistant", "user", " ", "\n", "\n\n", "日本", "é", '"', "{{ x }}", "1", "final:"]
TOOL = {"type": "function", "function": {"name": "look", "description": "<é>"}}


def theirs():
    return transformers.AutoTokenizer.from_pretrained("bytes")


def conversation(draw):
    def text():
        return "".join(draw.choices(WORDS, k=draw.randrange(4))) + draw.choice(["a", "b ", ""])

    turns, has_tools = (
        [{"role": "system", "content": text()}] * draw.randrange(2),
        draw.random() < 0.5,
    )
    for _ in range(draw.randrange(1, 5)):
        turns.append(user(text()))
        for _ in range(has_tools * draw.randrange(3)):
            turns.append(call({"x": text(), "n": 1}, draw.choice(["look", "f"])))
            turns += [{"role": "tool", "content": text()} for _ in range(draw.randrange(1, 3))]
        more = draw.choice([{}, {}, {"weight": 0}, {"reasoning": text()}, {"thinking": text()}])
        turns.append(answer(text(), **more))
    return {
        "messages": turns + [user(text())] * (draw.random() < 0.2),
        "tools": [TOOL] if has_tools else None,
    }


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_are_transformers_and_the_mask_is_the_answers(name, prepared):
    plain = re.sub(f"[{START}{END}]", "", TEMPLATES[name])
    save_byte_tokenizer(SPECIAL, bos="<s>", chat_template=plain)
    draw, reference = random.Random(name), theirs()
    rows = [conversation(draw) for _ in range(60)]
    split = prepared(rows).store.train
    bounds = split.bounds[:].tolist()
    for row, start, end in zip(rows, bounds, bounds[1:], strict=False):
        turns, tools = row["messages"], row["tools"]
        ids = reference.apply_chat_template(turns, tools=tools)["input_ids"]
        assert split.tokens[start:end].tolist() == ids
        marked = reference.apply_chat_template(
            turns, tools=tools, chat_template=TEMPLATES[name], tokenize=False
        )
        weights = iter(turn.get("weight", 1) for turn in turns if turn["role"] == "assistant")
        expected = []
        for at, text in enumerate(re.split(f"[{START}{END}]", marked)):
            length = len(reference.encode(text, add_special_tokens=False))
            expected += [at % 2 and next(weights)] * length
        assert split.mask[start:end].tolist() == expected, marked


def test_a_conversation_is_rendered_equally_often_at_any_length(prepared, monkeypatch):
    rounds, rendered = ChatTemplate.rounds, []

    def counted(self, messages, *more):
        rendered[-1] += len(messages)
        return rounds(self, messages, *more)

    monkeypatch.setattr(ChatTemplate, "rounds", counted)
    for length in (20, 200):
        rendered.append(0)
        prepared([{"messages": [user("a"), call("{}"), answer("b")] * length}])
    assert 8 < rendered[1] / rendered[0] <= 10


def test_a_template_that_takes_parts_or_a_string_of_arguments_gets_them(prepared):
    template = CHATML.replace("arguments | tojson", "arguments + '.'").replace(
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text') | join('+') }}",
    )
    save_byte_tokenizer(chat_template=template)
    turns = [user([{"type": "text", "text": x} for x in "ab"]), call('{"x":1}')]
    made = prepared([{"messages": turns}])
    assert made.text == theirs().apply_chat_template(turns, tokenize=False)
    assert "a+b" in made.text and not made.notices


def test_named_templates_are_used_and_exported(prepared, minillm):
    named = {"default": CHATML, "tool_use": f"With tools. {CHATML}"}
    save_byte_tokenizer(chat_template=[{"name": x, "template": named[x]} for x in named])
    theirs().save_pretrained("bytes")
    assert Path("bytes/additional_chat_templates/tool_use.jinja").exists()
    turns = [user("a"), answer("b")]
    for tools in (None, [], [TOOL]):
        expected = theirs().apply_chat_template(turns, tools=tools, tokenize=False)
        assert prepared([{"messages": turns, "tools": tools}]).text == expected
    bridge.save(sharp_model(config(vocab_size=259)), "model", tokenizer="bytes")
    minillm("convert model export --to llama")
    assert transformers.AutoTokenizer.from_pretrained("export").chat_template == named


@pytest.mark.parametrize(
    "stated",
    [
        {"added_tokens_decoder": {"257": {"content": "<a>", "special": True, "lstrip": True}}},
        {"added_tokens_decoder": {"256": {"content": "<|endoftext|>", "rstrip": True}}},
        {"added_tokens_decoder": {"300": {"content": "<b>"}, "299": {"content": "<a>"}}},
        {"additional_special_tokens": ["<a>", "<b>"], "pad_token": "<pad>"},
        {"extra_special_tokens": {"image_token": "<b>"}, "bos_token": "<a>"},
    ],
)
def test_tokens_that_only_the_config_lists_get_transformers_ids(stated):
    save_byte_tokenizer((), **stated)
    text = "x <a> <b><pad><|endoftext|> y"
    assert Tokenizer.open("bytes").encode(text) == theirs().encode(text, add_special_tokens=False)


@pytest.mark.parametrize(
    ("name", "style"),
    [
        *itertools.product(("TokenizersBackend", "GPT2Tokenizer"), ("bytes", "digits")),
        *itertools.product(("Qwen2Tokenizer", "GPTNeoXTokenizerFast"), ["bytes"]),
        *itertools.product(["LlamaTokenizerFast"], ("bytes", "prefix", "metaspace")),
        *itertools.product(["GemmaTokenizer"], ("prefix", "spaces")),
    ],
)
def test_a_class_gets_a_notice_just_when_transformers_gives_other_ids(name, style, prepared):
    made = Tokenizer.train([TEXT, *SAMPLES * 99], 600).backend
    splitters, normalizers = tokenizers.pre_tokenizers, tokenizers.normalizers
    if style == "digits":
        made.pre_tokenizer = splitters.Sequence([splitters.Digits(True), made.pre_tokenizer])
    elif style != "bytes":
        made = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
        steps = [normalizers.Prepend("▁")] * (style == "prefix") + [normalizers.Replace(" ", "▁")]
        if style == "metaspace":
            made.pre_tokenizer = splitters.Metaspace(prepend_scheme="first", split=False)
        else:
            made.normalizer = normalizers.Sequence(steps)
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=99, special_tokens=["<unk>"])
        made.train_from_iterator(SAMPLES, trainer)
    save_tokenizer(made, tokenizer_class=name)
    encode = theirs().encode
    differs = any(encode(x, add_special_tokens=False) != made.encode(x).ids for x in SAMPLES)
    assert ("tokenizer_class" in prepared([{"text": "a"}]).notices) == differs


@pytest.mark.parametrize(
    "stated",
    [{"repetition_penalty": 1.7}, {"repetition_penalty": 0.7}, {"stop_strings": ["q", "zz"]}],
)
@pytest.mark.slow
def test_greedy_text_follows_the_generation_config(stated, minillm):
    letters = tokenizers.Tokenizer(tokenizers.models.BPE({chr(97 + i): i for i in range(26)}, []))
    letters.decoder = tokenizers.decoders.Fuse()
    letters.add_special_tokens(["<|endoftext|>"])
    save_tokenizer(letters)
    bridge.save(sharp_model(config(vocab_size=27)), "model", "llama", tokenizer="bytes")
    line = "generate model --temperature 0 --max-new-tokens 30 --prompt abc --prompt hello"
    plain = minillm(line).out
    if "stop_strings" in stated:
        stated = {"stop_strings": [plain[2:4] + "!", plain[9:11], plain[-12:-10]]}
    Path("model/generation_config.json").write_text(json.dumps(stated | {"eos_token_id": 26}))
    module, words = transformers.AutoModelForCausalLM.from_pretrained("model"), theirs()
    expected = [
        module.generate(**words(text, return_tensors="pt"), max_new_tokens=30, tokenizer=words)[0]
        for text in ("abc", "hello")
    ]
    texts = [words.decode(ids, skip_special_tokens=True) for ids in expected]
    assert minillm(line)[1:] == ("\n---\n".join(texts) + "\n", "")
    assert (
        plain != minillm(line).out and plain == minillm(f"{line} --repetition-penalty 1 --stop").out
    )


@pytest.mark.parametrize("is_special", [True, False])
def test_an_export_stops_where_we_do(is_special, minillm):
    turn_tokens = ("<|im_start|>", "<|im_end|>")
    save_byte_tokenizer(*[turn_tokens, ()][:: 1 if is_special else -1], chat_template=CHATML)
    bridge.save(sharp_model(config(vocab_size=259)), "export", "llama", tokenizer="bytes")
    assert transformers.GenerationConfig.from_pretrained("export").eos_token_id == [256, 258]
