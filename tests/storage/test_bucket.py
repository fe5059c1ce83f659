"""gs:// through the real gcsfs and TensorStore, against an emulator. No real bucket is reached."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import pytest

from minillm_jax._checkpoint.checkpoint import Checkpoint
from minillm_jax._data.batches import sequences
from minillm_jax._data.store import integrity, token_files
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._io.paths import bucket_of, locate
from minillm_jax._io.transfer import local_copy, upload
from minillm_jax._train.logs.metrics import read_metrics
from tests.data.words import save_byte_tokenizer, write_megatron
from tests.support import (
    TEXT,
    TINY,
    assert_same_bits,
    finish,
    metrics,
    random_tokens,
    start,
    stored_state,
    write_lines,
)

pytestmark = pytest.mark.isolated

RUN = "gs://bucket/a run=1/é"
TRAIN = f"train {TINY} --n-layers 1 --schedule-steps 6 --save-every 2 --eval-every 0"


@pytest.mark.parametrize("data", ["gs://bucket/text", "gs://bucket/store"])
def test_a_run_and_its_data_live_in_a_bucket(data, bucket, corpus, minillm):
    minillm("prepare corpus.txt --out gs://bucket/store --vocab-size 300")  # While it is empty.
    # Google's console makes a folder as an object.
    bucket.restore(bucket.state() | {"store/": b"", "text/": b"", "text/a": corpus.read_bytes()})
    for steps in (3, 6):
        minillm(f"{TRAIN} --keep 1 --data {data} --steps {steps} --out", RUN)
    minillm(f"{TRAIN} --data corpus.txt --out here --steps 6")
    assert [row["loss"] for row in read_metrics(locate(RUN))] == metrics("here")
    assert_same_bits(stored_state(RUN), stored_state("here"))
    assert {n.split("/")[3] for n in bucket.state() if "/checkpoints/" in n} == {"6"}
    assert [name for name in bucket.state() if "/tensorboard/" in name]
    minillm("convert --to llama", RUN, "gs://bucket/export")
    assert json.loads(minillm("inspect gs://bucket/export --json").out)["tokenizer"]


@pytest.mark.parametrize("kind", ["text", "rows", "examples", "shards", "megatron"])
def test_only_what_the_batches_need_is_read(kind, bucket, minillm, monkeypatch):
    for module, name, value in [
        *((integrity, "BLOCK_BYTES", 256), (integrity, "PAGE_BYTES", 512)),
        *((integrity, "CHECKED_AT_EACH_START", 0), (sequences, "MOST_ROWS_READ", 0)),
        (token_files, "SAMPLE_TOKENS", 8),
    ]:
        monkeypatch.setattr(module, name, value)
    rows = [random_tokens(1, 300 + n % 2, 250, n)[0].tolist() for n in range(2000)]
    if kind == "megatron":
        write_megatron("store/a", rows)
    else:
        save_byte_tokenizer()
        mask = {"loss_mask": [0, 0] + [1] * 298} if kind == "examples" else {}
        texts = [{"text": bytes(x % 26 + 97 for x in row).decode()} for row in rows]
        ids = [{"input_ids": row[: 300 if mask else None], **mask} for row in rows]
        write_lines("a.jsonl", ids if kind in ("rows", "examples") else texts)
        for shard in ("--shard 0/2", "--shard 1/2") if kind == "shards" else [""]:
            minillm(f"prepare a.jsonl --tokenizer bytes --out store {shard}")
    files = [path for path in Path("store").rglob("*") if path.is_file()]
    bucket.restore({str(path): path.read_bytes() for path in files})
    sizes, read = [], integrity.read_range
    monkeypatch.setattr(
        integrity, "read_range", lambda path, a, b: sizes.append(b - a) or read(path, a, b)
    )
    monkeypatch.setattr(type(bucket_of(RUN)), "get_file", None, raising=False)
    line = f"{TRAIN} --eval-every 2 --eval-sequences 8 --steps 2 --data"
    minillm(f"{line} gs://bucket/store --out far")
    assert 0 < sum(sizes) < sum(path.stat().st_size for path in files) / 10
    minillm(f"{line} store --out near")
    assert all(metrics("far", x) == metrics("near", x) != [] for x in ("loss", "val_loss"))


def test_shards_and_patterns_in_a_bucket(bucket, corpus, minillm):
    bucket.restore({f"text/{n}.txt": TEXT[n::3].encode() for n in range(3)} | {"text/x": b"x"})
    save_byte_tokenizer()
    line = "prepare gs://bucket/text/*.txt --tokenizer bytes --validation-fraction 0 --out"
    for more in ("whole", "gs://bucket/store --shard 1/2", "gs://bucket/store --shard 0/2"):
        minillm(f"{line} {more}")
    one, other = (open_prepared(x).train.tokens[:].tolist() for x in ("whole", "gs://bucket/store"))
    assert one == other and len(one) == corpus.stat().st_size + 3


def test_force_spares_what_is_not_ours(bucket, corpus, minillm):
    minillm(f"{TRAIN} --data corpus.txt --out gs://bucket/runs/a --steps 1")
    minillm("convert gs://bucket/runs/a gs://bucket/model --to llama")
    bucket.restore(before := bucket.state() | {"model/README.md": b"mine", "notes": b"mine"})
    for name in ("", "runs", "runs/a", "runs/a/tokens", "model", "notes"):
        minillm(f"prepare corpus.txt --out gs://bucket/{name} --force", code=2)
        minillm(f"convert gs://bucket/runs/a gs://bucket/{name} --to llama --force", code=2)
    assert bucket.state() == before


@pytest.fixture
def run(bucket, corpus, minillm):
    minillm(f"{TRAIN} --data corpus.txt --out gs://bucket/run --steps 4")
    return "train --out gs://bucket/run --steps 5"


@pytest.mark.parametrize(
    ("status", "part"), [(403, "4/arrays-0"), (503, "4/arrays-0"), (403, "4/checkpoint.json")]
)
def test_an_outage_is_not_damage(status, part, run, bucket, minillm):
    before = bucket.state()
    with bucket.answering(lambda _, path: f"checkpoints/{part}" in path and status):
        err = minillm(run, code=2).err
    assert "injected" in err and "damaged" not in err and bucket.state() == before
    assert "Resuming from step 4" in minillm(run).err


def test_passing_faults_are_tried_again(run, bucket, minillm):
    left = {("GET", "4/arrays-0"): 5, ("GET", "4/checkpoint.json"): 1, ("POST", "5/arrays-0"): 1}

    def fault(method, path):
        for key in left:
            if left[key] and method == key[0] and f"checkpoints/{key[1]}" in path:
                left[key] -= 1
                return 503
        return None

    with bucket.answering(fault):
        assert "Resuming from step 4" in minillm(run).err
    assert not any(left.values()) and "run/checkpoints/5/checkpoint.json" in bucket.state()


def test_a_checkpoints_arrays_are_read_together(run, bucket, monkeypatch):
    checkpoint = Checkpoint(locate("gs://bucket/run/checkpoints/4"))
    names, opened, open_one = list(checkpoint.entries)[:8], threading.Barrier(8), checkpoint._open
    monkeypatch.setattr(checkpoint, "_open", lambda *x: (opened.wait(60), open_one(*x))[1])
    whole = jax.sharding.SingleDeviceSharding(jax.devices()[0])
    arrays = checkpoint.restore(dict.fromkeys(names, whole))
    assert list(arrays) == names
    checkpoint.verify(arrays)


def test_the_tasks_of_a_node_share_one_download(bucket, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path.cwd()))
    monkeypatch.setattr(bucket.emulator, "latency", 0.1)
    bucket.emulator.put("words.txt", b"words")
    requests = []
    with bucket.answering(lambda _, path: requests.append(path)), ThreadPoolExecutor(4) as pool:
        copies = list(pool.map(local_copy, [locate("gs://bucket/words.txt")] * 4))
    assert {copy.read_bytes() for copy in copies} == {b"words"}
    assert sum("alt=media" in path for path in requests) == 1


def test_a_damaged_checkpoint_is_set_aside(run, bucket, minillm):
    state = bucket.state()
    name = max((name for name in state if "checkpoints/4/" in name), key=lambda n: len(state[n]))
    bucket.restore(state | {name: bytes(len(state[name]))})
    assert "Resuming from step 2" in minillm(run).err
    assert bucket.state()[name.replace("checkpoints", "damaged")] == bytes(len(state[name]))


def test_a_file_in_a_bucket_keeps_its_tokenizer(run, minillm):
    pytest.importorskip("torch")
    minillm("convert gs://bucket/run gs://bucket/model.pt --to minillm")
    assert json.loads(minillm("inspect gs://bucket/model.pt --json").out)["tokenizer"]


def test_missing_credentials_get_a_sentence(bucket, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    with bucket.answering(lambda *_: 401):
        output = finish(start("inspect gs://bucket/run"), 2)
    assert "gcloud auth application-default login" in output and "Traceback" not in output


@pytest.mark.parametrize("size", [0, 1, 300_001, 9_000_001])
def test_an_upload_of_any_size_keeps_every_byte(size, bucket):
    Path("file").write_bytes(content := b"\r" * size)
    upload(Path("file"), locate("gs://bucket/a"))
    assert bucket.state() == {"a": content}


def test_folders_that_outlive_their_objects_block_nothing(bucket, corpus, minillm, monkeypatch):
    from tests.storage.namespace import with_namespace

    with_namespace(bucket.emulator, monkeypatch)
    line = f"{TRAIN} --data corpus.txt --keep 1 --out gs://bucket/run --steps"
    minillm(f"{line} 4")
    # What a kill during a save leaves, and what the last release left of a pruned checkpoint.
    bucket.emulator.put("run/checkpoints/6/.unfinished", b"")
    bucket.emulator.put("run/checkpoints/6/arrays-0/ocdbt.process_0/d/half", b"")
    bucket.emulator.folders |= {"run/checkpoints/1/", "run/checkpoints/1/arrays-0/"}
    said = minillm(f"{line} 6").err
    assert "Resuming from step 4" in said and "damaged" not in said
    assert {x.split("/")[2] for x in bucket.emulator.folders if x.count("/") > 3} <= {"1", "6"}


def test_a_zonal_bucket_is_read_as_orbax_writes_it(run, monkeypatch):
    from orbax.checkpoint._src.path import gcs_utils

    checkpoint, specs = Checkpoint(locate("gs://bucket/run/checkpoints/4")), []
    monkeypatch.delenv("TENSORSTORE_GCS_BACKEND")
    monkeypatch.setattr(gcs_utils, "is_zonal_bucket", lambda _: True)
    monkeypatch.setattr("tensorstore.open", lambda spec, **_: specs.append(spec) or 1 / 0)
    with pytest.raises(ZeroDivisionError):
        checkpoint.lazy("weights.")["embed"].read()
    assert specs[0]["kvstore"]["base"]["driver"] == "gcs_grpc"
