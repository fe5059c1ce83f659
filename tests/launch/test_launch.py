"""`minillm launch`, against a stand-in for gcloud whose two hosts really run the work."""

import inspect
import json
import re
import socket
import tomllib
from pathlib import Path

import pytest

from minillm_jax._cli import launch
from minillm_jax._launch import files
from minillm_jax._train.settings.config import SETTINGS
from tests.accelerators.test_hosts import under_srun
from tests.data.words import write_files
from tests.support import ROOT, TEXT, TINY, metrics

LAUNCH = "launch slice zone-a"
CREATE = f"{LAUNCH} --accelerator-type v5e-8 --spot"
# It counts its starts, and at each does what its arguments say for that start.
SCRIPT = """
import os, pathlib, sys, time
cloud, host = pathlib.Path(os.environ["CLOUD"]), pathlib.Path.home().name
with open(cloud / f"starts-{host}", "a") as starts:
    starts.write("x")
mine = (cloud / f"starts-{host}").read_text()
event = sys.argv[len(mine)]
if event in ("finish", "fail"):
    print("the result")
    sys.exit(event == "fail" and "error: no data")
print("Training 9 parameters on 8 x TPU", file=sys.stderr)
while [x.read_text() for x in cloud.glob("starts-*")] != [mine] * 2:
    time.sleep(0.1)
time.sleep(1)
if host == "host-0":
    (cloud / event).touch()
time.sleep(200)
"""


@pytest.fixture
def script(cloud):
    """Started as `python script.py`, since importing JAX for every start would take a minute."""
    Path("script.py").write_text(SCRIPT)
    python3 = cloud.root / "bin/python3"
    skip = '[ "$1" = -m ] && shift 2\\n'
    python3.write_text(python3.read_text().replace("\\nPYTHONPATH", f"\\n{skip}PYTHONPATH"))
    return "script.py"


def sent(*words, send=(), requirements=None):
    work = launch._work(words, list(send), [], requirements, False)
    return sorted(str(x.relative_to(Path.cwd().parent)) for x in work.files), work.command


def test_a_command_takes_the_files_that_it_names_and_no_others(cloud):
    home = Path.cwd().parent
    write_files(
        {
            "run.toml": f'module = "{home}/lib/model.py:Net"\nchat_template = "chat.jinja"',
            "../lib/model.py": "import os, layers, wandb\nfrom parts import mlp",
            **{"../lib/layers.py": "def f():\n  import rope", "../lib/rope.py": "import layers"},
            **dict.fromkeys(
                ["../lib/parts/mlp.py", "../lib/unused.py", "../lib/wandb/run/old.py"], ""
            ),
            **dict.fromkeys(["chat.jinja", "text/a.txt", "text/.env", "demo/notes", "b-1.txt"], ""),
        },
    )
    flags = ["--config=run.toml", "--preset", "demo", "--data", "text", "b-*", "gs://b/c"]
    found, command = sent(*flags, "--out", "gs://b/run")
    code = ["lib/layers.py", "lib/model.py", "lib/parts/mlp.py", "lib/rope.py"]
    assert found == code + [
        f"project/{x}" for x in ("b-1.txt", "chat.jinja", "run.toml", "text/a.txt")
    ]
    assert command[2:] == [*flags, "--out", "gs://b/run", "--module", "../lib/model.py:Net"]


def test_a_checkpoint_and_token_files_take_what_is_read_beside_them(cloud):
    needed = ["a.bin", "a.idx", "b.bin", "b.idx", "model.pt", "model.tokenizer.json"]
    write_files(dict.fromkeys([*needed, "model.log", "llama/notes"], ""))
    found, _ = sent("eval", "--json", "model.pt", "--layout", "llama", "--data", "a.bin", "b")
    assert found == [f"project/{x}" for x in needed]
    assert sent("generate", "--prompt=llama", "owner/name")[0] == []
    write_files({"a.py": "", "config.json": "private"})
    assert sent("a.py", "a.bin")[0] == ["project/a.bin", "project/a.idx", "project/a.py"]


