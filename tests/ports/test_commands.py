import json
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.support import ROOT

GUIDE = (ROOT / "docs/porting.md").read_text(encoding="utf-8")
MODELS = (
    "--jax-module examples/porting/port.py:Port --torch-module examples/porting/original.py:trained"
)
PAIR = """
import jax.numpy as jnp, numpy as np, torch
def module():
    return torch.nn.Bilinear(6, 4, 5)
def apply(w, input1, input2):
    return jnp.einsum("ti,ijo,tj->to", input1, w["form"], input2) + w["shift"]
pair = apply, {"form": jnp.zeros((6, 4, 5)), "shift": jnp.zeros(5)}
random = np.random.default_rng(0)
inputs = random.random((60, 6)), random.random((60, 4))
np.savez("inputs.npz", input1=inputs[0], input2=inputs[1])
"""
OWN = "--jax-module pair.py:pair --torch-module pair.py:module"


@pytest.fixture(autouse=True)
def _files():
    shutil.copytree(ROOT / "examples/porting", "examples/porting")
    Path("pair.py").write_text(PAIR)


@pytest.mark.slow
def test_the_guides_commands_print_what_it_shows(minillm):
    commands = re.findall(r"^minillm (.*\$models.*)", GUIDE, re.MULTILINE)
    match, parity = (line.replace("$models", MODELS) for line in commands)
    table, parting = re.findall("\n\n```\n(.*?)```", GUIDE, re.DOTALL)

    def shows(excerpt, out):
        return all(" ".join(x.split()) in " ".join(out.split()) for x in excerpt.split("...\n"))

    assert shows(table, minillm(match).out)
    assert "and the gradients agree" in minillm(parity).out
    assert "Parity holds" in minillm(f"parity {MODELS} --mapping runs/mapping.toml").out
    assert "minillm match" in minillm(f"parity {MODELS}", code=1).out

    port = Path("examples/porting/port.py")
    port.write_text(port.read_text().replace("approximate=False", "approximate=True"))
    assert shows(parting, minillm(parity, code=1).out)
    page = Path("runs/ported.html").read_text(encoding="utf-8")
    assert "approximate=True" in page and "functional.gelu" in page
    report = json.loads(minillm(f"{parity} --json", code=1).out)
    assert report["first_divergence"] == "h.0" and "port.py:" in report["jax_source"]
    assert "--tolerance 1e-3" in minillm(f"match {MODELS} --out wrong.toml", code=1).err
    assert not Path("wrong.toml").exists()


@pytest.mark.slow
def test_the_guides_python(monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path, str(ROOT)])
    names = {}
    exec("".join(re.findall("```python\n(.*?)```", GUIDE, re.DOTALL)), names)
    assert names["report"].ok and names["proved"].report.ok


def test_a_function_with_params_and_float_inputs(minillm):
    minillm(f"match {OWN} --inputs pair.py:inputs --save-weights w.safetensors")
    assert (
        "float32[60, 6], float32[60, 4]"
        in minillm(f"parity w.safetensors {OWN} --inputs inputs.npz").out
    )
    minillm(f"parity w.safetensors {OWN} --inputs inputs.npz --seed 1", code=1)
    assert "are not this port's" in minillm(f"parity w.safetensors {MODELS}", code=2).err


def test_force_replaces_only_what_match_wrote(minillm):
    line = f"match {OWN} --inputs pair.py:inputs"
    minillm(f"{line} --out m.toml --save-weights w.safetensors")
    assert "--force" in minillm(f"{line} --out m.toml", code=2).err
    minillm(f"{line} --out m.toml --save-weights w.safetensors --force")
    for flag, name in (("--out", "mine.toml"), ("--save-weights", "mine.safetensors")):
        Path(name).write_text("mine = 1")
        minillm(f"{line} {flag} {name} --force", code=2)
        assert Path(name).read_text() == "mine = 1"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        (f"match {OWN}", "Give the inputs (--inputs)"),
        (f"match {OWN} --inputs absent.npy", "no file of inputs"),
        (f"match {OWN} --inputs wide.npy", "The PyTorch module failed on"),
        (f"match {OWN} --save-weights folder", "end --save-weights in .safetensors"),
        ("match --jax-module pair.py:module --torch-module pair.py:module", "It comes first"),
        ("match --jax-module pair.py:pair --torch-module pair.py:pair", "Expected a PyTorch"),
        ("parity --jax-module pair.py:pair", "both --jax-module and --torch-module"),
        (f"parity {MODELS} --decode pair.py:module", "must be a pair of functions"),
        (f"match {MODELS} --tolerance 2", "give a relative error below 1"),
        (f"parity {MODELS} --text hello", "text needs a Decoder"),
    ],
)
def test_bad_input_is_refused_by_name(line, words, minillm):
    np.save("wide.npy", np.ones((2, 9)))
    assert words in minillm(line, code=2).err


def test_the_part_that_was_matched_is_saved_if_that_is_asked(minillm):
    Path("pair.py").write_text(PAIR.replace('+ w["shift"]', '+ jnp.cos(w["shift"])'))
    minillm(f"match {OWN} --inputs pair.py:inputs --out m.toml --save-partial part.toml", code=1)
    assert '# "shift" = ' in Path("part.toml").read_text() and not Path("m.toml").exists()
