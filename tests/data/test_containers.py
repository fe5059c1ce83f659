"""The same records give the same store, whatever file holds them."""

import bz2
import csv
import gzip
import io
import json
import lzma
import os
import threading
from pathlib import Path

import pyarrow.feather
import pyarrow.parquet
import pytest

from minillm_jax._data.store.prepared import open_prepared
from tests.data.words import EOS, answer, call, user, write_files
from tests.support import TEXT

TEXTS = ['"Quoted", then; a\ttab', "Two\r\nlines\n", " 007 ", "NA", "日本語 🙂\u2028", TEXT[:6000]]
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks."}}
RECORDS = {
    "texts": [{"text": text} for text in TEXTS],
    "completions": [{"prompt": text[:50], "completion": text[::-1][:50]} for text in TEXTS],
    "chats": [
        {"messages": [user("a"), call({"x": 1}), answer("b")], "tools": [TOOL]},
        {
            "messages": [user("c"), answer("d", weight=0), user("e"), call({"y": "z"})],
            "tools": None,
        },
    ],
    "ids": [{"input_ids": [n, 6, 7], "labels": [-100, -100 if n else 6, 7]} for n in range(3)],
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows).encode()


def table(rows, delimiter=",", spell=json.dumps):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=delimiter)
    writer.writerow(rows[0])
    for row in rows:
        writer.writerow(spell(x) if isinstance(x, list) else x for x in row.values())
    return text.getvalue().encode()


def arrow(rows, write):
    sink = io.BytesIO()
    write(pyarrow.Table.from_pylist(rows), sink)
    return sink.getvalue()


def stream(content, sink):
    with pyarrow.ipc.new_stream(sink, content.schema) as writer:
        writer.write_table(content)


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)


CONTAINERS = {
    "array": lambda x: {"d.json": json.dumps(x, indent=2)},
    "array on a line": lambda x: {"d.json": "\ufeff" + json.dumps(x)},
    "wrapped": lambda x: {"d.json": json.dumps({"version": 1, "data": x}, indent=1)},
    "indented objects": lambda x: {"d.jsonl": "\n".join(json.dumps(row, indent=2) for row in x)},
    "no ending": lambda x: {"d": lines(x)},
    "csv": lambda x: {"d.csv": table(x)},
    "csv from Excel": lambda x: {"D.CSV": b"\xef\xbb\xbfsep=;\r\n" + table(x, ";") + b";\r\n"},
    "csv from pandas": lambda x: {"d.csv.gz": gzip.compress(table(x, spell=repr))},
    "tsv": lambda x: {"d.tsv": table(x, "\t")},
    "parquet": lambda x: {"d.parquet": arrow(x, pyarrow.parquet.write_table)},
    "feather": lambda x: {"d.feather": arrow(x, pyarrow.feather.write_feather)},
    "zstd": lambda x: {"d.jsonl.zst": zstd(lines(x[:1])) + zstd(lines(x[1:]))},
    "xz": lambda x: {"d.jl.xz": lzma.compress(lines(x))},
    "bzip2": lambda x: {"d.json.bz2": bz2.compress(json.dumps(x).encode())},
    "numbered": lambda x: {"d/a.jsonl.9": lines(x[:1]), "d/a.jsonl.10": lines(x[1:])},
    "save_to_disk": lambda x: {
        "d/data-00000-of-00001.arrow": arrow(x, stream),
        "d/cache-1f.arrow": arrow(x, stream),
        "d/state.json": '{"_data_files": [{"filename": "data-00000-of-00001.arrow"}]}',
        "d/dataset_info.json": '{\n"citation": ""\n}',
    },
}


@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("records", RECORDS)
def test_every_container_gives_the_same_store(records, container, prepared):
    expected = prepared(RECORDS[records], "--validation-fraction 0.3").store.fingerprint
    write_files(files := CONTAINERS[container](RECORDS[records]))
    source = next(iter(files)).partition("/")[0]
    assert prepared(source, "--validation-fraction 0.3").store.fingerprint == expected