def test_a_script_takes_single_files_and_what_it_is_sent(cloud):
    write_files(dict.fromkeys(["a.py", "a.json", "run/big", "more/b", "needs.txt"], ""))
    words = ["a.py", f"--settings={Path.cwd()}/a.json", "--out", "run", "x" * 999]
    found, command = sent(*words, send=["more"], requirements="needs.txt")
    assert found == [f"project/{x}" for x in ("a.json", "a.py", "more/b", "needs.txt")]
    assert command[3:] == ["a.py", "--settings=a.json", *words[2:]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"{CREATE} absent.py", "There is no absent.py"),
        (f"{CREATE} broken.py", "line 1, is not Python"),
        (f"{CREATE} --data big --out gs://b/run", "put it in a bucket"),
        (f"{CREATE} --data corpsu --out gs://b/run", "There is no corpsu"),
        (f"{CREATE} --module modle.py:Net --out gs://b/run", "There is no modle.py"),
        (f"{CREATE} --module pkg.model:Net --out gs://b/run", "as FILE.py:NAME"),
        (f"{CREATE} eval gs://b/run --data gs://b/data --bogus", "bogus"),
        (f"{CREATE} --out run", "would be lost with the slice"),
        (f"{CREATE} --retries 1 --out /disk/run", "would be lost with the slice"),
        (f"{CREATE} --out gs://b/run --steps -1", "steps is -1"),
        (f"{CREATE} --env KEY=1 fine.py", "name of a variable"),
        (f"{CREATE} parity run", "cannot run on a slice"),
        (f"{LAUNCH} --retries 2 fine.py", "give --accelerator-type"),
        (f"{LAUNCH} --accelerator-type v9-8 fine.py", "--runtime-version"),
        ("launch slice --out gs://b/run", "NAME and ZONE"),
        ("launch slice fine.py x", "cannot name a slice or a zone"),
        (LAUNCH, "either the work or --stop"),
    ],
)
def test_bad_input_is_refused_before_money_is_spent(line, cause, cloud, minillm, monkeypatch):
    write_files({"broken.py": "def", "fine.py": "", "big": "x" * 11})
    monkeypatch.setattr(files, "LARGEST", 10)
    assert cause in minillm(line, code=2).err and not cloud.calls()


def test_no_flag_of_ours_hides_one_of_trains():
    assert not inspect.signature(launch.command).parameters.keys() & SETTINGS.keys()


def test_the_pinned_versions_cover_every_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    pins = Path(files.__file__).with_name("requirements.txt").read_text()
    for wanted in project["dependencies"] + project["optional-dependencies"]["tpu"]:
        assert "\n" + re.match(r"[\w-]+", wanted)[0].replace("_", "-") + "==" in pins


@pytest.mark.slow
def test_words_and_tokens_reach_every_host_as_they_were_typed(cloud, minillm, monkeypatch):
    cloud.make_active()
    monkeypatch.setenv("HF_TOKEN", "hf_secret")
    monkeypatch.setenv("OTHER", "private")
    code = "print(json.dumps([sys.argv, helper.X, *map(os.environ.get, ['HF_TOKEN', 'OTHER'])]))"
    write_files({"a.py": f"import helper, json, os, sys\n{code}", "helper.py": "X = 3"})
    words = ["a.py", "--retries", "it's $HOME; `x`", "--help", "--data", "--data", "--", "é"]
    found = minillm(LAUNCH, *words).out.splitlines()
    assert list(map(json.loads, found)) == [[words, 3, "hf_secret", None]] * 2
    assert {call[0] for call in cloud.calls()} == {"tpu-vm"}  # Nothing is created unasked.
    everything = (x for x in cloud.root.rglob("*") if x.is_file() and x.name != "train.log")
    assert {x.name for x in everything if b"hf_secret" in x.read_bytes()} == {"stdout"}


def test_work_that_fails_is_not_reported_as_started(cloud, script, minillm):
    cloud.make_active()
    assert minillm(f"{LAUNCH} {script} finish").out == "the result\n" * 2
    said = minillm(f"{LAUNCH} {script} - fail", code=1).err
    assert "error: no data" in said and "exit code 1" in said and "Started" not in said


def test_a_busy_slice_is_left_alone_until_it_is_stopped(cloud, script, minillm):
    assert "Started" in minillm(f"{CREATE} {script} wait").err
    assert "Work is running" in minillm(f"{CREATE} --delete {script} - finish", code=2).err
    minillm(f"{LAUNCH} --stop")
    assert (cloud.root / "host-1/minillm-job/exit").read_text() == "143"
    assert len(cloud.calls("create")) == 1 and not cloud.calls("delete")


