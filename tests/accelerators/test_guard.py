"""A run protects itself from a wrong kernel and from too little memory. Splash runs on a CPU."""

import json
import logging
import math
import re
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minillm_jax import train
from minillm_jax._model.sizes import flops_per_token
from minillm_jax._ops import gpu, tpu
from minillm_jax._ops.execution import Execution, Tuning
from minillm_jax._ops.fused import Use
from minillm_jax._ops.sharding import MeshShape
from minillm_jax._train import loop
from minillm_jax._train.devices import autotune, choose_kernel, kernel_check
from minillm_jax._train.devices.compiled import Compiled, compile_ahead
from minillm_jax._train.devices.kernel_check import check_kernel
from minillm_jax._train.devices.placement import place
from minillm_jax._train.devices.search import search
from minillm_jax._train.setup.job import resolve
from tests.accelerators.devices import H100, pretending
from tests.support import TINY, assert_same_bits, config, metrics, sharp_model, stored_state

TRAIN = f"train --data corpus.txt {TINY} --n-layers 1 --steps 2 --eval-every 0"
SPLASH = f"{TRAIN} --precision mixed --attention splash"
RIGHT = tpu.attention


def scaled_backward(x):
    return 1.2 * x - jax.lax.stop_gradient(0.2 * x)


def changed(**changes):
    return lambda q, k, v, visible, *rest: RIGHT(q, k, v, visible._replace(**changes), *rest)


def cannot_compile(*_):
    raise NotImplementedError("no such instruction")


WRONG = {
    "scale": (lambda q, *rest: RIGHT(q * 1.1, *rest), "output"),
    "heads": (lambda q, k, v, *rest: RIGHT(q, k, v[:, :, ::-1], *rest), "output"),
    "one position": (lambda *x: RIGHT(*x).at[1, 77].set(0), "output"),
    "not a number": (lambda *x: RIGHT(*x).at[0, 0, 0, 0].set(jnp.nan), "output"),
    "window by one": (changed(window=101), "output"),
    "leak": (changed(segments=None), "output"),
    "backward": (lambda q, k, *x: RIGHT(q, scaled_backward(k), *x), "gradient of the keys"),
}


def failures(run, use):
    return [x.what for x in check_kernel(run, use, {}) if not x.passes]


@pytest.mark.parametrize("tuning", [Tuning(), Tuning(256, fused_backward=True)])
def test_a_right_kernel_passes_with_room_to_spare(tuning):
    findings = check_kernel(
        Execution("mixed", "splash", tuning=tuning), Use(300, 4, 2, 16, 100, True), {}
    )
    assert len(findings) == 4 and all(0 < x.error < x.limit / 2 for x in findings)


@pytest.mark.slow
@pytest.mark.parametrize("fault", WRONG)
def test_a_wrong_kernel_fails(fault, monkeypatch):
    monkeypatch.setattr(tpu, "attention", WRONG[fault][0])
    assert (
        failures(Execution("mixed", "splash"), Use(256, 4, 2, 16, 100, True))[0] == WRONG[fault][1]
    )


