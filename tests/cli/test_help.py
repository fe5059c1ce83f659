import re
import subprocess
from pathlib import Path

import pytest
import tyro

import minillm_jax
from minillm_jax._cli.main import COMMANDS
from minillm_jax._train.settings.config import SETTINGS
from scripts import write_api, write_reference
from tests.support import ROOT


def listed(text):
    """The flags that begin a line of the help, and not those within a description."""
    return re.findall(r"(?m)^[│ ]{1,4}(--[a-z][a-z0-9-]*)", text)


def test_the_version_names_jax_too(minillm):
    assert minillm("--version").out.startswith(f"minillm-jax {minillm_jax.__version__} (jax 0.")


def test_trains_help_has_every_setting_in_a_group(minillm):
    ungrouped, *groups = re.split(r"(?m)^\W*[a-z]+ options\W*$", minillm("train --help").out)
    flags = listed("".join(groups))
    assert sorted(flag[2:].replace("-", "_") for flag in flags) == sorted(SETTINGS)
    assert "--config" in ungrouped and len(groups) > 5


def test_the_api_reference_is_current():
    pytest.importorskip("torch")
    assert write_api.PAGE.read_text(encoding="utf-8") == write_api.page()


def test_the_reference_is_current():
    if f"tyro=={tyro.__version__}\n" not in (ROOT / "requirements/dev.txt").read_text():
        pytest.skip("The page is written with the pinned tyro.")
    assert write_reference.PAGE.read_text(encoding="utf-8") == write_reference.page()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("trai", "train"),
        ("train --lora-r", "--lora-rank"),
        ("train --data x --no-sh", "--no-shuffle"),
        ("train --optimizer ", "adamw muon"),
        ("convert a b --rope-", "--rope-theta --rope-factor"),
        ("plot run --by t", "tokens time"),
        ("train --data ", ""),  # With nothing offered, the shell offers file names.
        ("convert ru", ""),
    ],
)
def test_bash_completes(minillm, typed, offered):
    Path("completion.sh").write_text(minillm("completion bash").out)
    script = 'source completion.sh; COMP_WORDS=("$@") COMP_CWORD=$(($# - 1)); _minillm'
    shell = ["bash", "-c", script + '; echo "${COMPREPLY[@]}"', "", "minillm", *typed.split(" ")]
    assert subprocess.check_output(shell, text=True).strip() == offered


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_in_the_help_is_completed(minillm, name):
    script = minillm("completion bash").out
    completed = re.search(rf"\*' {name} '\*' -'\*\) words='(.*)'", script)[1].split()
    flags = listed(minillm(f"{name} --help").out)
    assert {*flags, "--help"} == {flag for flag in completed if not flag.startswith("--no-")}