@pytest.mark.parametrize(
    ("events", "code", "created", "words"),
    [
        ("preempt preempt finish", 0, 3, "retry 2 of 2"),
        ("restart finish", 0, 1, "retry 1 of 2"),
        ("preempt preempt preempt", 1, 3, "no retry is left"),
        ("preempt fail", 1, 2, "error: no data"),
        ("delete-by-hand", 0, 1, "has stopped"),
    ],
)
@pytest.mark.slow
def test_a_slice_is_made_again_only_after_a_preemption_and_only_so_often(
    events, code, created, words, cloud, script, minillm
):
    line = f"{CREATE} --retries 2 --create-flag=--service-account=a@b {script} {events}"
    said = minillm(line, code=code).err
    assert words in said and "costs money" in said
    assert len((cloud.root / "starts-host-0").read_text()) == len(events.split())
    kind = ["--accelerator-type=v5litepod-8", "--spot", "--service-account=a@b"]
    assert [call[4:7] for call in cloud.calls("create")] == [kind] * created
    assert len(cloud.calls("delete")) == created - 1


def test_delete_leaves_nothing_to_pay_for(cloud, script, minillm):
    minillm(f"{CREATE} --delete {script} finish")
    assert not (cloud.root / "state").exists()


def test_delete_also_takes_a_new_slice_on_which_nothing_could_start(cloud, script, minillm):
    python3 = cloud.root / "bin/python3"
    python3.write_text(python3.read_text().replace('echo "$@" >> installed', "exit 1"))
    assert "this failed: python3 -m pip" in minillm(f"{CREATE} --delete {script}", code=2).err
    assert not (cloud.root / "state").exists()


def test_a_launch_removes_what_the_last_one_sent_and_nothing_that_it_wrote(cloud, script, minillm):
    cloud.make_active()
    write_files(dict.fromkeys(["text/a", "text/bad", "text/rows"], "mine"))
    minillm(f"{LAUNCH} --send text {script} finish")
    work = cloud.root / "host-0/minillm-work"
    write_files({work / "text/rows": "appended", work / "result": "kept"})
    Path("text/bad").unlink()
    minillm(f"{LAUNCH} --send text {script} - finish")
    assert {x.name: x.read_text() for x in work.glob("text/*")} == {"a": "mine", "rows": "mine"}
    [aside] = work.parent.glob("minillm-replaced/*/minillm-work/text/*")
    assert (aside.read_text(), (work / "result").read_text()) == ("appended", "kept")


def test_a_passing_fault_of_gcloud_does_not_end_the_wait(cloud, script, minillm):
    (cloud.root / "hiccup").touch()
    assert "UNAVAILABLE" in minillm(f"{CREATE} {script} finish").err


def test_a_request_that_fails_is_not_made_again(cloud, script, minillm):
    (cloud.root / "no-quota").touch()
    assert "Quota exceeded" in minillm(f"{CREATE} --retries 5 {script} finish", code=2).err
    assert len(cloud.calls("create")) == 1


@pytest.mark.isolated
def test_a_script_for_one_machine_trains_and_saves_on_two_hosts(cloud, minillm, monkeypatch):
    if [name for _, name in socket.if_nameindex() if name.startswith(("e", "w"))]:
        pytest.skip("It runs only under scripts/offline.")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        joining = under_srun("NUMBER") | {"JAX_COORDINATOR_PORT": probe.getsockname()[1]}
    monkeypatch.setenv("ON_THE_HOSTS", json.dumps(joining))
    code = f"""import sys, bridge, minillm_jax
from flax import nnx
model = minillm_jax.Decoder(minillm_jax.ModelConfig.preset("demo", n_layers=1), rngs=nnx.Rngs(0))
settings = dict(data=sys.argv[1], steps=2, batch_size=2, seq_len=8, mesh="fsdp=2")
model = minillm_jax.train(model=model, out="{cloud.root}/run", **settings)
bridge.save(model, "{cloud.root}/llama")
"""
    module = "from minillm_jax import Decoder\nclass Mine(Decoder): pass"
    write_files({"mine.py": code, "corpus.txt": TEXT, "model.py": module})
    assert "has finished" in minillm(f"{CREATE} --retries 1 mine.py corpus.txt").err
    assert len(metrics(cloud.root / "run")) == 2 and (cloud.root / "llama/config.json").exists()
    flags = f"--module model.py:Mine --data corpus.txt {TINY} --steps 1 --out {cloud.root}/second"
    minillm(f"{LAUNCH} {flags}")
    assert "on 2 x cpu" in (cloud.root / "host-1/train.log").read_text().split("Joining")[-1]
    minillm(f"{LAUNCH} --stop")
