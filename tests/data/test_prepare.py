import gzip
import json
from pathlib import Path

import numpy as np
import pyarrow.parquet
import pytest
import tokenizers

from minillm_jax._data.batches.loading import batches_of
from minillm_jax._data.batches.mixture import picker
from minillm_jax._data.batches.sequences import Sequences
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.text import pieces
from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from tests.support import TEXT, TINY, write_lines

DOCUMENTS = ["First line.\nSecond line.", "Ελληνικά, 日本語 and 🙂", "a\u2028b"]
TOKENIZER = Tokenizer.train([TEXT], 400)


@pytest.fixture
def prepare(minillm):
    Path("words").mkdir()
    write_sidecars(Path("words"), TOKENIZER.files)

    def call(line, code=0):
        outcome = minillm(f"prepare {line} --out store --tokenizer words --force", code=code)
        return outcome.err if code else open_prepared("store")

    return call


def tokens_of(store):
    return [*store.train.tokens[:], *(store.validation.tokens[:] if store.validation else [])]


def expected(documents):
    return [token for text in documents for token in TOKENIZER.encode(text) + TOKENIZER.eos_ids]


@pytest.mark.parametrize("form", ["folder", "jsonl", "windows", "gz", "parquet", "column"])
def test_every_form_of_the_same_text_gives_the_same_tokens(form, prepare):
    rows = [{"text": text, "id": index} for index, text in enumerate(DOCUMENTS)]
    source = write_lines("data.jsonl", rows)
    if form == "folder":
        Path(source := "folder", "inner").mkdir(parents=True)
        for name, text in zip(("a.txt", "b.md", "inner/c.txt"), DOCUMENTS, strict=True):
            Path(source, name).write_text(text, encoding="utf-8-sig", newline="\r\n")
        Path(source, "picture.png").write_bytes(b"\x89PNG\0")
    elif form == "windows":
        content = Path(source).read_bytes().replace(b"}\n", b"}\r\n \r\n")
        Path(source).write_bytes(b"\xef\xbb\xbf" + content)
    elif form == "gz":
        Path(source := "data.jsonl.gz").write_bytes(gzip.compress(Path("data.jsonl").read_bytes()))
    elif form == "parquet":
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, source := "data.parquet")
    elif form == "column":
        source = write_lines(source, [{"body": text} for text in DOCUMENTS]) + " --text-column body"
    assert tokens_of(prepare(source)) == expected(DOCUMENTS)


@pytest.mark.parametrize(
    "text",
    [TEXT, "日本語のテキスト。" * 4000, "a" * 900 + " " * 900 + TEXT[:5000]],
    ids=["prose", "japanese", "runs"],
)
def test_a_long_document_is_cut_without_changing_its_tokens(text, prepare):
    Path("long.txt").write_text(text, encoding="utf-8")
    store = prepare("long.txt --validation-fraction 0.1")
    assert tokens_of(store) == expected([text])
    assert store.train.n_bytes + store.validation.n_bytes == len(text.encode())
    assert 0.09 < store.validation.tokens.size / len(tokens_of(store)) < 0.2


def test_a_word_too_long_to_wait_for_loses_no_text(prepare, monkeypatch):
    monkeypatch.setattr(pieces, "LONGEST_WORD", 1000)
    Path("long.txt").write_text(text := "the" * 3000)
    store = prepare("long.txt")
    assert store.validation and TOKENIZER.decode(tokens_of(store)) == text


def test_bos_comes_first_when_the_tokenizer_adds_one(prepare):
    backend = tokenizers.Tokenizer.from_str(TOKENIZER.backend.to_str())
    backend.add_special_tokens(["<s>"])
    backend.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 400)]
    )
    backend.enable_truncation(3)  # Left in a saved file, it must not cut documents.
    backend.save("words/tokenizer.json")
    store = prepare(write_lines("data.jsonl", [{"text": text} for text in DOCUMENTS]))
    assert tokens_of(store) == [token for text in DOCUMENTS for token in [400, *expected([text])]]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"text": "a"', "not a JSON object"),
        (b'{"txt": "a"}', "--text-column"),
        (b'{"text": 5}', "not a string"),
        (b'{"text": "\xe9"}', "not UTF-8"),
        (b'{"input_ids": [1, -2]}', "outside any vocabulary"),
        (b'{"input_ids": [1.5]}', "whole numbers"),
        (b'{"input_ids": [1, 2]}', "one kind"),
        (b'{"messages": [{"role": "robot", "content": ""}]}', "robot"),
    ],
)
def test_a_bad_line_is_reported_with_its_place(line, cause, prepare):
    Path("data.jsonl").write_bytes(b'{"text": "fine"}\n\n' + line)
    message = prepare("data.jsonl", code=2)
    assert "data.jsonl, line 3" in message and cause in message
    assert not list(Path().glob("*store*"))


