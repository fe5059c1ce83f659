"""A run crosses to transformers' Trainer and back."""

import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import train
from tests.bridge.families import member
from tests.pytorch import hugging_face, logits_of, torch
from tests.support import error, metrics, random_tokens

transformers = pytest.importorskip("transformers")

ROWS = random_tokens(60, 17)


def trainer(out, stop=None, make=hugging_face, **arguments):
    class Stop(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_training_stop |= state.global_step == stop

    usual = {"per_device_train_batch_size": 4, "train_sampling_strategy": "sequential"}
    usual |= {"logging_steps": 1, "save_steps": 5, "use_cpu": True, "disable_tqdm": True}
    return transformers.Trainer(
        make(),
        transformers.TrainingArguments(out, **usual | arguments),
        train_dataset=[{"input_ids": row, "labels": row} for row in ROWS.tolist()],
        callbacks=[Stop()],
    )


def logged(done, key):
    return [row[key] for row in done.state.log_history if key in row]


@pytest.mark.slow
@pytest.mark.parametrize(
    "schedule",
    [
        {"warmup_steps": 3},
        {"make": lambda: member("qwen3 moe", router_aux_loss_coef=0.0)},
        {"lr_scheduler_type": "cosine", "warmup_steps": 0.45, "max_grad_norm": 0.5},
        {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 3e-4}},
        {
            "lr_scheduler_type": "warmup_stable_decay",
            "lr_scheduler_kwargs": {"num_decay_steps": 8, "decay_type": "linear"},
        },
    ],
)
def test_five_steps_there_five_here_and_five_there_are_fifteen_there(schedule):
    arguments = {"max_steps": 15, "learning_rate": 3e-3, "weight_decay": 0.1} | schedule
    whole = trainer("whole", **arguments)
    whole.train()
    trainer("first", stop=5, **arguments).train()
    bridge.convert("first/checkpoint-5", "run", "jax", with_optimizer=True)
    train(batches=lambda step: ROWS[4 * step :][:4], out="run", steps=10)
    np.testing.assert_allclose(metrics("run"), logged(whole, "loss")[5:10], rtol=1e-5)
    bridge.convert("run", "back", "llama", with_optimizer=True)
    last = trainer(
        "last",
        make=schedule.get("make", hugging_face),
        **json.loads(Path("back/training_args.json").read_text()),
    )
    last.train("back")
    assert last.state.global_step == 15 and Path("last/checkpoint-15").exists()
    for key in ("learning_rate", "loss"):
        np.testing.assert_allclose(logged(last, key)[-5:], logged(whole, key)[-5:], rtol=1e-5)
    assert error(logits_of(last.model, ROWS), logits_of(whole.model, ROWS)) < 1e-4


def test_a_schedule_that_we_lack_is_named_and_its_rate_held(caplog):
    arguments = {"max_steps": 15, "learning_rate": 3e-3, "warmup_steps": 2}
    trainer("first", stop=5, lr_scheduler_type="inverse_sqrt", **arguments).train()
    bridge.convert("first/checkpoint-5", "run", "jax", with_optimizer=True)
    assert "Not carried: the schedule inverse_sqrt" in caplog.text
    train(batches=lambda step: ROWS[:4], out="run", steps=7)
    rate = torch.load("first/checkpoint-5/optimizer.pt")["param_groups"][0]["lr"]
    np.testing.assert_allclose(metrics("run", "lr"), [rate] * 2, rtol=1e-6)


def test_without_its_arguments_no_schedule_is_guessed(caplog):
    trainer("first", stop=5, max_steps=15, learning_rate=3e-3).train()
    Path("first/checkpoint-5/training_args.bin").unlink()
    bridge.convert("first/checkpoint-5", "run", "jax", with_optimizer=True)
    assert "lr 0.003" in caplog.text and "held at 0.002" in caplog.text
