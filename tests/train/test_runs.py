import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import CheckFailed, InputError, train
from minillm_jax._train.settings.recipe import PICO_RECIPE, default_recipe
from tests.support import (
    TINY,
    assert_same_bits,
    config,
    metrics,
    random_tokens,
    sharp_model,
    stored_state,
    write_lines,
)

TRAIN = f"train --data corpus.txt {TINY} --dropout 0.1 --schedule-steps 12 --save-every 4"
OWN = {"out": "run", "batch_size": 2, "seq_len": 8}


def checkpoints(run="run"):
    return sorted(int(path.name) for path in Path(run, "checkpoints").iterdir())


def test_from_text_to_samples(corpus, minillm):
    err = minillm(f"train --data corpus.txt --out run {TINY} --steps 60 --eval-every 30").err
    assert "Attention: cpu" in err and "Products and loss: our kernels" in err
    assert metrics("run", "step") == list(range(1, 61))
    assert metrics("run")[0] == pytest.approx(np.log(300), abs=0.1)
    assert metrics("run")[-1] < 4.5 and len(metrics("run", "val_loss")) == 2
    assert min(metrics("run", "tokens_per_s")) > 0 and list(Path("run/tensorboard").iterdir())
    sample = minillm("generate run --max-new-tokens 9 --prompt", "naïve 日本").out
    assert sample.startswith("naïve 日本") and len(sample) > 15
    minillm("convert run exported --to llama")
    assert minillm("generate exported --max-new-tokens 9 --prompt", "naïve 日本").out == sample


def test_a_resumed_run_is_the_undisturbed_one(corpus, minillm):
    minillm(f"{TRAIN} --out whole --steps 12")
    minillm(f"{TRAIN} --out run --steps 5")
    assert "learning rate from" in minillm(f"{TRAIN} --out run --steps 9").err
    corpus.unlink()
    Path("run").rename("moved")
    minillm("train --out moved --steps 12")
    assert metrics("moved") == metrics("whole")
    assert_same_bits(stored_state("moved"), stored_state("whole"))
    assert "at step 12 already" in minillm("train --out moved").err


def test_extending_keeps_the_schedule(corpus, minillm):
    line = f"train --data corpus.txt --out run {TINY} --lr 0.01"
    minillm(f"{line} --steps 4")
    assert "from 0.001 to 0.001" in minillm(f"{line} --steps 6").err
    assert metrics("run", "lr")[4:] == pytest.approx([0.001, 0.001])


