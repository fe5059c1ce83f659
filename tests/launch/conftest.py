import json
import os
import sys
from pathlib import Path

import pytest

from minillm_jax._launch import supervise

# A host installs nothing. Its environment's Python is ours, with this checkout out of its sight.
PYTHON3 = """#!/bin/bash
[ "$1" = -m ] || exec {python} -S "$@"
echo "$@" >> installed
mkdir -p minillm-env/bin && cd minillm-env/bin
printf '#!/bin/bash\\nPYTHONPATH=$PYTHONPATH:{packages} exec {python} -S "$@"' > python
chmod +x python
"""


class Cloud:
    def __init__(self, root):
        self.root = root

    def calls(self, verb=""):
        lines = (self.root / "calls").read_text() if (self.root / "calls").exists() else ""
        return [call for call in map(json.loads, lines.splitlines()) if verb in call[1]]

    def make_active(self):
        (self.root / "state").write_text(json.dumps({"state": "ACTIVE"}))


@pytest.fixture
def cloud(tmp_path, monkeypatch):
    """With no slice yet. The user works in a folder beside it."""
    root, stand_in = tmp_path / "cloud", Path(__file__).with_name("gcloud.py")
    packages = ":".join(x for x in sys.path if x.endswith("site-packages"))
    programs = {
        "bin/python3": PYTHON3.format(python=sys.executable, packages=packages),
        "sdk/gcloud": f'#!/bin/bash\nexec {sys.executable} -S {stand_in} "$@"',
    }
    for name, text in programs.items():
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text(text)
        (root / name).chmod(0o755)
    (tmp_path / "home/project").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "home/project")
    monkeypatch.setenv("CLOUD", str(root))
    monkeypatch.setenv("PATH", f"{root}/sdk:{os.environ['PATH']}")
    monkeypatch.setattr(supervise, "PAUSE", 0.05)
    return Cloud(root)
