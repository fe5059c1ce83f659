"""The manual's `sh` and `python` blocks are run. Its `bash` and `py` blocks are illustrations."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bridge
from tests.support import ROOT, config, sharp_model

PAGES = {
    str(page.relative_to(ROOT)): page.read_text(encoding="utf-8")
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
SMOLLM2 = re.compile(r"HuggingFaceTB/SmolLM2-135M(-Instruct)?")
GPT2 = "openai-community/gpt2"
FROM_A_PRESET = re.compile(r"minillm train (?=--preset demo|--data|--module)")
CHECKED_WITH_ITS_OUTPUT = "docs/porting.md"  # By tests/ports/test_commands.py.


def code(page, language):
    return "".join(re.findall(rf"(?ms)^```{language}\n(.*?)^```$", PAGES[page]))


def pages_with(language):
    pages = [x for x in PAGES if code(x, language) and x != CHECKED_WITH_ITS_OUTPUT]
    marks = {x: [pytest.mark.hub] * bool(SMOLLM2.search(code(x, language))) for x in pages}
    marks |= {x: [pytest.mark.hub] for x in pages if GPT2 in code(x, language)}
    marks["README.md"] = [pytest.mark.optimized]
    return [pytest.param(page, marks=marks[page]) for page in pages]


def at_a_tiny_size(script):
    if SMOLLM2.search(script):
        shape = config(vocab_size=49152, d_model=64, n_heads=4, n_layers=1, context_len=512)
        tokenizer = "HuggingFaceTB/SmolLM2-135M-Instruct"
        bridge.save(sharp_model(shape), "tiny", "llama", dtype="bfloat16", tokenizer=tokenizer)
    if GPT2 in script:
        import transformers

        small = transformers.GPT2Config(n_embd=16, n_head=2, n_layer=1, n_positions=128)
        transformers.GPT2LMHeadModel(small).save_pretrained("tiny")
        transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained("tiny")
    script = script.replace(GPT2, "tiny")
    if "--cooldown-from" in script:  # No later command there depends on what was learnt.
        script = re.sub(r"(--steps|--cooldown-steps|--eval-every) (\d)\d\d\b", r"\1 \2", script)
        script = script.replace('"$library"/*.py', '"$library"/a*.py')
    script = SMOLLM2.sub(str(Path("tiny").resolve()), script)
    return FROM_A_PRESET.sub("minillm train --n-layers 1 --batch-size 2 ", script)


def run(*command):
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", "README.md")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT)}
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_run(page, monkeypatch):
    pytest.importorskip("peft")
    monkeypatch.setenv("JAX_DISABLE_MOST_OPTIMIZATIONS", str(page != "README.md"))
    run("bash", "-euxc", at_a_tiny_size(code(page, "sh")))


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_runs(page):
    pytest.importorskip("torch")
    run("python", "-c", at_a_tiny_size(code(page, "python")))


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```$", "", PAGES[page])
    for file, anchor in re.findall(r"]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = ((ROOT / page).parent / file).resolve() if file else ROOT / page
        assert target.exists(), file
        if anchor:
            titles = re.findall(r"(?m)^#+ (.*)", target.read_text(encoding="utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"({page})" not in PAGES["README.md"]] == ["README.md"]