def test_resuming_names_what_differs(corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 2")
    err = minillm(f"{TRAIN} --out run --steps 4 --seed 1 --lr 0.5", code=2).err
    assert "seed was 0, now 1" in err and "lr was 0.003, now 0.5" in err
    corpus.write_text(corpus.read_text() + "more")
    assert "data differs" in minillm(f"{TRAIN} --out run --steps 4", code=2).err
    assert checkpoints() == [2]


def test_a_refused_resume_does_not_spoil_the_next(corpus, minillm):
    minillm("prepare corpus.txt --out store --vocab-size 300")
    minillm(f"{TRAIN.replace('corpus.txt', 'store')} --out run --steps 2")
    Path("other.txt").write_text("Other text. " * 99)
    assert "data differs" in minillm("train --data other.txt --out run --steps 4", code=2).err
    assert "another microbatch_size" in minillm("train --out run --steps 4 --microbatch-size 4").err
    assert checkpoints() == [2, 4]


def test_a_learning_rate_of_zero_is_refused(corpus, minillm):
    err = minillm(f"{TRAIN} --out run --steps 13 --final-lr-fraction 0", code=2).err
    assert "rate is 0 after step 12" in err


def flip_a_byte(folder):
    file = max(folder.rglob("*"), key=lambda path: path.stat().st_size)
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 0x10
    file.write_bytes(content)


@pytest.mark.slow
@pytest.mark.parametrize(
    "damage",
    [
        flip_a_byte,
        lambda folder: shutil.rmtree(folder / "arrays-0"),
        lambda folder: (folder / "checkpoint.json").write_text('{"step'),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(damage, corpus, minillm):
    minillm(f"{TRAIN} --out run --steps 8")
    expected, losses = stored_state("run"), metrics("run")
    damage(Path("run/checkpoints/8"))
    err = minillm(f"{TRAIN} --out run --steps 8").err
    assert "damaged" in err and "Resuming from step 4" in err
    assert metrics("run") == losses
    assert_same_bits(stored_state("run"), expected)


def test_the_last_few_and_the_best_are_kept(corpus, minillm):
    # The learning rate climbs until it does harm, so the best checkpoint is an early one.
    rising = "--lr 3 --warmup-steps 24 --steps 24 --eval-every 2 --keep 2"
    minillm(f"{TRAIN} --out run {rising}")
    best = 2 + 2 * int(np.argmin(metrics("run", "val_loss")))
    assert checkpoints() == [best, 20, 24]
    assert json.loads(minillm("inspect run/checkpoints/best --json").out)["step"] == best


def test_a_non_finite_step_is_named_and_never_saved():
    def batch(step):
        tokens = random_tokens(2, 8)
        return tokens, tokens, np.full((2, 8), 1.0 + (step == 5))

    def loss_fn(model, batch):
        return model.loss(batch.tokens, batch.targets) / (2 - batch.mask.max())

    with pytest.raises(CheckFailed, match="Step 6 is not finite"):
        train(model=sharp_model(), batches=batch, loss_fn=loss_fn, steps=9, save_every=2, **OWN)
    assert checkpoints() == [2, 4] and metrics("run", "step") == [1, 2, 3, 4, 5]


def test_the_callers_own_batches_resume_and_leave_their_model_alone():
    model, batches = sharp_model(), [random_tokens(2, 9, seed=step) for step in range(6)]
    options = OWN | {"model": model, "schedule_steps": 6}
    whole = train(batches=batches.__getitem__, steps=6, **options | {"out": Path("whole")})
    train(batches=batches, steps=3, **options)
    assert_same_bits(train(batches=iter(batches), steps=6, **options).weights(), whole.weights())
    assert_same_bits(bridge.load("run").weights(), whole.weights())
    assert_same_bits(model.weights(), sharp_model().weights())
    with pytest.raises(InputError, match="ran out at step 7"):
        train(batches=batches, steps=7, **options)
    with pytest.raises(InputError, match="another model"):
        train(batches=batches, steps=7, **options | {"model": sharp_model(config(n_layers=1))})


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["mixed", "bfloat16"])
def test_low_precision_tracks_float32_and_keeps_float32_state(precision):
    options = OWN | {"model": sharp_model(), "steps": 5, "lr": 1e-3}
    options["batches"] = lambda step: random_tokens(2, 9, seed=step)
    train(**options | {"out": "exact"})
    train(precision=precision, **options)
    assert 0 < np.abs(np.array(metrics("run")) - metrics("exact")).max() < 0.05
    assert {array.dtype.name for array in stored_state("run").values()} == {"float32"}


@pytest.mark.slow
def test_settings_come_from_the_preset_then_the_file_then_flags(corpus, minillm):
    settings = (
        'preset = "pico-tiny"\r\ndata = "corpus.txt"\r\nseed = 3\r\nsteps = 9\r\nn-layers = 5'
    )
    Path("run.toml").write_text(settings, encoding="utf-8-sig")
    minillm(f"train --config run.toml --out run {TINY} --steps 1 --seed 0 --profile")
    stored = json.loads(Path("run/run.json").read_text())["settings"]
    assert [stored[name] for name in ("beta2", "seed", "steps", "n_layers")] == [0.999, 0, 1, 2]
    assert list(Path("run/profile").rglob("*.xplane.pb"))


def test_picos_recipe():
    assert default_recipe("pico-small") == PICO_RECIPE
    rates = map(PICO_RECIPE.learning_rate, (0, 1250, 2500, 101_250, 200_000, 300_000))
    assert list(rates) == pytest.approx([0, 1.5e-4, 3e-4, 1.5e-4, 0, 0])


def test_several_runs_are_plotted(corpus, minillm):
    pytest.importorskip("matplotlib")
    minillm(f"{TRAIN} --out first --steps 4")
    shutil.copytree("first", "$cost$")
    minillm("plot first $cost$ --out runs.svg")
    picture = Path("runs.svg").read_text()
    assert all(words in picture for words in ("$cost$", "Learning rate", "Tokens per second"))


def test_a_run_without_validation_has_numbers_on_its_loss_axis(minillm):
    pytest.importorskip("matplotlib")
    Path("run").mkdir()
    write_lines("run/metrics.jsonl", [{"step": step, "loss": 9.0 - step} for step in range(1, 5)])
    minillm("plot run --out run.svg")
    assert "<!-- 7.5 -->" in Path("run.svg").read_text()


@pytest.mark.parametrize("command", ["--out run --steps 3", "--out branch --cooldown-from run"])
def test_a_stored_run_supplies_no_code_and_no_destination(command, corpus, minillm, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    minillm(f"{TRAIN} --out run --steps 2")
    Path("extra.py").write_text("open('ran', 'w').close()\nfrom minillm_jax import Decoder\n")
    record = json.loads(Path("run/run.json").read_text())
    record["settings"] |= {"module": "extra.py:Decoder", "profile": True, "wandb": "their/project"}
    options = ["xla_dump_to=theirs", "xla_gpu_cuda_data_dir=run", "xla_dump_hlo_as_text=false"]
    record["settings"]["compiler_options"] = options
    Path("run/run.json").write_text(json.dumps(record))
    said, out = minillm(f"train {command}").err, command.split()[1]
    assert metrics(out, "step") == [1, 2, 3] and said.count("never given on this machine") == 3
    assert not any(Path(x).exists() for x in ("ran", "theirs", f"{out}/profile", f"{out}/wandb"))
    settings = json.loads(Path(out, "run.json").read_text())["settings"]
    assert "module" not in settings and not settings["wandb"]
    assert settings["compiler_options"] == options[2:]
