"""`scripts/check_accelerator`. CI runs its checks themselves, on a CPU."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from minillm_jax._train.settings.parse import checked
from scripts.accelerator import speed
from scripts.accelerator.report import Report
from tests.accelerators.lowered import Case, lowered
from tests.support import ROOT


def check(*flags, python=sys.executable):
    command, environment = [ROOT / "scripts/check_accelerator", *flags], {"PYTHON": str(python)}
    return subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)


def test_every_missing_package_is_named_at_once():
    venv.create("bare")
    done = check(python=Path("bare/bin/python").absolute())
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert {"jax", "pydantic", "tyro", "gguf"} <= {*done.stderr.split()}


@pytest.mark.slow
def test_only_the_parts_that_are_named_run():
    assert check("--only", "parity").returncode == 0
    rows = [x for x in Path("accelerator.md").read_text().splitlines() if x.endswith("ok |")]
    assert len(rows) == 2 and all("logits" in row for row in rows)


def crashes_after_one_result():
    yield 1
    os._exit(9)


def test_a_result_is_kept_though_its_process_crashes_later():
    found = list(Report(Path("report.md"), 5).each_of(crashes_after_one_result))
    assert found == [1, "failed: its process ended with code 9"]


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
def test_each_lever_is_a_setting_of_train(platform):
    for lever in speed.levers(platform, 8):
        settings = {name: x for name, x in lever.items() if not name.isupper()}
        assert checked(settings, speed.as_typed(lever)).keys() == settings.keys()


@pytest.mark.slow
def test_each_plain_form_that_is_timed_is_another_program():
    def program(*names):
        with speed.plain_forms(names):
            return lowered(Case(), "cuda")

    assert program() == program()
    assert len({program(), *map(program, speed.GPU_FORMS)}) == 1 + len(speed.GPU_FORMS)
