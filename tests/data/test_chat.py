import itertools
import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from tests.support import TEXT, config, metrics, sharp_model, write_lines

TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
LAST = "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TEMPLATES = {
    "plain": "{% for m in messages %}" + TURN + LAST,
    "marked": "{% for m in messages %}<|im_start|>{{ m.role }}\n{% generation %}{{ m.content }}"
    "<|im_end|>{% endgeneration %}{{ '\\n' }}" + LAST,
    "trimming": "{% for m in messages %}{% if m.role == 'user' %}[INST] {{ m.content }} [/INST]"
    "{% else %}{{ m.content | trim }}<|im_end|>{% endif %}{% endfor %}",
}
CHAT = [
    {"role": "user", "content": "Say yes."},
    {"role": "assistant", "content": "yes"},
    {"role": "user", "content": "yes"},
    {"role": "assistant", "content": "Ja, 日本."},
]


@pytest.fixture(autouse=True)
def _words():
    tokenizer = Tokenizer.train([TEXT], 300)
    tokenizer.backend.add_special_tokens(["<|im_start|>", "<|im_end|>"])
    Path("words").mkdir()
    write_sidecars(Path("words"), tokenizer.files)
    tokenizer.backend.save("words/tokenizer.json")


def prepared(minillm, rows, flags="--tokenizer words"):
    minillm(
        f"prepare {write_lines('data.jsonl', rows)} --out store --validation-fraction 0 {flags}"
    )
    store = open_prepared("store")
    learnt = store.train.tokens[:][store.train.mask[:] > 0].tolist()
    return store, store.tokenizer.backend.decode(learnt, skip_special_tokens=False)


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_mask_is_every_answer_with_its_end_of_turn(name, minillm):
    Path("chat.jinja").write_text(TEMPLATES[name], encoding="utf-8-sig", newline="\r\n")
    store, learnt = prepared(
        minillm, [{"messages": CHAT}], "--tokenizer words --chat-template chat.jinja"
    )
    assert learnt == "yes<|im_end|>Ja, 日本.<|im_end|>"
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained("store")
    assert store.train.tokens[:].tolist() == theirs.apply_chat_template(CHAT)["input_ids"]


@pytest.mark.hub
def test_smollm2s_own_template(minillm):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = pytest.importorskip("transformers").AutoTokenizer.from_pretrained(name)
    store, learnt = prepared(minillm, [{"messages": CHAT}], f"--tokenizer {name}")
    assert learnt == "yes<|im_end|>Ja, 日本.<|im_end|>"
    assert store.train.tokens[:].tolist() == theirs.apply_chat_template(CHAT)["input_ids"]


def test_only_the_completion_is_learnt(minillm, caplog):
    rows = [{"prompt": "2 + 2 =", "completion": " four"}, {"prompt": "x" * 40, "completion": "!"}]
    store, learnt = prepared(minillm, rows)
    assert learnt == " four<|endoftext|>!<|endoftext|>"
    err = minillm("train --data store --out run --seq-len 20 --n-layers 1 --steps 1").err
    assert "1 were truncated to 20 tokens, and 1 had nothing to train on" in err
    assert len(Sequences(store.train, 20)) == 1


@pytest.mark.slow
@pytest.mark.parametrize("seq_len", [64, 300])
def test_the_packed_loss_is_the_unpacked_one(seq_len, minillm):
    rows = [
        {"prompt": TEXT[at : at + 5 + at % 23], "completion": TEXT[at + 50 : at + 55 + at % 17]}
        for at in range(0, 4000, 200)
    ]
    split = prepared(minillm, rows)[0].train
    model, nats = sharp_model(config(vocab_size=302)), 0.0
    for start, end in itertools.pairwise(split.bounds[:]):
        ids, mask = (
            np.pad(x[start:end], (0, 65 - end + start))[None] for x in (split.tokens, split.mask)
        )
        nats += float(model.loss(ids[:, :-1], ids[:, 1:], mask[:, 1:])) * mask.sum()
    packed = len(Sequences(split, seq_len))
    assert packed < 15
    bridge.save(model, "model", tokenizer="words")
    line = "train --init model --data store --out run --steps 1"
    minillm(f"{line} --batch-size {packed} --seq-len {seq_len}")
    assert metrics("run")[0] == pytest.approx(nats / split.mask[:].sum(), rel=1e-5)
    scored = json.loads(minillm(f"eval model --data data.jsonl --seq-len {seq_len} --json").out)
    assert scored["loss"] == pytest.approx(metrics("run")[0], rel=1e-5)


@pytest.mark.slow
def test_a_fine_tuned_model_answers_and_stops_at_its_end_of_turn(minillm):
    Path("chat.jinja").write_text(TEMPLATES["plain"])
    bridge.save(sharp_model(config(vocab_size=302)), "model", tokenizer="words")
    line = f"train --init model --data {write_lines('data.jsonl', [{'messages': CHAT[:2]}] * 4)}"
    assert "--chat-template" in minillm(f"{line} --out run", code=2).err
    line += " --steps 40 --lr 0.01 --seq-len 32 --batch-size 1"
    minillm(f"{line} --out run --chat-template chat.jinja")
    assert minillm("generate run --chat --temperature 0 --prompt", "Say yes.").out == "yes\n"