def test_the_tokenizer_that_is_trained_is_the_same_too(minillm, monkeypatch):
    monkeypatch.setattr("minillm_jax._data.read.sample.TOKENIZER_SAMPLE_CHARACTERS", 8000)
    rows = [{"prompt": TEXT[at : at + 99], "completion": "zebra " * 9} for at in range(0, 9999, 50)]
    write_files({"a.jsonl.gz": gzip.compress(lines(rows)), "a.csv": table(rows)})
    for name in ("a.jsonl.gz", "a.csv"):
        minillm(f"prepare {name} --out {name}.store --vocab-size 400")
    one, other = map(open_prepared, ("a.jsonl.gz.store", "a.csv.store"))
    assert one.fingerprint == other.fingerprint and len(one.tokenizer.encode(" zebra")) == 1


def test_tabs_with_no_quoting_keep_their_quotes(prepared):
    write_files({"d.tsv": 'id\tText \n1\t"Yes," she said.\n'})
    assert prepared("d.tsv").text == f'"Yes," she said.{EOS}'


def test_a_pipe_is_read(prepared):
    os.mkfifo("pipe")
    threading.Thread(target=Path("pipe").write_bytes, args=[lines([{"text": "a"}])]).start()
    assert prepared("pipe").text == f"a{EOS}"


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("d.jsonl.zst", zstd(lines(RECORDS["texts"]))[:-9], "not a whole .zst file"),
        ("d.jsonl.xz", lzma.compress(lines(RECORDS["texts"]))[:-9], "not a whole .xz file"),
        ("d.txt.bz2", b"plain", "not a whole .bz2 file"),
        ("d.parquet", arrow(RECORDS["texts"], pyarrow.parquet.write_table)[:-9], "whole Parquet"),
        ("d.arrow", arrow(RECORDS["texts"], stream)[:-99], "whole Arrow"),
        ("d.parquet", b"version https://git-lfs.github.com/spec/v1", "LFS"),
        ("d.zip", b"PK\3\4\0", "Unpack an archive"),
        ("d.json", '[\n{"text": "a"},\n{"text": }]', "line 3"),
        ("d.json", '["a", "b"]', "record 1: not a JSON object"),
        ("d.json", '{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "splits train, test"),
        ("d.json", '{"system": "Be brief.", "data": [{"text": "a"}]}', "no 'text'"),
        ("d.jsonl", '{"text": "a"}\n{"text": "b", "text": "c"}', "'text' is there twice"),
        ("d.csv", "text\nHello, you\n", "line 2 has 2 cells"),
        ("d.csv", "text,id\nHello\n", "line 2 has 1 cells"),
        ("d.csv", "text,text\na,b\n", "twice"),
        ("d.csv", 'text\n"Open\nnext\n', "quotes do not pair up"),
        ("d.csv", b"text\ncaf\xe9\n", "line 2: this is not UTF-8"),
        ("d.csv", "input_ids\n[1 2 3]\n", "not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_a_file_that_cannot_be_read_is_refused_with_its_cause(name, content, cause, prepared):
    write_files({name: content})
    assert cause in prepared(name, code=2)


def test_what_pandas_leaves_in_json_is_read_or_explained(prepared):
    assert prepared([{"prompt": "1+1=", "completion": 2}]).learnt == f"2{EOS}"
    alpaca = {"instruction": "Q", "output": "A"}
    assert prepared([alpaca | {"input": float("nan")}]).text == prepared([alpaca]).text
    tables = [
        {"text": {"0": "a", "1": "b"}},
        {"0": {"text": "a"}},
        {"columns": ["text"], "index": [0], "data": [["a"]]},
        {"prompt": ["Q"], "completion": ["A"]},
    ]
    for table in tables:
        write_files({"table.json": json.dumps(table)})
        assert 'orient="records"' in prepared("table.json", code=2)


def test_what_a_container_may_have_changed_gets_a_notice(prepared):
    write_files({"raw.tsv": 'prompt\tcompletion\n"Open\t No\nfive 5"\t Ok\n'})
    assert "rows have been merged" in prepared("raw.tsv").notices
    rows = [{"messages": [user("Q"), call({"n": number})]} for number in (1, 2.5)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "calls.parquet")
    assert "made 1.0 of 1" in prepared("calls.parquet").notices
