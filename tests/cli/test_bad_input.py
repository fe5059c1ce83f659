import re
import subprocess
import sys
from pathlib import Path

import pytest

from minillm_jax._cli.main import COMMANDS
from tests.support import write_lines

TRAIN = "train --out run --data corpus.txt"


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "no command 'trian'"),
        ("train --data corpus.txt", "Give --out"),
        ("train --out run", "Give --data"),
        ("train --out run --data missing.txt", "no data at missing.txt"),
        ("train --out run --data empty.txt", "empty"),
        ("train --out run --data blank.txt", "empty"),
        ("train --out run --data short.txt", "give more data"),
        ("train --out run --data ids.jsonl", "token id 5000"),
        ("train --out corpus.txt --data corpus.txt", "is a file"),
        (f"{TRAIN} --data short.txt", "--data is given twice"),
        (f"{TRAIN} --n-heads 5", "5 heads do not divide"),
        (f"{TRAIN} --d-model 28", "head size is 7"),
        (f"{TRAIN} --seq-len 129", "past the model's context of 128"),
        (f"{TRAIN} --preset pico", "pico-tiny"),
        (f"{TRAIN} --steps 0", "steps is 0"),
        (f"{TRAIN} --lr nan", "lr is nan"),
        (f"{TRAIN} --microbatch-size 3", "choose one of [1, 2, 4, 8, 16]"),
        (f"{TRAIN} --mesh model=2", "write it as data=2"),
        (f"{TRAIN} --coordinator 127.0.0.1:1", "--num-processes"),
        (f"{TRAIN} --config misspelt.toml", "Did you mean 'batch_size'"),
        (f"{TRAIN} --config typed.toml", "steps is 'many'"),
        (f"{TRAIN} --config corpus.txt", "not valid TOML"),
        (f"{TRAIN} --init missing.pt", "no checkpoint at missing.pt"),
        ("generate missing --prompt a", "no checkpoint at missing"),
        ("convert missing out --to llama", "no checkpoint at missing"),
        ("inspect .", "holds no weights"),
        ("plan --topology v5e-7", "v5e-8"),
    ],
)
def test_bad_input_gets_exit_code_2_and_its_cause(line, cause, corpus, minillm):
    files = {
        "empty.txt": "",
        "blank.txt": " \n\n",
        "short.txt": "Too short.",
        "misspelt.toml": "batchsize = 4",
        "typed.toml": 'steps = "many"',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    write_lines("ids.jsonl", [{"input_ids": [1, 5000]}])
    outcome = minillm(line, code=2)
    assert cause in outcome.err and not outcome.out


@pytest.mark.parametrize("command", COMMANDS)
def test_help_explains_every_flag_without_loading_jax(command):
    program = (
        "import sys; from minillm_jax._cli.main import run;"
        f"sys.exit(run(['{command}', '--help']) or 'jax' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, encoding="utf-8", check=True
    )
    entries = re.split(r"\n│ (?=--[a-z-]+[ ,].*│|-h|[A-Z]+  )", done.stdout)[1:]
    assert len(entries) > 1
    assert all(re.search(r"\S\.\s|show this help", entry) for entry in entries)
