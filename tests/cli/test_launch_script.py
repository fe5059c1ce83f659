"""With stand-ins for gcloud, which runs the last command here, and for the installed trainer."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.skipif(not (ROOT / ".git").exists(), reason="It sends the last commit.")

GCLOUD = """
import json, shutil, subprocess, sys
print(json.dumps(sys.argv[1:]), file=open("calls", "a"))
if sys.argv[4] == "scp":
    shutil.copy(sys.argv[6], ".")
elif "nohup" in sys.argv[6]:
    sys.exit(subprocess.call(["bash", "-c", sys.argv[6].removeprefix("--command=")]))
"""
TRAINER = """
import json, os, sys
print(json.dumps([os.environ.get("HF_TOKEN"), *sys.argv[1:]]), flush=True)
sys.exit("error: no data") if "--bad" in sys.argv else print("Training 9 parameters on 8 x TPU")
"""


def launch(*flags):
    for name, code in (("gcloud", GCLOUD), ("minillm-env/bin/minillm", TRAINER)):
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(f"#!{sys.executable}{code}")
        Path(name).chmod(0o755)
    environment = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "HF_TOKEN": "hf_secret"}
    command = [ROOT / "scripts/launch_tpu", "slice", "zone-a", *flags]
    return subprocess.run(command, env=os.environ | environment, text=True, capture_output=True)


def test_the_flags_and_the_token_reach_every_host_as_they_were_typed():
    flags = ["--out", "gs://b/it's $HOME; `x`"]
    assert "Started" in launch(*flags).stdout
    calls = Path("calls").read_text()
    assert all(json.loads(x)[-2:] == ["--zone=zone-a", "--worker=all"] for x in calls.splitlines())
    assert "hf_secret" not in calls and not Path("minillm-hub-token").exists()
    assert json.loads(Path("train.log").read_text().splitlines()[0]) == [
        "hf_secret",
        "train",
        *flags,
    ]


def test_a_trainer_that_fails_is_not_reported_as_started():
    assert launch("--good").returncode == 0  # What it left in the log must not count.
    failed = launch("--bad")
    assert failed.returncode == 1 and "no data" in failed.stderr and "Started" not in failed.stdout
