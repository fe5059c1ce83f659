"""--force replaces a model or a store, and nothing else."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import bridge
from minillm_jax._io.paths import locked
from tests.support import TINY, sharp_model

CONVERT, PREPARE = "convert model {} --to llama --force", "prepare corpus.txt --out {} --force"


def everything():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def write(path, content="mine"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(content)


def model_with(name, layout="llama"):
    bridge.save(sharp_model(), "out", layout)
    write(f"out/{name}")


def another_architecture():
    write("out/config.json", '{"model_type": "bert"}')
    save_file({"encoder.weight": np.ones((2, 2), np.float32)}, "out/model.safetensors")


def linked_weights():
    shutil.copytree("model", "out")
    Path("out/model.safetensors").rename("blob")
    Path("out/model.safetensors").symlink_to(Path("blob").resolve())


NOT_OURS = {
    "a file": lambda: write("out"),
    "a folder of notes": lambda: write("out/notes.md"),
    "a backup": lambda: write("out/draft~"),
    "a folder of models": lambda: bridge.save(sharp_model(), "out/a", "jax"),
    "another tool's run": lambda: write("out/run.json", '{"experiment": "mine"}'),
    "another tool's store": lambda: write("out/store.json", '{"format_version": 1}'),
    "a config alone": lambda: write("out/config.json", '{"model_type": "llama"}'),
    "a tokenizer alone": lambda: write("out/tokenizer.json", "{}"),
    "another architecture": another_architecture,
    "a model with a README": lambda: model_with("README.md"),
    "a model under git": lambda: model_with(".git/HEAD"),
    "a model with code": lambda: model_with("pico.py"),
    "notes in a checkpoint": lambda: model_with("checkpoints/0/arrays-0/notes.txt", "jax"),
    "links to weights": linked_weights,
}


@pytest.mark.parametrize("line", [CONVERT, PREPARE])
@pytest.mark.parametrize("name", NOT_OURS)
def test_what_we_could_not_have_written_stays(name, line, corpus, minillm):
    bridge.save(sharp_model(), "model")
    NOT_OURS[name]()
    before = everything()
    assert "--force replaces only" in minillm(line.format("out"), code=2).err
    assert everything() == before


def test_runs_the_working_folder_and_what_is_read_stay(corpus, minillm):
    minillm(f"train --data corpus.txt {TINY} --out run --steps 1")
    minillm("prepare corpus.txt --out store --vocab-size 300")
    minillm("convert run model --to llama")
    minillm("convert run held --to jax")
    Path("link").symlink_to("model")
    with locked("held", ""):
        before = everything()
        for line, cause in {
            CONVERT.format("run"): "holds",
            CONVERT.format("store"): "holds",
            CONVERT.format("held"): "A trainer is running",
            CONVERT.format("link"): "the source",
            CONVERT.format("model/model.safetensors"): "the source",
            CONVERT.format("run/checkpoints/1"): "belongs to a run",
            "convert run model --to llama --force --tokenizer model": "the source",
            PREPARE.format("model"): "holds",
            PREPARE.format("run/tokens"): "belongs to a run",
            PREPARE.format("store --tokenizer store/tokenizer.json"): "the source",
            PREPARE.format(".."): "the source",
        }.items():
            assert cause in minillm(line, code=2).err, line
        assert everything() == before


def test_a_model_in_any_layout_is_replaced_also_through_a_link(minillm):
    bridge.save(sharp_model(), "model")
    Path("real").mkdir()
    Path("out").symlink_to("real")
    for layout in ("pico", "jax", "llama", "pico"):
        minillm(f"convert model out --to {layout} --force")
        assert json.loads(minillm("inspect real --json").out)["layout"] == layout
    assert sorted(path.name for path in Path().iterdir()) == ["model", "out", "real"]


@pytest.mark.parametrize(
    "name", ["run.json", "checkpoints/100/model.pt", "metrics.jsonl", "tokens/notes.txt"]
)
def test_train_leaves_another_tools_folder_alone(name, corpus, minillm):
    write(f"out/{name}", '{"experiment": "mine"}')
    before = everything()
    minillm(f"train --data corpus.txt {TINY} --out out --steps 1", code=2)
    assert before.items() <= everything().items()


def test_train_replaces_only_a_store_that_it_wrote_and_prunes_only_its_own_files(corpus, minillm):
    minillm("prepare corpus.txt --out mine/tokens --vocab-size 280")
    line = f"train --data corpus.txt {TINY} --keep 1 --eval-every 0 --out"
    assert "did not write" in minillm(f"{line} mine --steps 1", code=2).err
    minillm(f"{line} run --steps 1")
    for name in ("1/notes.md", "007/model.pt", "5/model.pt"):
        write(f"run/checkpoints/{name}")
    minillm(f"{line} run --steps 2")
    left = {str(path) for path in Path("run/checkpoints").glob("*/*")}
    theirs = ("1/notes.md", "007/model.pt", "5/model.pt", "2/arrays-0", "2/checkpoint.json")
    assert left == {f"run/checkpoints/{name}" for name in theirs}
