"""Which files of a folder, a pattern or a Hub data set are trained on."""

import hashlib
import http.server
import json
import shutil
import threading
from pathlib import Path
from urllib.parse import unquote, urlparse

import pytest

from minillm_jax._data.store.prepared import open_prepared
from tests.data.words import EOS, save_byte_tokenizer, write_files
from tests.support import TINY, finish, start


def rows(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts)


def documents(text):
    return text.split(EOS)[:-1]


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.jsonl", "data/validation-0.jsonl", "data/test-0.jsonl"),
        ("train/a.jsonl", "dev/a.jsonl", "test/train_like.jsonl"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("x_train_sft.jsonl", "x_val.jsonl", "Test.JSONL"),
        ("data.jsonl", "data_val.jsonl", "data_test.jsonl"),
        ("corpus.txt", "val.txt", "test.txt"),
        ("train.jsonl", "valset.jsonl", "held-out.jsonl"),
        ("TinyStoriesTrain.txt", "TinyStoriesValid.txt", "TinyStoriesTest.txt"),
    ],
)
def test_only_the_training_split_is_trained_on(names, prepared):
    spell = rows if "json" in names[0] else str
    contents = dict(zip(names, map(spell, ("TRAIN", "VALID", "TEST")), strict=True))
    write_files({f"set/{x}": text for x, text in (contents | {"README.md": "CARD"}).items()})
    made = prepared("set", "")
    assert (made.text, made.held_out) == (f"TRAIN{EOS}", f"VALID{EOS}")
    assert all(name in x for name in (names[2], "README.md") for x in (made.notices, made.out))
    made = prepared("set", "--validation-fraction 0")
    assert made.text == f"TRAIN{EOS}" and not made.store.validation and names[1] in made.notices


def test_a_text_is_not_held_out_for_a_word_in_its_name(prepared):
    write_files({"d/dev/a.md": "1", "d/how-to-test.md": "2", "d/x/README.md": "3", "d/.git/a": "4"})
    made = prepared("d")
    assert (documents(made.text), made.notices) == (["1", "2", "3"], "") and ".git" in made.out


def test_a_title_with_train_in_it_makes_no_splits(prepared):
    write_files({"d/a-dev-diary.txt": "1", "d/the-great-train-robbery.txt": "2"})
    assert documents(prepared("d").text) == ["1", "2"]


def test_what_is_surprising_in_a_folder_is_named(prepared):
    write_files({"d/data.jsonl": rows("A"), "d/requirements.txt": "B"})
    assert "beside the tables are learnt too" in prepared("d").notices
    write_files({"e/train.txt": "A", "e/dev-diary.txt": "BBBBBB"})
    assert "Most of the data is held out" in prepared("e", "").notices


def test_the_card_says_which_files_are_which(prepared):
    card = """---
configs:
- config_name: sample
  data_files: sample/*
- config_name: default
  data_files:
  - {split: train, path: "all/*"}
  - {split: test, path: all/b.jsonl}
---
"""
    files = {"all/a.jsonl": rows("A"), "all/b.jsonl": rows("B"), "sample/a.jsonl": rows("A")}
    write_files({f"d/{name}": text for name, text in (files | {"README.md": card}).items()})
    made = prepared("d")
    assert documents(made.text) == ["A"] and "sample/a.jsonl" in made.notices


def test_no_file_is_read_twice_or_dropped_in_silence(prepared):
    write_files({"d/v2/a.txt": "A", "d/shop/store.json": rows("B"), "d/sales.csv": "x,y\n1,2\n"})
    write_files({"d/paper.pdf": b"%PDF-1.4\n%\xe2\xe3", "d/photo": b"\0"})
    Path("d/latest").symlink_to("v2")
    Path("d/v2/up").symlink_to("..")
    Path("d/copy.txt").symlink_to("v2/a.txt")
    made = prepared("d d/v2/a.txt")
    assert sorted(documents(made.text)) == ["A", "B"]
    assert all(x in made.notices for x in ("latest", "v2/up", "paper.pdf", "photo", "sales.csv"))


