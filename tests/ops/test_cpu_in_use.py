"""The kernels inside `train` and `generate`, and what happens where they cannot serve."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minillm_jax import generate, losses, train
from minillm_jax._ops import cpu_library
from tests.support import (
    TINY,
    assert_same_bits,
    config,
    error,
    finish,
    metrics,
    random_tokens,
    sharp_model,
    start,
    stored_state,
)

pytestmark = pytest.mark.optimized

TRAIN = f"train --data corpus.txt {TINY} --n-layers 1 --steps 3 --eval-every 0"
MODEL = sharp_model(config(n_layers=1))


@pytest.mark.parametrize(
    ("name", "value", "why"),
    [
        ("MINILLM_CPU_KERNELS", "0", "MINILLM_CPU_KERNELS is 0"),
        ("CXX", "no-such-compiler", "there is no C++ compiler named no-such-compiler"),
        ("CXX", "c++ -nostdinc++", "c++ -nostdinc++ failed: "),
    ],
)
def test_without_the_kernels_xla_serves_and_train_says_why(
    name, value, why, corpus, minillm, monkeypatch
):
    minillm(f"{TRAIN} --out fast")
    expected = generate(MODEL, random_tokens(2, 5), 8, top_k=1)[0]
    monkeypatch.setenv(name, value)
    said = minillm(f"{TRAIN} --out plain").err
    assert "Attention: xla" in said and f"our faster kernels are off, as {why}" in said
    assert error(metrics("plain"), metrics("fast")) < 1e-6
    np.testing.assert_array_equal(generate(MODEL, random_tokens(2, 5), 8, top_k=1)[0], expected)


def test_a_library_is_built_once_for_each_source_and_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "a cache"))
    monkeypatch.setattr(cpu_library, "SOURCE", source := tmp_path / "empty.cc")

    def built(text, *flags):
        source.write_text(text)
        library = cpu_library.build(["c++", *flags])
        return library, library.stat().st_mtime_ns

    first = built("")
    assert built("") == first
    Path("c++").write_text(f'#!/bin/sh\nexec {shutil.which("c++")} -D__ANOTHER_CPU__ "$@"')
    Path("c++").chmod(0o755)
    others = [built("int x;")]
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    others.append(built(""))
    with pytest.raises(subprocess.CalledProcessError):
        built("not C++")
    assert sorted(first[0].parent.iterdir()) == sorted(x for x, _ in [first, *others])


@pytest.mark.slow
def test_a_run_that_resumes_on_other_threads_keeps_every_bit(corpus, monkeypatch):
    line = f"{TRAIN} --context-len 200 --d-model 96 --ffn-dim 400 --schedule-steps 4 --steps"
    for threads, out, steps in (("1", "whole", 4), ("5", "run", 2), ("2", "run", 4)):
        monkeypatch.setenv("NPROC", threads)
        finish(start(f"{line} {steps} --out {out}"))
    assert_same_bits(stored_state("run"), stored_state("whole"))


def test_a_loss_may_map_the_model_over_rows():
    def mapped(model, batch):
        logits = jax.vmap(lambda row: model(row[None])[0])(batch.tokens)
        return losses.masked_mean(-losses.log_probs(logits, batch.targets), batch.mask)

    for out, loss_fn in (("mapped", mapped), ("usual", None)):
        train(
            model=MODEL, loss_fn=loss_fn, batches=lambda _: random_tokens(3, 21), out=out, steps=3
        )
    assert error(metrics("mapped", "grad_norm"), metrics("usual", "grad_norm")) < 1e-5


@pytest.mark.parametrize("time", [1, 20])
def test_extend_takes_the_kernels_and_still_has_every_derivative(time):
    tokens = random_tokens(2, 4 + time)
    _, cache = MODEL.extend(tokens[:, :4], MODEL.new_cache(2, 30))

    def cached(model):
        return model.extend(tokens[:, 4:], cache)[0]

    def derivatives(logits_of):
        slope = jax.jvp(logits_of, [MODEL], [jax.tree.map(jnp.ones_like, MODEL)])[1]
        return (
            logits_of(MODEL),
            slope,
            jax.grad(lambda x: logits_of(x).sum())(MODEL).norm.weight[...],
        )

    assert "minillm_" in str(jax.make_jaxpr(cached)(MODEL))
    found = derivatives(cached)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(cpu_library.SWITCH, "0")
        assert max(map(error, found, derivatives(cached))) < 1e-5


def test_calling_the_model_gives_a_program_of_plain_jax():
    """So the check of a port can read it, and it can be exported or differentiated at will."""
    assert "ffi_call" not in str(jax.make_jaxpr(MODEL)(random_tokens(2, 30)))


@pytest.mark.slow
def test_training_does_not_import_pytorch(corpus):
    script = (
        "import sys; from minillm_jax._cli.main import run; "
        f"assert run('{TRAIN} --out run'.split()) == 0 and 'torch' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
