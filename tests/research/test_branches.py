import json
import shutil
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import bridge
from minillm_jax import InputError, train
from minillm_jax._train import loop
from tests.cli.test_frozen_formats import Own
from tests.data.words import save_byte_tokenizer
from tests.research.test_schedules import TRAIN, contents
from tests.support import (
    TEXT,
    assert_same_bits,
    config,
    metrics,
    random_tokens,
    sharp_model,
    stored_state,
    write_lines,
)

pytestmark = pytest.mark.slow


def test_a_branch_that_changes_nothing_is_its_source(corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 6 --save-at 3 --dropout 0.1")
    before = contents("run")
    corpus.unlink()
    said = minillm("train --branch-from run/checkpoints/3 --out branch --steps 5").err
    assert "steps: 6 -> 5" in said and "lr:" not in said
    for flags, cause in {
        "--branch-from run --out a": "would end before it began",
        "--branch-from run --steps 9 --out a --n-layers 3": "alone with --init",
        "--branch-from run --steps 9 --out a --lora-rank 2": "alone with --init",
        "--branch-from run --cooldown-from run --out a": "not both",
    }.items():
        assert cause in minillm(f"train {flags}", code=2).err
    assert contents("run") == before
    expected, losses = stored_state("run"), metrics("run")
    shutil.rmtree("run")
    shutil.rmtree("branch/checkpoints/5")  # As if it had been killed before its first save.
    minillm("train --branch-from run/checkpoints/3 --out branch --steps 6")
    assert metrics("branch") == losses
    assert_same_bits(stored_state("branch"), expected)


def test_a_finished_run_warms_up_again(corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 2")
    line = "train --branch-from run --out branch --steps 8 --lr 0.01 --warmup-steps 2"
    line += " --schedule linear --final-lr-fraction 0"
    assert "warmup_start: 0 -> 2" in minillm(f"{line} --save-at 3").err
    np.testing.assert_allclose(metrics("branch", "lr")[2:], [0, 5e-3, 1e-2, 7.5e-3, 5e-3, 2.5e-3])
    expected = stored_state("branch")
    shutil.rmtree("branch/checkpoints/8")
    minillm(line)
    assert_same_bits(stored_state("branch"), expected)
    refusal = minillm("convert branch out --to llama --with-optimizer --step 3", code=2).err
    assert "from 4 on" in refusal


def test_no_sequence_is_repeated_or_skipped_across_batch_sizes_and_mixes(minillm, monkeypatch):
    for name, first in (("a", 0), ("b", 100)):  # A row's first id is its number.
        write_lines(f"{name}.jsonl", [{"input_ids": [first + n, 1, 2]} for n in range(24)])
    seen, usual = [], loop.on_devices

    def noting(*arguments):
        seen.extend((batch := usual(*arguments)).tokens[:, 0].tolist())
        return batch

    monkeypatch.setattr(loop, "on_devices", noting)
    first = TRAIN.replace("corpus.txt", "a.jsonl") + " --validation-fraction 0 --seq-len 2"
    minillm(f"{first} --batch-size 4 --steps 2 --out one")
    minillm("train --branch-from one --out two --batch-size 2 --steps 5")
    mixed = "--data b.jsonl a.jsonl --data-weights 1 1 --batch-size 4"
    minillm(f"train --branch-from two --out three {mixed} --steps 7")
    minillm(f"train --branch-from three --out four {mixed} --steps 10")
    assert sorted(x for x in seen if x < 100) == list(range(24))
    minillm("train --branch-from four --out five --data b.jsonl --steps 13")
    assert len(of_b := [x for x in seen if x >= 100]) == len(set(of_b)) == 22
    rows = minillm("compare four five --csv").out.splitlines()
    assert dict(zip(rows[0].split(","), rows[2].split(","), strict=True))["tokens"] == str(2 * 46)
    seen.clear()
    minillm("train --branch-from one --out epoch --data b.jsonl --epochs 1")
    assert sorted(seen) == list(range(100, 124)) and len(metrics("epoch")) == 8


def test_a_branch_never_validates_on_what_its_source_learnt(corpus, minillm):
    Path("texts").mkdir()
    for name in ("texts/a", "texts/b", "texts/validation", "other"):
        Path(f"{name}.txt").write_text(f"{name} {TEXT[len(name) * 99 :][:3000]}".replace("e", name))
    Path("copy.txt").write_bytes(corpus.read_bytes())
    minillm(f"{TRAIN} --out run --steps 1")
    minillm(f"{TRAIN.replace('corpus.txt', 'texts')} --out folder --steps 1")
    for flags, cause in {
        "run --validation-fraction 0.2": "held out another part of",
        "run --validation-data other.txt": "held out another part of",
        "run --data other.txt --validation-data corpus.txt": "has trained on corpus.txt",
        "run --data other.txt --validation-data copy.txt": "has trained on copy.txt",
        "folder --data other.txt --validation-data texts/b.txt": "has trained on texts/b.txt",
    }.items():
        assert cause in minillm(f"train --branch-from {flags} --steps 2 --out no", code=2).err
    flags = "--data other.txt --validation-data texts/validation.txt"
    assert (
        "from the start" not in minillm(f"train --branch-from folder {flags} --steps 2 --out a").err
    )
    flags = "--data corpus.txt --validation-fraction 0.2"
    minillm(f"train --branch-from a {flags} --steps 3 --out b")
    assert json.loads(Path("b/run.json").read_text())["settings"]["validation_data"] == []
    said = minillm("train --branch-from run --data corpus.txt other.txt --steps 2 --out c").err
    assert "reads corpus.txt from the start" in said
    row = dict(zip(*(x.split(",") for x in minillm("compare c --csv").out.split()), strict=True))
    assert float(row["loss"]) == metrics("c")[-1]


def test_settings_for_text_do_not_spoil_a_branch_into_examples(corpus, minillm):
    Path("other.txt").write_text(TEXT[::-1])
    line = f"{TRAIN} --steps 2 --separate-documents --validation-data other.txt --save-at 1"
    minillm(f"{line} --out run")
    pairs = [
        {"prompt": f"{n}" + " is it" * n, "chosen": " so", "rejected": " no"} for n in range(9)
    ]
    write_lines("pairs.jsonl", pairs)
    line = "run --data pairs.jsonl --steps 3 --out dpo"
    said = minillm(f"train --branch-from {line}", code=2).err
    assert "has --validation-data from its source" in said
    said = minillm(f"train --cooldown-from {line} --validation-data", code=2).err
    assert "DPO needs a far lower one" in said
    assert "--save-at" not in minillm(f"train --branch-from {line} --validation-data").err
    minillm("train --out dpo --steps 4")
    said = minillm("train --branch-from dpo --steps 5 --out no --seq-len 8", code=2).err
    assert "--allow truncation" in said


def test_an_adapter_goes_on_from_fine_tuning_into_dpo(minillm):
    save_byte_tokenizer(special=())
    bridge.save(sharp_model(config(vocab_size=257)), "base", "jax", tokenizer="bytes")
    write_lines("sft.jsonl", [{"prompt": f"{n} is", "completion": " it<|x|>"} for n in range(9)])
    pairs = [{"prompt": f"{n} is", "chosen": " so<|x|>", "rejected": " no"} for n in range(9)]
    write_lines("pairs.jsonl", pairs)
    flags = "--lora-rank 2 --lr 0.05 --steps 3 --batch-size 2 --seq-len 16 --special-tokens <|x|>"
    minillm(f"train --init base --data sft.jsonl {flags} --out sft --eval-every 0")
    line = "train --branch-from sft --data pairs.jsonl --out dpo --steps 6 --save-at 3 4"
    said = minillm(line).err
    assert "dpo_beta: none -> 0.1" in said and "lr: 0.05 -> 1e-05" in said
    assert_same_bits(bridge.load("dpo", step=3).weights(), bridge.load("sft").weights())
    losses = metrics("dpo")  # The reference is the fine-tuned model, and not the base.
    assert losses[3] == pytest.approx(np.log(2), abs=1e-6) and losses[5] < losses[3]
    minillm("train --branch-from dpo/checkpoints/4 --out again")  # It keeps that reference.
    assert metrics("again") == losses


def test_any_module_and_optimizer_branch():
    def run(out, **more):
        parts = {"model": Own(nnx.Rngs(0)), "optimizer": optax.adam(0.1)}
        train(batches=lambda step: random_tokens(2, 5, 11, step), out=out, **parts | more)

    run("run", steps=4, save_at=2)
    run("branch", branch_from="run/checkpoints/2")
    assert metrics("branch") == metrics("run")
    last = (Path(x, "checkpoints/4/checkpoint.json").read_text() for x in ("run", "branch"))
    assert json.loads(next(last)) == json.loads(next(last))
    with pytest.raises(InputError, match="began with its own optimizer"):
        run("other", branch_from="run/checkpoints/2", optimizer=None)