def test_our_own_output_among_the_data_is_not_data(corpus, minillm):
    write_files({"d/a.txt": corpus.read_text()})
    minillm("prepare d --out d/store --vocab-size 300")
    for steps in (1, 2):
        minillm(f"train {TINY} --n-layers 1 --data d --out d/run --steps {steps}")
    assert open_prepared("d/run/tokens").fingerprint == open_prepared("d/store").fingerprint


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("d/*.txt", "2 10 b"),
        ("d/**/*.txt", "2 10 b c"),
        ("d/s*", "c"),
        ("d/[b].txt", "bracket"),
        ("d/part-?.txt", "2"),
        ("d/[[]b].txt", "bracket"),
        ("e[1]/*.jsonl", "train"),
        ("e[1]/test*", "test"),
    ],
)
def test_a_pattern_is_one_only_where_no_such_path_exists(pattern, expected, prepared):
    write_files({"d/part-10.txt": "10", "d/part-2.txt": "2", "d/q.txt": "b", "d/sub/c.txt": "c"})
    write_files({"e[1]/train.jsonl": rows("train"), "e[1]/test.jsonl": rows("test")})
    write_files({"d/[b].txt": "bracket", "d/b.txt": "b"} if "b]" in pattern else {})
    assert documents(prepared(pattern).text) == expected.split()


def test_what_may_be_a_mistake_gets_a_notice(prepared):
    shards = {f"d/a-0000{n}-of-00003.jsonl": rows("a") for n in (0, 2)}
    write_files(shards | {"c.txt": rows("c")})
    assert "2 of 3 numbered" in prepared("d").notices
    assert "would be learnt as prose" in prepared("c.txt", code=2)
    write_files({"only/test.jsonl": rows("a")})
    assert "the test split" in prepared("only", code=2)
    assert "no data at d/*.xml" in prepared("d/*.xml", code=2)


class Hub(http.server.BaseHTTPRequestHandler):
    """The three requests that the Hub's client makes for a data set."""

    commit, downloaded = "c" * 40, set()
    files = {  # noqa: RUF012
        "README.md": "# A data set",
        "en/train-0.jsonl": rows("A"),
        "en/validation-0.jsonl": rows("V"),
        "en/test-0.jsonl": rows("Test"),  # Of the same size, it would be read as a possible copy.
        "fr/train-0.jsonl": rows("B"),
    }

    def do_GET(self):
        path, status = unquote(urlparse(self.path).path), 200
        name = path.removeprefix(f"/datasets/owner/set/resolve/{self.commit}/")
        if path.startswith(f"/api/datasets/owner/set/tree/{self.commit}"):
            listed = self.files.items()
            body = json.dumps(
                [{"type": "file", "path": x, "size": len(text), "oid": x} for x, text in listed]
            )
        elif path in ("/api/datasets/owner/set", "/api/datasets/owner/set/revision/v1"):
            body = json.dumps({"id": "owner/set", "sha": self.commit})
        elif "/owner/gated" in path:
            body, status = json.dumps({"error": "Access to it is restricted. Please log in."}), 401
        elif name in self.files:
            body = self.files[name]
            self.downloaded.add(name)
        else:
            body, status = "", 404
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("X-Error-Code", "GatedRepo" * (status == 401))
        self.send_header("X-Repo-Commit", self.commit)
        self.send_header("ETag", hashlib.sha256(body.encode()).hexdigest()[:40])
        self.end_headers()
        self.wfile.write(body.encode() * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.mark.slow
def test_a_data_set_on_the_hub(monkeypatch):
    save_byte_tokenizer()
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(Path("hub").absolute()))
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")

        def prepare(address, code=0):
            line = f"prepare hf://datasets/{address} --tokenizer bytes --out store --force"
            output = finish(start(line), code)
            store = open_prepared("store")
            splits = [x.tokens[:] for x in (store.train, store.validation) if x]
            return output if code else list(map(store.tokenizer.decode, splits))

        assert prepare("owner/set") == ["AB", "V"]
        assert prepare("owner/set@v1/f*/*.jsonl") == ["B"]
        assert "did not supply" in prepare("owner/other", code=2)
        with monkeypatch.context() as patch:  # No folder can be made under a file.
            patch.setenv("HF_ASSETS_CACHE", str(Path("store/store.json").absolute()))
            assert prepare("owner/set@v1/f*/*.jsonl") == ["B"]
        said = finish(start("inspect owner/gated"), 2)
        assert all(x in said for x in ("is gated", "Please log in", "hf auth login"))
        train = (
            f"train --data hf://datasets/owner/set --tokenizer bytes {TINY} --seq-len 1 --out run"
        )
        finish(start(f"{train} --steps 1 --eval-every 0"))
        server.shutdown()
    assert "en/test-0.jsonl" not in Hub.downloaded
    assert prepare("owner/set@v1/f*/*.jsonl") == ["B"]  # With no server, from the cache.
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert prepare("owner/set") == ["AB", "V"]
    shutil.rmtree("hub")
    assert "Resuming from step 1" in finish(start(f"{train} --steps 2"))
    assert "did not supply" in finish(start(f"{train.replace('/set', '/other')} --steps 3"), 2)
