"""The CPU's kernels compute what the plain forms compute, however they are built and run."""

import platform
import re
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from minillm_jax import _ops as ops
from minillm_jax._ops import cpu
from minillm_jax._ops.dropout import Dropout
from minillm_jax._ops.execution import Execution
from minillm_jax._ops.visibility import Visibility
from tests.ops import kernel_cases as cases
from tests.ops.kernel_cases import CASES, check, fast, name_of, normal, result
from tests.support import error, finish, start

pytestmark = pytest.mark.optimized


@pytest.fixture(autouse=True)
def _as_without_amx(monkeypatch):
    monkeypatch.setattr(cpu, "has_amx", lambda: False)


@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_each_kernel_is_the_plain_form_gradients_included(case):
    for precision in cases.LIMITS:
        function, inputs = case[0](fast(precision), *case[1:])
        traced = jax.jit(function).trace(*inputs)
        assert "minillm_" in str(traced.jaxpr)
        check(case, traced.lower().compile()(*inputs), precision)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=name_of)
def test_the_plain_form_runs_in_bfloat16_as_on_an_accelerator(case):
    check(case, result(case, Execution("mixed")), "mixed")


@pytest.mark.parametrize("sizes", [(1, 300, 515), (131, 901, 277)])
def test_a_product_of_bfloat16s_is_summed_in_float32(sizes):
    x, weight = (one.astype(jnp.bfloat16) for one in normal(sizes[:2], sizes[:0:-1]))
    found = jax.jit(lambda *x: ops.linear(fast("mixed"), *x, out=jnp.float32))(x, weight)
    assert error(found, x.astype(np.float64) @ weight.astype(np.float64).T) < 1e-6


@pytest.mark.parametrize(
    "case",
    [(cases.linear, 131, 901, 277), (cases.linear, 17, 17, 90), (cases.loss, 37, 24, 2051)],
    ids=name_of,
)
def test_with_amx_xla_multiplies_and_widens_no_side(case, monkeypatch):
    monkeypatch.setattr(cpu, "has_amx", lambda: True)
    function, inputs = case[0](fast("mixed"), *case[1:])
    compiled = jax.jit(function).lower(*inputs).compile()
    check(case, compiled(*inputs), "mixed")
    dtypes = dict(re.findall(r"%(\S+) = (\w+)\[", program := compiled.as_text()))
    assert [dtypes[left] for left in re.findall(r" dot\(%(\S+),", program)] == ["bf16"] * 3


def test_huge_scores_and_logits_stay_finite():
    attend, (segments, q, k, v) = cases.attention(fast(), 130, 2, 1, 8)
    found = jax.jit(attend)(segments, 1e6 * q, k, v)
    assert all(np.isfinite(x).all() for x in found)
    assert (
        error(found[0], cases.attention(Execution(), 130, 2, 1, 8)[0](None, 1e6 * q, k, v)[0])
        < 1e-3
    )
    case = (cases.loss, 9, 16, 97, None, 1000)
    assert max(map(error, result(case, fast()), result(case, Execution()))) < 1e-5


@pytest.mark.parametrize("precision", cases.LIMITS)
@pytest.mark.parametrize(
    ("case", "inputs"),
    [
        ((cases.linear, 3, 33, 9), (0, 1)),
        ((cases.linear, 40, 33, 9), (0, 1)),
        ((cases.attention, 70, 2, 1, 8), (1, 2, 3)),
        ((cases.cached, 1, 2, 1, 8, 20), (0, 1, 2)),
        ((cases.loss, 5, 8, 97), (0, 1, 2)),
    ],
    ids=lambda x: name_of(x) if callable(x[0]) else "",
)
def test_a_nan_in_gives_a_nan_out(case, inputs, precision):
    function, clean = case[0](fast(precision), *case[1:])
    compiled = jax.jit(function)
    for which in inputs:
        spoilt = clean[which].copy()
        spoilt.flat[-1] = np.nan
        out, *gradients = compiled(*clean[:which], spoilt, *clean[which + 1 :])
        assert jnp.isnan(out).any() and any(jnp.isnan(x).any() for x in (*gradients, out)[:3])


def test_shapes_that_a_kernel_would_misread_go_to_xla():
    q, k, v = normal((2, 9, 4, 8), (2, 9, 2, 8), (2, 9, 2, 5))
    found, expected = (
        ops.attention(q, k, v, Visibility(), Dropout(), run) for run in (fast(), Execution())
    )
    assert error(found, expected) < 1e-6
    attend, (*new, cache, slot, mask) = cases.cached(fast(), 1, 2, 1, 8, 20)
    halves = jax.tree.map(lambda x: x.astype(np.float16), cache)
    assert "minillm_" not in str(jax.make_jaxpr(attend)(*new, halves, slot, mask))
    with pytest.raises(ValueError, match="does not match"):
        ops.linear(fast(), *normal((20, 8), (4, 9)))


def in_a_process(*flags, **environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in environment.items():
            patch.setenv(name, value)
        return finish(start(" ".join(flags), module="tests.ops.kernel_cases"))


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_number_of_threads():
    # XLA sizes its pool by NPROC if that is set, and otherwise by the cores that it may use.
    one, many = (in_a_process(NPROC=count).split()[-2:] for count in ("1", "7"))
    assert one[0] == many[0] and int(many[1]) > int(one[1])


@pytest.mark.slow
@pytest.mark.parametrize("level", ["x86-64", "x86-64-v3"])
def test_the_builds_for_older_cpus(level):
    if platform.machine() != "x86_64" or "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("This CPU has no AVX2.")
    assert in_a_process(f"-march={level}")


@pytest.mark.slow
def test_address_sanitizer_finds_nothing():
    def library(name):
        return subprocess.check_output(["c++", f"-print-file-name={name}"], text=True).strip()

    preloaded = f"{library('libasan.so')} {library('libstdc++.so')}"
    said = in_a_process(
        "-fsanitize=address", "-O1", LD_PRELOAD=preloaded, ASAN_OPTIONS="detect_leaks=0"
    )
    assert "AddressSanitizer" not in said
