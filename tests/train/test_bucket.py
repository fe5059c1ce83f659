"""gs:// on a stand-in: a local folder behind a bucket's rules. No real bucket is reached."""

import json
from pathlib import Path

import fsspec
import pytest
import tensorstore
from etils.epath import backend
from orbax.checkpoint._src.path import gcs_utils

from tests.support import TINY, assert_same_bits, metrics, stored_state

pytestmark = pytest.mark.isolated


class Bucket(fsspec.AbstractFileSystem):
    """No append, no rename, no memory map, and no folder but for the objects under it."""

    protocol, cachable = "gs", False

    def __init__(self, root):
        super().__init__()
        self.root = root

    def local(self, path):
        return self.root / self._strip_protocol(str(path))

    def ls(self, path, detail=True, **_):
        here = self.local(path)
        found = [
            {
                "name": str(entry.relative_to(self.root)),
                "type": "file" if entry.is_file() else "directory",
                "size": entry.stat().st_size,
            }
            for entry in ([here] if here.is_file() else here.glob("*"))
            if entry.is_file() or any(inner.is_file() for inner in entry.rglob("*"))
        ]
        if not found:
            raise FileNotFoundError(path)
        return found if detail else [entry["name"] for entry in found]

    def _open(self, path, mode="rb", **_):
        assert mode in ("rb", "wb"), "A bucket cannot append."
        if mode == "wb":
            self.local(path).parent.mkdir(parents=True, exist_ok=True)
        return self.local(path).open(mode)

    def rm_file(self, path):
        if not self.local(path).is_dir():
            self.local(path).unlink()

    def mv(self, *_, **__):
        raise AssertionError("A bucket cannot rename.")


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    stand_in, real_open = Bucket(tmp_path / "cloud"), tensorstore.open
    monkeypatch.setattr(
        backend.fsspec_backend,
        "_get_filesystem",
        lambda name: stand_in if name == "gcs" else fsspec.filesystem("file"),
    )

    def kvstore(path):
        return {"driver": "file", "path": str(stand_in.local(path))}

    def open_array(spec, **options):
        base = spec["kvstore"].get("base") if isinstance(spec, dict) else None
        if isinstance(base, str) and base.startswith("gs://"):
            spec = spec | {"kvstore": spec["kvstore"] | {"base": f"file://{stand_in.local(base)}/"}}
        return real_open(spec, **options)

    monkeypatch.setattr(tensorstore, "open", open_array)
    monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", kvstore)
    monkeypatch.setattr(gcs_utils, "_get_storage_client", None)
    monkeypatch.setattr(gcs_utils, "_get_storage_control_client", None)
    monkeypatch.setattr(gcs_utils, "is_hierarchical_namespace_enabled", lambda _: False)
    return stand_in


@pytest.mark.parametrize("data", ["gs://b/corpus.txt", "gs://b/store"])
def test_a_run_and_its_data_live_in_a_bucket(data, bucket, corpus, minillm):
    bucket.pipe_file("gs://b/corpus.txt", corpus.read_bytes())
    minillm("prepare gs://b/corpus.txt --out gs://b/store --vocab-size 300")
    line = f"train {TINY} --schedule-steps 6 --save-every 2 --keep 1 --eval-every 0"
    minillm(f"{line} --data {data} --out gs://b/run --steps 3")
    minillm(f"{line} --data {data} --out gs://b/run --steps 6")
    minillm(f"{line} --data corpus.txt --out here --steps 6")
    assert metrics("cloud/b/run") == metrics("here")
    assert_same_bits(stored_state("gs://b/run"), stored_state("here"))
    assert bucket.ls("gs://b/run/checkpoints", detail=False) == ["b/run/checkpoints/6"]
    assert list(Path("cloud/b/run/tensorboard").iterdir())
    minillm("convert gs://b/run gs://b/export --to llama")
    assert json.loads(minillm("inspect gs://b/export --json").out)["tokenizer"]
