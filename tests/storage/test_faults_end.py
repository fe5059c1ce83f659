"""Each fault ends the command with its cause, and sizes that cannot fit are refused at once."""

import shutil
import threading
from pathlib import Path

import optax
import pytest
from flax import nnx

import bridge
from bridge._write import save
from minillm_jax import Decoder, InputError, ModelConfig, generate, train
from minillm_jax._checkpoint import checkpoint_writer
from minillm_jax._train.logs import tfevents
from tests.models import Bigram
from tests.support import TINY, error, metrics, random_tokens, sharp_model


def run(*callbacks, **more):
    options = {"model": Bigram(nnx.Rngs(0)), "optimizer": optax.sgd(0.1), "steps": 6} | more
    train(batches=lambda _: random_tokens(2, 5), out="run", callbacks=callbacks, **options)


@pytest.mark.parametrize("when", ["start", "scalars", "flush"])
def test_trouble_with_tensorboard_gives_one_notice(when, monkeypatch, caplog):
    def full(*_):
        raise OSError("No space left on device")

    def on_a_full_disk(path, *mode, usual=Path.open, **options):
        return usual(Path("/dev/full") if "tfevents" in path.name else path, *mode, **options)

    if when == "flush":
        monkeypatch.setattr(Path, "open", on_a_full_disk)
    else:
        monkeypatch.setattr(tfevents, when, full)
    run(save_every=2)
    assert len(metrics("run")) == 6 and caplog.text.count("TensorBoard log stops here") == 1


@pytest.mark.parametrize(
    ("remove", "cause"),
    [
        (lambda: shutil.rmtree("run"), "metrics.jsonl could not be written"),
        (Path("run/run.json").unlink, "run.json is gone"),
    ],
)
def test_a_file_that_vanishes_stops_the_run(remove, cause):
    with pytest.raises(InputError, match=cause):
        run(lambda event: event.step == 3 and remove())


def test_a_save_that_fails_in_the_background_stops_the_run_before_the_next(monkeypatch):
    failed, steps = threading.Event(), []

    def refuse(*_):
        threading.Timer(0.2, failed.set).start()
        raise OSError("Read-only file system")

    monkeypatch.setattr(checkpoint_writer, "_commit", refuse)
    with pytest.raises(InputError, match=r"could not be written \(Read-only"):
        run(
            lambda e: steps.append(e.step) or (e.step == 21 and failed.wait()),
            steps=99,
            save_every=20,
        )
    assert steps[-1] in (20, 21)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--d-model 1000000", "GiB of memory, and this machine has"),
        ("--vocab-size 10000000000000", "GiB of memory"),
        ("--batch-size 10000000000000", "GiB of memory"),
        ("--context-len 10000000000000", "GiB of memory"),
        ("--batch-size 65536 --microbatch-size 65536 --ffn-dim 1048576", "on microbatches of"),
        ("--batch-size 2000000", "past the limit of 1,048,576"),
        ("--n-layers 100000000", "past the limit of 4,096"),
        (f"--d-model {10**400}", "past the limit"),
    ],
)
def test_a_size_that_cannot_fit_is_refused_before_the_data_is_read(flags, cause, minillm):
    assert cause in minillm(f"train {TINY} --data absent --out run {flags}", code=2).err


def test_other_sizes_that_cannot_fit(corpus, minillm):
    assert "limit" in minillm("prepare corpus.txt --out s --vocab-size 1000000000", code=2).err
    for count, cause in ((10**14, "GiB of memory"), (2**25, "limit")):
        with pytest.raises(InputError, match=cause):
            generate(sharp_model(), [[1]], count)
    with pytest.raises(InputError, match="GiB of memory"):
        sharp_model().new_cache(10**12, 300)
    huge = ModelConfig.preset("demo", d_model=10**6)
    with pytest.raises(InputError, match="GiB of memory"):
        Decoder(huge, rngs=nnx.Rngs(0))
    assert nnx.eval_shape(lambda: Decoder(huge, rngs=nnx.Rngs(0))).embed.shape == (2048, 10**6)


def test_a_source_that_vanishes_leaves_no_output(minillm, monkeypatch):
    bridge.save(sharp_model(), "model")
    real = save.fitted
    monkeypatch.setattr(save, "fitted", lambda *x: shutil.rmtree("model") or real(*x))
    assert "model.safetensors" in minillm("convert model out --to llama", code=2).err
    assert not list(Path().iterdir())


def test_the_tests_own_comparison_cannot_pass_on_nan():
    with pytest.raises(AssertionError):
        error([float("nan")], [1.0])
