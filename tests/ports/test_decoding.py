import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import InputError
from tests.ports.language import IDS, Model, Port, params_of
from tests.ports.test_faults import code_at


def check(port, against_torch=True, decode=None):
    module = Model(port.window)
    options = {"params": params_of(module), "decode": decode or port.decode}
    return bridge.parity(port, module if against_torch else None, IDS, **options)


@pytest.mark.parametrize("against_torch", [True, False])
def test_right_steps_pass_with_a_short_and_a_long_prefill_and_with_padding(against_torch):
    report = check(Port(), against_torch)
    names = [row.name for row in report.rows if row.level == "cache"]
    assert report.ok and "cached steps agree" in report.finding
    assert len(names) == 3 and names[2].endswith("with left padding")


@pytest.mark.slow
@pytest.mark.parametrize("against_torch", [True, False])
@pytest.mark.parametrize(
    ("fault", "first", "code", "is_padded"),
    [("window", 10, ("scores", "softmax"), False), ("positions", 2, ("cos(",), True)],
)
def test_a_fault_of_the_steps_alone_is_placed(fault, first, code, is_padded, against_torch):
    report = check(Port(in_steps=[fault]), against_torch)
    assert not report.ok and report.differing_positions[0] == first
    assert any(word in code_at(report.jax_source) for word in code)
    assert ("left padding" in report.finding) == is_padded
    assert report.first_divergence == ("layers.0" if against_torch else None)


@pytest.mark.slow
def test_the_steps_go_past_a_window_that_the_input_does_not_reach():
    assert check(Port(in_steps=["window"], window=70)).differing_positions[0] == 70


def test_a_step_may_give_the_last_logits_alone_and_take_no_mask():
    port = Port()

    def step(p, cache, ids, positions, start):
        logits, cache = inner(p, cache, ids, np.ones(ids.shape), positions, start)
        return logits[:, -1], cache

    new_cache, inner = port.decode
    report = check(port, decode=(new_cache, step))
    assert report.ok and "left padding" in report.unexercised


@pytest.mark.parametrize(
    ("decode", "words"),
    [(Port().step, "pair of functions"), ((Port().new_cache, lambda p, c, ids: ids), "two things")],
)
def test_a_step_of_another_form_is_refused(decode, words):
    with pytest.raises(InputError, match=words):
        check(Port(), decode=decode)


def test_the_command_needs_no_torch_module(minillm):
    Path("own.py").write_text(
        "from tests.ports.language import *\n"
        "port = Port(), params_of(Model())\n"
        "decode = Port(in_steps=['gelu']).decode\n"
    )
    line = "parity --jax-module own.py:port --decode own.py:decode --inputs own.py:IDS"
    report = json.loads(minillm(f"{line} --json --report page.html", code=1).out)
    assert "gelu" in code_at(report["jax_source"]) and report["differing_positions"][0] == 5
    assert "In the steps:" in minillm(line, code=1).out
