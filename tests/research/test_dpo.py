"""DPO against TRL: the tokens, the loss, its metrics and its gradient."""

import json
import math
from pathlib import Path

import numpy as np
import optax
import pytest

import bridge
from minillm_jax import train
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store.prepared import open_prepared
from tests.data.words import CHATML, save_byte_tokenizer
from tests.pytorch import hugging_face
from tests.support import error, metrics, write_lines

trl = pytest.importorskip("trl")
datasets = pytest.importorskip("datasets")
transformers = pytest.importorskip("transformers")

TEXTS = [
    {"prompt": "The sky is", "chosen": " blue.", "rejected": " green, and so is the sea."},
    {"prompt": "2 + 2 =", "chosen": " 4", "rejected": " 5"},
    {"prompt": "Say something long:", "chosen": " " + "long " * 30, "rejected": " no"},
    {"prompt": "Größe?", "chosen": " groß", "rejected": " klein"},
]


def turn(role, text):
    return [{"role": role, "content": text}]


CHATS = [
    {name: turn("user" if name == "prompt" else "assistant", x) for name, x in row.items()}
    for row in TEXTS
]
FORMS = {
    "texts": TEXTS,
    "chats": CHATS,
    **{
        f"whole {name}": [
            {x: row["prompt"] + row[x] for x in ("chosen", "rejected")} for row in rows
        ]
        for name, rows in (("texts", TEXTS), ("chats", CHATS))
    },
}
FORMS["a prompt that repeats them"] = [
    whole | {"prompt": row["prompt"]}
    for whole, row in zip(FORMS["whole chats"], TEXTS, strict=True)
]


@pytest.fixture
def base():
    save_byte_tokenizer(chat_template=CHATML)
    module = hugging_face(vocab_size=300, attention_dropout=0.0)
    bridge.save(bridge.from_torch(module), "base", "llama", tokenizer="bytes")


def trainer(rows, module, reference=None):
    words = transformers.AutoTokenizer.from_pretrained("base")
    arguments = {"bf16": False, "use_cpu": True, "gradient_checkpointing": False, "report_to": []}
    return trl.DPOTrainer(
        module,
        reference or transformers.AutoModelForCausalLM.from_pretrained("base"),
        trl.DPOConfig("trl", beta=0.3, max_length=97, **arguments),
        train_dataset=datasets.Dataset.from_list(rows),
        processing_class=words,
    )


