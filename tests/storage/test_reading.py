"""What was written can be read, and what cannot be read is not called damaged."""

import errno
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tensorstore

import bridge
from minillm_jax import InputError
from minillm_jax._checkpoint import checkpoint_writer
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store import integrity
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._io.paths import locate
from tests.support import ROOT, TINY, assert_same_bits, metrics, sharp_model, stored_state

TRAIN = f"train --data corpus.txt {TINY} --n-layers 1 --schedule-steps 6 --save-every 2"


def files(folder):
    return {
        str(p.relative_to(folder)): p.read_bytes() for p in Path(folder).rglob("*") if p.is_file()
    }


@pytest.fixture(scope="module")
def _trained(tmp_path_factory):
    return tmp_path_factory.mktemp("trained") / "run"


@pytest.fixture
def run(_trained, corpus, minillm):
    """With checkpoints 2 and 4."""
    if not _trained.exists():
        minillm(f"{TRAIN} --steps 4 --out", _trained)
    return Path(shutil.copytree(_trained, "run"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["[lr=3e-4]", "a\\b *?#%41 'x'", "日本\n$x~", os.fsdecode(b"caf\xe9"), "gs:/x.__lock"]
)
def test_any_path_trains_resumes_and_converts(name, corpus, minillm):
    Path(name).mkdir(parents=True)
    shutil.copy(corpus, f"{name}/a.txt")
    line = TRAIN.replace("--data corpus.txt", "")
    for steps in (2, 4):
        minillm(f"{line} --steps {steps} --data", f"{name}/a.txt", "--out", f"{name}/run")
    source = f"{name}/run"
    for layout in ("jax", "llama"):
        minillm(f"convert --to {layout}", source, source := f"{name}/{layout}")
    assert_same_bits(bridge.load(source).weights(), bridge.load(f"{name}/run").weights())


def test_a_run_that_the_first_release_left_unmerged_opens(monkeypatch):
    monkeypatch.setattr(checkpoint_writer, "plain_path", lambda folder: folder)
    bridge.save(sharp_model(), "[a]/model", "jax")
    assert not Path("[a]/model/checkpoints/0/arrays-0/manifest.ocdbt").exists()
    assert_same_bits(bridge.load("[a]/model").weights(), sharp_model().weights())


def test_a_path_that_cannot_work_is_refused_at_once(corpus, minillm):
    assert "shorter" in minillm(f"{TRAIN} --out", "/".join(["a" * 200] * 19), code=2).err
    assert "misread" in minillm(f"{TRAIN} --out gs://bucket/[a]", code=2).err
    Path("data").mkdir()
    corpus.rename("data/a.txt")
    assert "folder of the data" in minillm(f"train {TINY} --data data --out data", code=2).err


def test_the_command_that_started_a_run_resumes_it(corpus, minillm):
    line = f"{TRAIN} --n-kv-heads 0 --head-dim 0 --out run"
    minillm(f"{line} --steps 1")
    assert "Resuming from step 1" in minillm(f"{line} --steps 2").err


@pytest.mark.parametrize("where", ["arrays", "manifest", "stat"])
@pytest.mark.parametrize("failures", [2, 999])
def test_a_read_that_fails_is_tried_again_and_then_stops_the_run(
    where, failures, run, minillm, monkeypatch
):
    owner, name = {
        "arrays": (tensorstore, "open"),
        "manifest": (type(locate("run")), "read_bytes"),
        "stat": (os, "stat"),
    }[where]
    real, left, before = getattr(owner, name), [failures], files(run / "checkpoints")

    def failing(first, *more, **options):
        if "checkpoints/4/" in str(first) and left[0]:
            left[0] -= 1
            if where == "arrays":
                raise ValueError("UNAVAILABLE: Input/output error")
            raise OSError(errno.EIO, "Input/output error")
        return real(first, *more, **options)

    with monkeypatch.context() as patch:
        patch.setattr(owner, name, failing)
        err = minillm("train --out run --steps 5", code=2 if failures > 9 else 0).err
    assert "is damaged" not in err and before.items() <= files(run / "checkpoints").items()
    assert ("Input/output error" if failures > 9 else "Resuming from step 4") in err


def largest(folder):
    return max((p for p in folder.rglob("*") if p.is_file()), key=lambda path: path.stat().st_size)


def edit(path, change):
    values = json.loads(path.read_text())
    change(values)
    path.write_text(json.dumps(values))


DAMAGE = {
    "data gone": lambda folder: largest(folder).unlink(),
    "data cut short": lambda folder: os.truncate(largest(folder), 100),
    "index garbled": lambda folder: (folder / "arrays-0/manifest.ocdbt").write_bytes(b"x" * 99),
    "index emptied": lambda folder: (folder / "arrays-0/manifest.ocdbt").write_bytes(b""),
    "tree cut short": lambda folder: os.truncate(largest(folder / "arrays-0/d"), 9),
    "manifest gone": lambda folder: (folder / "checkpoint.json").unlink(),
    "manifest odd": lambda folder: edit(folder / "checkpoint.json", lambda m: m.update(arrays=[])),
}


@pytest.mark.parametrize("name", DAMAGE)
def test_a_damaged_checkpoint_is_set_aside_whole(name, run, minillm):
    expected = stored_state("run")
    DAMAGE[name](run / "checkpoints/4")
    damaged = files(run / "checkpoints/4")
    assert "set aside" in minillm("train --out run --keep 1").err
    assert files(run / "damaged/4") == damaged
    assert_same_bits(stored_state("run"), expected)


def test_with_every_checkpoint_damaged_the_run_never_starts_afresh(run, minillm):
    for step in (2, 4):
        DAMAGE["manifest gone"](run / f"checkpoints/{step}")
    before = files(run)
    assert "Every checkpoint" in minillm(f"{TRAIN} --out run", code=2).err
    assert files(run) == before


def test_checkpoints_on_a_disk_that_is_not_mounted_are_not_taken_for_none(run, minillm):
    (run / "checkpoints").rename("elsewhere")
    (run / "checkpoints").symlink_to("absent")
    before = files(run)
    assert "leads nowhere" in minillm(f"{TRAIN} --out run", code=2).err
    assert files(run) == before


def variations(value):
    """Each key in turn left out, or with a value of another type."""
    for key, item in value.items():
        yield {name: other for name, other in value.items() if name != key}
        yield from (value | {key: odd} for odd in ([[]], "x", -1))
        if isinstance(item, dict):
            yield from (value | {key: inner} for inner in variations(item))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run.json", "tokens/store.json", "tokenizer_config.json"])
def test_a_damaged_json_file_gives_its_cause_or_changes_nothing(name, run, minillm, monkeypatch):
    from minillm_jax._cli.main import run as command
    from minillm_jax._train import train as launch

    def reached(_, job, step, feed, *others):
        deciding = (step.optimizer.schedule, step.seed, step.execution.precision)
        results.add((*deciding, feed.batches(9, range(8)).tokens.tobytes()))
        raise SystemExit(0)

    monkeypatch.setattr(launch, "Loop", reached)
    monkeypatch.setattr(launch, "restored_state", lambda *_: (None, 1))
    results, good, record = (
        set(),
        json.loads((run / name).read_text()),
        (run / "run.json").read_text(),
    )
    for values in (good, *variations(good)):
        (run / "run.json").write_text(record)
        (run / name).write_text(json.dumps(values))
        assert command(["train", "--out", "run"]) in ((0,) if values is good else (0, 2)), values
    assert len(results) == 1


@pytest.mark.parametrize("line", ['{"note": "x"}', "[1]", "{", '{"step": 1, "loss": "low"}'])
def test_a_damaged_line_of_the_metrics_is_named_and_kept(line, run, minillm):
    with (run / "metrics.jsonl").open("a") as file:
        print(line, file=file)
    assert "line 5" in minillm("train --out run --steps 6", code=2).err
    assert line in (run / "metrics.jsonl").read_text()


def test_a_line_that_a_kill_cut_short_is_dropped(run, minillm):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    minillm("train --out run --steps 6")
    assert metrics("run", "step") == [1, 2, 3, 4, 5, 6]


def flip(path, at):
    with Path(path).open("r+b") as file:
        byte = os.pread(file.fileno(), 1, at)
        os.pwrite(file.fileno(), bytes([byte[0] ^ 1]), at)


@pytest.mark.parametrize("version", ["v1", "v2", "v3"])
@pytest.mark.parametrize("name", ["tokens.bin", "mask.bin", "index.bin"])
def test_a_store_whose_bytes_changed_is_refused(version, name):
    shutil.copytree(ROOT / f"tests/frozen/{version}/store", "store")
    flip(f"store/{name}", 0 if name != "index.bin" else 16)
    with pytest.raises(InputError, match="has changed"):
        open_prepared("store")


def test_a_large_store_is_sampled_at_the_start_and_checked_as_it_is_read(
    corpus, minillm, monkeypatch
):
    monkeypatch.setattr(integrity, "BLOCK_BYTES", 64)
    monkeypatch.setattr(integrity, "CHECKED_AT_EACH_START", 256)
    minillm("prepare corpus.txt --out store --vocab-size 300")
    reads, read = [], integrity.read_range
    monkeypatch.setattr(integrity, "read_range", lambda *where: reads.append(where) or read(*where))
    sequences = Sequences(open_prepared("store").train, 32)
    assert len(reads) < 16 < 500 < len(sequences)
    flip("store/tokens.bin", 64 * 100 + 9)
    assert sequences[0] and sequences[200]
    with pytest.raises(InputError, match="has changed"):
        sequences[100]
    with pytest.raises(InputError, match="has changed"):  # Written to since, so read whole.
        open_prepared("store")
    os.truncate("store/tokens.bin", 64)
    with pytest.raises(InputError, match="has changed"):
        sequences[200]


def test_large_tokens_without_checksums_are_read_whole_only_when_they_change(monkeypatch):
    monkeypatch.setattr(integrity, "CHECKED_AT_EACH_START", 10)
    np.arange(1, 99, dtype=np.uint16).tofile("train.bin")
    first = open_prepared("train.bin").fingerprint
    with monkeypatch.context() as patch:
        patch.setattr("minillm_jax._data.store.token_files.digest", None)
        assert open_prepared("train.bin").fingerprint == first
    flip("train.bin", 50)
    assert open_prepared("train.bin").fingerprint != first