def test_a_long_row_is_checked_within_a_bounded_memory():
    use = kernel_check._affordable(Use(131_001, 32, 8, 128, window=8192))
    assert 2 * use.heads * use.time**2 <= kernel_check.MOST_SCORES
    assert (use.heads // use.kv_heads, use.dim, use.time % 512) == (4, 128, 131_001 % 512)
    assert use.window < use.time


def cudnn_on_a_cpu(counts=(1, 1), rescales=True):
    """As JAX documents it. Each pass advances a counter of its own, which decides the dropout."""
    calls = [0, 0]

    def attention(q, k, v, *, mask, scale, mask_type, sliding_window_length, dropout_rate, seed):
        assert mask_type == gpu.cudnn.MaskType.CAUSAL and q.shape[1] % 2 == 0
        back = np.subtract.outer(*[np.arange(q.shape[1])] * 2)
        seen = (back >= 0) & (back < (sliding_window_length or np.inf))
        seen = seen[None, None] & (True if mask is None else mask)

        def count(which):
            def advance():
                calls[which] += counts[which] * bool(dropout_rate)
                return np.int32(calls[which])

            return jax.experimental.io_callback(advance, jax.ShapeDtypeStruct((), jnp.int32))

        def attend(number, seen, *qkv):
            q, k, v = (jnp.repeat(x, len(qkv[0][0, 0]) // x.shape[2], 2).astype("f4") for x in qkv)
            scores = jnp.where(seen, scale * jnp.einsum("bthd,bshd->bhts", q, k), -jnp.inf)
            kept = jax.random.bernoulli(jax.random.key(number), 1 - dropout_rate, scores.shape)
            weights = jax.nn.softmax(scores) * kept / (1 - dropout_rate * rescales)
            return jnp.einsum("bhts,bshd->bthd", weights, v).astype(qkv[0].dtype)

        fused = jax.custom_vjp(lambda *x: attend(count(0), *x))
        fused.defvjp(
            lambda *x: (attend(count(0), *x), x),
            lambda x, d: (
                None,
                *jax.vjp(jax.tree_util.Partial(attend, count(1), x[0]), *x[1:])[1](d),
            ),
        )
        return fused(seen, q, k, v)

    return attention


@pytest.mark.slow
@pytest.mark.parametrize(
    ("use", "flaws", "failing"),
    [
        (Use(101, 4, 2, 16, window=30), {}, []),
        (Use(101, 4, 2, 16, window=30, packed=True), {}, []),
        (Use(101, 4, 2, 16, window=30, dropout=0.1), {}, []),
        (Use(128, 4, 2, 16, dropout=0.1), {"counts": (1, 2)}, ["backward pass's dropout"]),
        (Use(128, 4, 2, 16, dropout=0.1), {"counts": (0, 0)}, ["dropout from call to call"]),
        (Use(128, 4, 2, 16, dropout=0.1), {"rescales": False}, ["dropout's scale"]),
    ],
)
def test_what_cudnn_is_given_and_the_check_of_its_dropout(use, flaws, failing, monkeypatch):
    monkeypatch.setattr(gpu.cudnn, "dot_product_attention", cudnn_on_a_cpu(**flaws))
    assert failures(Execution("mixed", "cudnn", tuning=Tuning(dropout_seed=0)), use) == failing


def only_in_the_step(q, k, v, visible, dropout, run):
    return cannot_compile() if run.mesh else RIGHT(q, k, v, visible, dropout, run)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "notice"),
    [
        (WRONG["backward"][0], "differs from plain attention in its gradient of the keys"),
        (cannot_compile, "did not run: no such instruction"),
        (only_in_the_step, "did not compile: no such instruction"),
    ],
)
def test_a_run_falls_back_and_says_so(kernel, notice, corpus, minillm, monkeypatch):
    monkeypatch.setattr(tpu, "attention", kernel)
    said = minillm(f"{SPLASH} --out run").err
    assert f"The splash kernel {notice}" in said and "Attention: xla (splash failed" in said
    minillm(f"{TRAIN} --precision mixed --attention xla --out plain")
    assert_same_bits(stored_state("run"), stored_state("plain"))


def test_eval_checks_the_kernel_too(corpus, minillm, monkeypatch):
    minillm(f"{TRAIN} --out run")
    line = "eval run --data corpus.txt --precision mixed --json"
    monkeypatch.setitem(choose_kernel.FUSED, "cpu", "xla")
    expected = minillm(line).out
    monkeypatch.setitem(choose_kernel.FUSED, "cpu", "splash")
    monkeypatch.setattr(tpu, "attention", WRONG["scale"][0])
    found = minillm(line)
    assert "The splash kernel differs" in found.err and found.out == expected


@pytest.mark.slow
def test_the_check_is_at_each_layers_own_mask(monkeypatch, caplog):
    checked = []
    monkeypatch.setattr(autotune, "check_kernel", lambda run, use, _: checked.append(use) or [])
    model, ids = sharp_model(), np.ones((2, 41), np.int32)
    model.layers[1].attention.window = 9
    with caplog.at_level(logging.INFO, "minillm"):
        train(model=model, batches=[ids], out="run", steps=1, precision="mixed", attention="splash")
    # The caller's batches may be packed later on.
    assert checked == [Use(40, 6, 2, 8, x, packed) for packed in (False, True) for x in (None, 9)]
    assert "Attention: splash" in caplog.text


LONG = f"{TRAIN} --context-len 128 --batch-size 32 --n-layers 4"


def trials(said):
    found = re.findall(r"remat (\w+), microbatches of (\d+)", said)
    return [(remat, int(size)) for remat, size in found]


@pytest.mark.slow
def test_the_layout_follows_the_compilers_figure_and_the_free_memory(corpus, minillm, monkeypatch):
    peaks = []

    def noted(*arguments):
        peaks.append((found := compile_ahead(*arguments)).peak_bytes)
        return found

    def run(out, free, more="", code=0):
        for module in ("autotune", "memory_check"):
            monkeypatch.setattr(
                f"minillm_jax._train.devices.{module}.free_on_device", lambda: int(free)
            )
        return minillm(f"{LONG} --out {out} {more}", code=code).err

    monkeypatch.setattr(autotune, "compile_ahead", noted)
    assert trials(run("roomy", 2**34)) == [("none", 32)]
    free = peaks[0] / 3
    tried = trials(run("tight", free))
    assert tried[0] == ("none", 32) and tried[-1] == ("none", 8) and len(tried) <= 3
    assert peaks[-1] < free
    assert json.loads(Path("tight/run.json").read_text())["settings"]["microbatch_size"] == 8
    np.testing.assert_allclose(metrics("tight"), metrics("roomy"), rtol=1e-5)
    said = run("refused", free, "--microbatch-size 32 --remat none", code=2)
    assert "--microbatch-size below 32; --remat full" in said


@pytest.mark.parametrize(
    ("memory", "layout", "most_tries"),
    [(999, ("none", 64), 1), (200, ("none", 16), 3), (31, ("minimal", 2), 6), (1, ("full", 1), 9)],
)
def test_the_search_takes_the_least_recomputation_and_then_the_most_rows(
    memory, layout, most_tries
):
    def compile_for(work):
        tried.append(layout := (work.remat, work.microbatch_size))
        peak = 20 + {"none": 10, "minimal": 4, "full": 1}[work.remat] * work.microbatch_size
        step = SimpleNamespace(layout=layout, execution=Execution())
        return Compiled(step, peak * 2**30 if peak < 700 else math.inf, 0, "program")

    tried, job = [], resolve({"batch_size": 64, "seq_len": 1})
    found = search(job, [MeshShape()], int(memory * 2**30 / 1.02), compile_for)
    assert found.step.layout == layout and len(tried) <= most_tries


@pytest.mark.parametrize(
    ("attention", "workspace", "kernel"),
    [("auto", 1, "cudnn"), ("auto", 99, "xla"), ("cudnn", 99, "cudnn")],
)
def test_xlas_attention_is_tried_where_cudnns_workspace_does_not_fit(attention, workspace, kernel):
    def compile_for(choices):
        execution = place(job, [H100], choices=choices)
        peak = 5 + workspace * (execution.kernel == "cudnn")
        return Compiled(job.step(execution), peak * 2**30, 0, "program")

    job = resolve({"batch_size": 2, "attention": attention, "deterministic": True})
    with pretending(H100):
        execution = search(job, [MeshShape()], 10 * 2**30, compile_for).step.execution
        remedies = autotune.remedies(job, execution)
    assert execution.kernel == kernel and "XLA_CLIENT_MEM_FRACTION" in remedies
    assert ("--attention xla or --no-deterministic" in remedies) == (kernel == "cudnn")


@pytest.mark.parametrize("kind", ["stock", "changed"])
def test_what_was_compiled_ahead_is_not_compiled_again(kind, monkeypatch, caplog):
    monkeypatch.setattr(autotune, "free_on_device", lambda: 2**34)
    model, ids = sharp_model(config(n_layers=1)), np.ones((2, 9), np.int32)
    model.layers[0].attention.window = 3 if kind == "changed" else None
    with jax.log_compiles():
        train(model=model, batches=lambda _: ids, out="run", steps=3, deterministic=True)
    assert len(re.findall(r"Finished XLA compilation of jit\(train_step", caplog.text)) == 1


def test_only_main_memory_counts_as_too_little():
    def compiled(message):
        def lower():
            raise jax.errors.JaxRuntimeError(f"RESOURCE_EXHAUSTED: {message}")

        return compile_ahead(None, SimpleNamespace(lower=lower))

    found = compiled("Ran out of memory in memory space hbm. Used 20.00G of 15.75G hbm.")
    assert found.peak_bytes == 20 * 2**30 and not found.fits(2**40)
    assert compiled("Out of memory while trying to allocate 9 bytes.").peak_bytes == math.inf
    for space in ("vmem", "smem"):
        with pytest.raises(jax.errors.JaxRuntimeError, match=space):
            compiled(f"Ran out of memory in memory space {space}. Used 1.25M of 1.00M {space}.")


def test_running_out_of_memory_names_the_flags_that_help(corpus, minillm, monkeypatch):
    def exhausted(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory allocating 9 bytes.")

    monkeypatch.setattr(loop, "on_devices", exhausted)
    said = minillm(f"{TRAIN} --out run", code=2).err
    assert "not enough memory" in said and "--microbatch-size below 8; --remat full" in said


def test_mfu_is_logged_only_where_it_is_known(corpus, minillm):
    minillm(f"{TRAIN} --out run --peak-tflops 0.5")
    cost = flops_per_token(
        config(vocab_size=300, d_model=32, n_layers=1, n_heads=4, n_kv_heads=4), 32
    )
    expected = np.array(metrics("run", "tokens_per_s")) * cost / 0.5e12
    np.testing.assert_allclose(metrics("run", "mfu"), expected, rtol=0.01)
    said = minillm(f"{TRAIN} --out frozen --peak-tflops 0.5 --freeze embed").err
    assert "MFU is not logged" in said and not metrics("frozen", "mfu")


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--compiler-options xla_no_such_thing=1", "refuses --compiler-options xla_no_such_thing"),
        ("--compiler-options fast", "as NAME=VALUE"),
        ("--attention-block 100", "multiple of 128"),
        ("--peak-tflops 0", "greater than 0"),
    ],
)
def test_bad_settings_are_refused_before_the_data_is_read(flags, cause, minillm):
    assert cause in minillm(f"{TRAIN} --out run {flags}", code=2).err


def test_the_compiler_gets_the_options_and_a_run_remembers_them(corpus, minillm):
    options = "optimization_level=O1 xla_dump_to=dumped xla_dump_hlo_as_text=true"
    minillm(f"{TRAIN} --out run --compiler-options {options}")
    Path("dumped").rename("first")
    minillm("train --out run --steps 3")
    assert list(Path("first").glob("*train_step*")) and list(Path("dumped").glob("*train_step*"))