@pytest.mark.parametrize("form", FORMS)
def test_the_tokens_are_trls(form, base, minillm):
    rows = FORMS[form]
    write_lines("rows.jsonl", rows)
    notices = minillm("prepare rows.jsonl --out store --tokenizer base --validation-fraction 0").err
    assert "not used" not in notices
    if form == "a prompt that repeats them":
        rows = FORMS["whole chats"]
    theirs = trainer(rows, transformers.AutoModelForCausalLM.from_pretrained("base")).train_dataset
    ours = Sequences(open_prepared("store").train, 1000)
    assert len(ours) == 2 * len(theirs) == 8
    for at in range(len(ours)):
        [(ids, learnt)], row = ours[at], theirs[at // 2]
        assert ids[learnt == 0].tolist() == row["prompt_ids"]
        assert ids[learnt == 1].tolist() == row[("chosen_ids", "rejected_ids")[at % 2]]


def test_sharegpts_and_alpacas_pairs_are_pairs_without_a_flag(base, minillm):
    def said(speaker, text):
        return {"from": speaker, "value": text}

    def tokens(name, rows):
        write_lines(f"{name}.jsonl", rows)
        minillm(f"prepare {name}.jsonl --out {name} --tokenizer base --validation-fraction 0")
        stored = Sequences(open_prepared(name).train, 1000)
        return [np.array(stored[at]).tolist() for at in range(len(stored))]

    sharegpt = [
        {"conversations": [said("human", row["prompt"])]}
        | {name: said("gpt", row[name]) for name in ("chosen", "rejected")}
        for row in TEXTS
    ]
    alpaca = [
        {"instruction": row["prompt"], "chosen": row["chosen"], "rejected": row["rejected"]}
        for row in TEXTS
    ]
    assert tokens("sharegpt", sharegpt) == tokens("alpaca", alpaca) == tokens("chats", CHATS)


@pytest.mark.parametrize("form", ["texts", "chats"])
def test_the_loss_its_metrics_and_its_gradient_are_trls(form, base):
    options = {"data": write_lines("rows.jsonl", FORMS[form]), "validation_fraction": 0}
    options |= {"batch_size": 8, "microbatch_size": 4, "seq_len": 96, "dpo_beta": 0.3}
    options |= {"optimizer": optax.sgd(0.002), "clip_norm": 0, "out": "run", "dropout": 0}
    train(model=bridge.load("base"), steps=2, save_at=1, **options)
    assert metrics("run")[0] == pytest.approx(math.log(2), abs=1e-5)

    bridge.convert("run", "moved", "llama", step=1)
    module = transformers.AutoModelForCausalLM.from_pretrained("moved")
    theirs = trainer(FORMS[form], module)
    loss = theirs.compute_loss(module.train(), theirs.data_collator(list(theirs.train_dataset)))
    loss.backward()
    assert abs(loss.item() - math.log(2)) > 0.05
    assert metrics("run")[1] == pytest.approx(loss.item(), rel=1e-3)
    for name in ("rewards/margins", "rewards/accuracies", "rewards/chosen", "logps/rejected"):
        assert metrics("run", name)[1] == pytest.approx(theirs._metrics["train"][name][0], rel=1e-3)
    before, after = (bridge.to_torch(bridge.load("run", step=step)) for step in (1, 2))
    for name, parameter in module.named_parameters():
        assert error((before[name] - after[name]) / 0.002, parameter.grad) < 5e-3, name


@pytest.mark.slow
def test_pairs_train_with_dpo_by_themselves_and_under_lora_the_base_is_stored_once(base, minillm):
    write_lines("rows.jsonl", CHATS * 3)
    line = "train --init base --data rows.jsonl --batch-size 4 --lora-rank 2 --lr 0.01 --out run"
    output = minillm(f"{line} --epochs 2 --validation-fraction 0.25").err
    assert output.count("<|im_end|>") >= 4  # It shows both answers.
    assert metrics("run")[0] == pytest.approx(math.log(2), abs=1e-5)
    assert metrics("run", "rewards/accuracies")[0] == 0
    assert metrics("run", "val_rewards/accuracies") == [1] and metrics("run", "val_loss")[0] < 0.5
    settings = json.loads(Path("run/run.json").read_text())["settings"]
    assert (settings["dpo_beta"], settings["seq_len"]) == (0.1, 192)
    arrays = json.loads(Path("run/base/checkpoint.json").read_text())["arrays"]
    copies = [name for name in arrays if name.startswith("weights.first_weights.")]
    assert copies and all(".lora_" in name for name in copies)
    assert "no one cross-entropy" in minillm("eval run --data rows.jsonl", code=2).err
    assert "at step 9 already" in minillm(f"{line} --epochs 2 --validation-fraction 0.25").err


@pytest.mark.slow
def test_a_record_with_messages_too_is_a_pair_unless_they_are_asked_for(base, minillm):
    rows = [row | {"messages": row["chosen"]} for row in FORMS["a prompt that repeats them"]]
    line = f"train --init base --data {write_lines('rows.jsonl', rows)} --batch-size 2 --steps 1"
    minillm(f"{line} --out plain --columns messages=messages")
    assert "is not used" not in minillm(f"{line} --out run").err
    assert metrics("plain")[0] > 3 and np.isclose(metrics("run")[0], math.log(2), atol=1e-5)
    minillm("convert run moved --to jax --with-optimizer")
    line = f"train --out moved --steps 2 --data {write_lines('pairs.jsonl', CHATS)}"
    assert "give this as --init" in minillm(line, code=2).err
    Path("text.txt").write_text("Plain text. " * 100)
    for flags, cause in {
        "--data text.txt --dpo-beta 0.1": "DPO takes only",
        "--data rows.jsonl --dpo-beta 0.1 --batch-size 3": "2 rows together",
        "--data rows.jsonl --dpo-beta 0.1 --dropout 0.1": "without dropout",
    }.items():
        assert cause in minillm(f"train --init base --out other {flags}", code=2).err
