"""What is in the step's program for a GPU and a TPU. No device's own compiler sees it here."""

import re

import pytest

from tests.accelerators.lowered import CASES, TIME, TUNED
from tests.support import finish, start

KERNELS = {
    "cuda": ("__cudnn$fmha", r"fmha\w*Softmax(Dropout)?\(", r"fmha\w*Backward\("),
    "tpu": ("splash_mha", "splash_mha_fwd", "splash_mha_dkv"),
}


def faults(program, case, platform):
    anywhere, *passes = KERNELS[platform]
    # Unrolled over microbatches, cuDNN would repeat its dropout.
    lacks_dropout = case.dropout and (platform == "tpu" or case.settings)
    is_fused = case.precision != "float32" and not lacks_dropout
    if is_fused != (anywhere in program) or is_fused != all(re.search(x, program) for x in passes):
        yield "the kernel"
    # cuDNN's mask for packed examples has no axis of heads, and is never in float32.
    for shape in set(re.findall(rf"tensor<((?:\d+x)*{TIME}x{TIME}x\w+)>", program)):
        is_mask = re.fullmatch(rf"(\d+x)?(1x)?{TIME}x{TIME}x(i1|i32|bf16)", shape)
        if not (is_mask and is_fused and case.packed and platform == "cuda"):
            yield f"a matrix of {shape}"
    signature = re.search(r"func.func public @main\((.*?)\) ->", program)[1]
    arguments = [x for x in signature.split("%arg")[1:] if "jax.const" not in x]
    state = arguments[: -5 - case.packed]  # Then the batch, the step and the rate.
    if not state or not all(re.search("aliasing_output|buffer_donor", x) for x in state):
        yield "the donation"
    matmuls = re.findall(r"stablehlo.dot_general.*", program)
    matmuls = [x for x in matmuls if "batching_dims = [0, 1, 2]" not in x]  # Splash's own row sums.
    routers = f"x{case.n_experts}xf32>, "  # Its logits are float32, and so is their gradient.
    matmuls = [x for x in matmuls if routers not in x]
    wanted = r"xf32>, tensor<\w+xf32>\)" if case.precision == "float32" else r"xbf16>, \S+xbf16>\)"
    for line in matmuls or [""]:
        is_highest = "precision = [HIGHEST, HIGHEST]" in line
        if not re.search(wanted, line) or is_highest != (case.precision == "float32"):
            yield f"the precision of {line}"
    if ("ragged_dot" in program) != bool(case.n_experts and platform == "tpu"):
        yield "the product of the experts"
    if "CustomSPMDPartitioning" in program:
        yield "a pointer, which keeps the program out of the cache"


@pytest.mark.slow
@pytest.mark.parametrize("platform", KERNELS)
def test_every_path_lowers_to_the_right_program(platform, tmp_path):
    finish(start(platform, devices=8, module="tests.accelerators.lowered"), seconds=900)
    programs = {case: (tmp_path / case.name).read_text() for case in CASES}
    found = {case.name: list(faults(text, case, platform)) for case, text in programs.items()}
    assert not {name: wrong for name, wrong in found.items() if wrong}

    if platform == "tpu":
        tuned = (tmp_path / TUNED.name).read_text()
        assert not list(faults(tuned, TUNED, platform))
        assert "splash_mha_dq" in programs[CASES[0]] and "splash_mha_dq" not in tuned
        return
    for case, text in programs.items():
        if "__cudnn" in text:
            backward = re.findall(r"custom_call @\S*fmha\w*Backward.* -> \((.*)\)", text)
            assert {results.count("tensor<") for results in backward} == {4}  # None for the mask.
            assert ("fmhaScaleBias" in text) == case.packed
            window = re.search(r"sliding_window_length\\22: 200", text)
            assert bool(window) == bool(case.window)
    [dropping] = [text for case, text in programs.items() if case.dropout and case.window]
    seeds = re.findall(r"dropout_rate\\22: 0.1.*?seed\\22: (\d+)", dropping)
    assert sorted(map(seeds.count, set(seeds))) == [2, 2]  # Each layer's own, in both passes.
