import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="It sends the last commit.")
def test_the_flags_reach_every_host_as_they_were_typed(tmp_path):
    """With stand-ins for gcloud, which notes its arguments, and for the installed command."""
    for file in (tmp_path / "gcloud", tmp_path / "minillm-env/bin/minillm"):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!{sys.executable}\nimport json, sys\nprint(json.dumps(sys.argv[1:]))\n")
        file.chmod(0o755)
    flags = ["--out", "gs://b/it's $HOME; `x`"]
    path = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    command = [ROOT / "scripts/launch_tpu", "slice", "zone-a", *flags]
    output = subprocess.check_output(command, env=os.environ | path, text=True)
    calls = [json.loads(line) for line in output.splitlines()[:3]]
    assert all(call[-2:] == ["--zone=zone-a", "--worker=all"] for call in calls)
    subprocess.run(["bash", "-c", calls[2][-3].removeprefix("--command=") + " wait"], check=True)
    assert json.loads(Path("train.log").read_text()) == ["train", *flags]