def test_a_column_of_what_is_read_as_plain_text_is_refused(prepare):
    Path("table.txt").write_text("id,body\n1,Some text.\n")
    assert "table.txt is plain text" in prepare("table.txt --text-column body", code=2)


def test_rows_stay_rows(prepare):
    rows = [[1, 2, 3, 4, 5], [6, 7, 70_000]]
    store = prepare(
        f"{write_lines('ids.jsonl', [{'input_ids': r} for r in rows])} --validation-fraction 0"
    )
    batch = batches_of([Sequences(store.train, 4)], picker([2]), 2)(0, range(2))
    assert batch.tokens.tolist() == [[1, 2, 3, 4], [6, 7, 0, 0]]
    assert batch.targets.tolist() == [[2, 3, 4, 5], [7, 70_000, 0, 0]]
    assert batch.mask.tolist() == [[1, 1, 1, 1], [1, 1, 0, 0]]


def test_batches_are_a_pure_function_of_seed_and_step_and_cover_each_epoch():
    np.arange(4 * 12 + 1, dtype=np.uint16).tofile("train.bin")
    sequences = Sequences(open_prepared(".").train, 4)

    def starts(seed, step, rows=range(4)):
        return (
            batches_of([sequences], picker([len(sequences)], (), seed), 4)(step, rows)
            .tokens[:, 0]
            .tolist()
        )

    first, second = (
        [x for step in steps for x in starts(0, step)] for steps in ((0, 1, 2), (3, 4, 5))
    )
    assert sorted(first) == sorted(second) == list(range(0, 48, 4)) and first != second
    assert starts(0, 1, range(2, 4)) == first[6:8] and starts(1, 0) != first[:4]


def test_a_store_of_another_tokenizer_version_or_length_is_refused(prepare, corpus, minillm):
    prepare("corpus.txt")
    minillm("prepare corpus.txt --out other --vocab-size 300")
    line = f"train --data store --out run {TINY}"
    assert "another tokenizer" in minillm(f"{line} --tokenizer other", code=2).err
    assert "outside the model's vocabulary" in minillm(line, code=2).err
    Path("store/tokens.bin").write_bytes(b"\1\0")
    assert "cut short" in minillm(line, code=2).err
    Path("store/store.json").write_text(json.dumps({"format_version": 99}))
    assert "upgrade" in minillm(line, code=2).err


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_padding_is_dropped_and_labels_that_differ_are_refused(suffix, prepare):
    def write(rows):
        if suffix == "jsonl":
            return write_lines("rows.jsonl", rows)
        table = pyarrow.Table.from_pylist(rows)
        pyarrow.parquet.write_table(table, "rows.parquet")
        return "rows.parquet"

    right = {"input_ids": [5, 6, 7, 0], "attention_mask": [1, 1, 1, 0], "labels": [5, 6, 7, -100]}
    left = {"input_ids": [0, 0, 8, 9], "attention_mask": [0, 0, 1, 1], "labels": [-100] * 3 + [9]}
    assert tokens_of(prepare(write([right, left]))) == [5, 6, 7, 8, 9]
    assert "2: labels differ" in prepare(write([left, right | {"labels": [6, 7, 0, 0]}]), code=2)
    assert "only for padding" in prepare(write([left | {"attention_mask": [1, 0, 1, 1]}]), code=2)


def test_force_spares_data_that_is_reached_through_a_link(prepare):
    Path("store").mkdir()
    Path("store/a.txt").write_text("Some text.")
    Path("link").symlink_to("store")
    assert "is or holds the source" in prepare("link", code=2)
    assert Path("store/a.txt").exists()
