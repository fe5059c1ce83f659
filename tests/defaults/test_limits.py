"""Input past a limit is refused, memory is in proportion below it, and errors say where."""

import gzip
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pyarrow.parquet
import pytest

from minillm_jax import InputError
from minillm_jax._data.read import files, json_values, tables
from minillm_jax._data.text import pieces
from minillm_jax._data.text.tokenizer import Tokenizer
from minillm_jax._io.documents import parse_json, parse_yaml, read_toml
from tests.bridge.vocabularies import sentencepiece
from tests.data.words import EOS, answer, call, save_byte_tokenizer, user, write_files
from tests.support import ROOT, TEXT, TINY, write_lines

CHAT = [{"messages": [user("a"), answer("b")]}]
ESCAPE = "\x1b]0;title\x07"
# On one core there are no workers, so this process has the whole peak.
MEASURED = """
import os, sys
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
from minillm_jax._cli.main import run
code = run(sys.argv[1:])
print(code, next(x.split()[1] for x in open("/proc/self/status") if x.startswith("VmHWM")))
"""


def code_and_megabytes(line):
    command, paths = [sys.executable, "-c", MEASURED, *line.split()], {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, env=os.environ | paths, check=True)
    code, kilobytes = map(int, done.stdout.splitlines()[-1].split())
    return code, kilobytes / 1024


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ 'a' * 2000000000 }}", "limit on its memory"),
        ("{{ 'a' | center(2000000000) }}", "limit on its memory"),
        ("{% for _ in range(99999) %}{{ 'a' * 9999 }}{% endfor %}", "limit on its output"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
        pytest.param("{{ 9 ** (9 ** 9) > 0 }}", "limit on its time", marks=pytest.mark.slow),
    ],
)
def test_a_template_is_stopped_and_the_next_one_works(template, cause, prepared):
    Path("bad.jinja").write_text(template)
    message = prepared(CHAT, "--chat-template bad.jinja", code=2)
    assert cause in message and "bad.jinja" in message
    assert prepared(CHAT).learnt == "b<|im_end|>"


def test_a_template_that_checks_the_turns_and_shows_no_name_takes_calls(prepared):
    Path("t.jinja").write_text(
        "{% for m in messages if m.role != 'tool' and not m.tool_calls %}"
        "{{ raise_exception('order') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls or [] %}{{ c.function.arguments | tojson }}{% endfor %}<|im_end|>"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    turns = [user("a"), call({"x": 1}), {"role": "tool", "content": "r"}, answer("b")]
    learnt = prepared([{"messages": turns}], "--chat-template t.jinja").learnt
    assert learnt == '{"x": 1}<|im_end|>b<|im_end|>'


@pytest.mark.parametrize("result", [{"a": 22}, [{"type": "rain"}], 22.5])
def test_a_tools_result_may_be_any_json(result, prepared):
    Path("t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}:{{ m.content | tojson if m.role == 'tool' else "
        "m.content }}{% for c in m.tool_calls or [] %}{{ c.function | tojson }}{% endfor %}"
        "<|im_end|>{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    turns = [user("a"), call({"x": 1}), {"role": "tool", "content": result}, answer("b")]
    made = prepared([{"messages": turns}], "--chat-template t.jinja")
    assert f"tool:{json.dumps(result)}<|im_end|>" in made.text and "tool:" not in made.learnt


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.json", "a.csv", "b.csv", "a.parquet", "a"])
def test_a_long_record_is_refused_in_any_container(name, prepared, monkeypatch):
    for module in (files, json_values, tables):
        monkeypatch.setattr(module, "LONGEST_RECORD", 1000)
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", 100)
    line = json.dumps({"text": TEXT[:3000]})
    write_files({"a.jsonl.gz": gzip.compress(line.encode()), "a.json": f"[{line}]", "a": line})
    write_files({"a.csv": "text\n" + "a" * 3000, "b.csv": 'text\n"' + "a\n" * 3000 + '"'})
    pyarrow.parquet.write_table(pyarrow.table({"text": [TEXT[:3000]]}), "a.parquet")
    message = prepared(name, code=2)
    assert "past the limit of 1,000" in message and name in message


@pytest.mark.parametrize("block", [1, 7, 1000])
def test_a_json_array_is_read_a_record_at_a_time(block, prepared, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_CHARACTERS", block)
    monkeypatch.setattr(json_values, "LONGEST_RECORD", 200)
    rows = [{"text": f'é"\\{n}😀', "id": -1.5e-7, "tags": [None, False]} for n in range(40)]
    write_files({"a.json": json.dumps(rows), "b.json": json.dumps(rows, indent=1)[:-9] + "}{]"})
    assert prepared("a.json").text == "".join(row["text"] + EOS for row in rows)
    assert "b.json, line 319" in prepared("b.json", code=2)


def test_a_long_example_gets_the_ids_and_spans_of_the_whole():
    for words in (sentencepiece("pieces"), Tokenizer.train([TEXT], 400)):
        ids, offsets = pieces.located_ids(text := TEXT * 8, words)
        whole = words.encoding(text)
        assert len(text) > pieces.LONGEST_WHOLE and ids.tolist() == whole.ids
        assert list(map(tuple, offsets.tolist())) == whole.offsets


@pytest.mark.slow
@pytest.mark.parametrize(("field", "bytes_a_character"), [("completion", 70), ("text", 20)])
def test_memory_is_in_proportion_to_a_record(field, bytes_a_character):
    save_byte_tokenizer()
    peaks = []
    for copies in (10, 100):
        row = {field: TEXT * copies} | ({"prompt": "a "} if field == "completion" else {})
        line = f"prepare {write_lines('a.jsonl', [row])} --tokenizer bytes --out {copies}"
        code, peak = code_and_megabytes(line)
        assert code == 0
        peaks.append(peak)
    assert peaks[1] - peaks[0] < bytes_a_character * 90 * len(TEXT) / 2**20


def test_settings_files_have_limits():
    laughs = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
    merges = laughs.replace("[x]", "{x: 1}").replace("[*", "{<<: [*").replace("]\n", "]}\n")
    for text, cause in {laughs: "expand", merges: "expand|nested", "&a [*a]": "nested"}.items():
        with pytest.raises(InputError, match=cause):
            parse_yaml(text, "a.yaml")
    for depth in (100, 100_000):
        with pytest.raises(InputError, match=r"a\.json is"):
            parse_json(b'{"a":' * depth + b"1" + b"}" * depth, "a.json")
        for text in ("a = " + "[" * depth + "]" * depth, "a." * depth + "a = 1"):
            Path("a.toml").write_text(text)
            with pytest.raises(InputError, match=r"a\.toml is nested"):
                read_toml("a.toml", "settings file")
    with pytest.raises(InputError, match="past the limit"):
        read_toml("/dev/zero", "settings file")
    assert parse_yaml("a: &a {lr: 1e-5}\nb: {<<: *a}", "") == {x: {"lr": 1e-5} for x in "ab"}


def test_text_from_files_cannot_steer_a_terminal(prepared, caplog):
    logging.getLogger("minillm").warning("In %s.", ESCAPE)
    assert caplog.messages == ["In \\x1b]0;title\\x07."]
    write_files({"t.jinja": f"{{{{ raise_exception('{ESCAPE}') }}}}", f"d/{ESCAPE}.json": "[1]"})
    for message in (prepared(CHAT, "--chat-template t.jinja", code=2), prepared("d", code=2)):
        assert "\\x1b]0;title\\x07" in message and "\\\\x1b" not in message


@pytest.mark.parametrize(
    ("code", "line"),
    [
        ("import jax\n1 / 0\n", 2),
        ("def build(config, rngs):\n    return config.no_such_field\n", 2),
        ("\n\ndef build(:\n", 3),
        (
            "from minillm_jax import Decoder\nclass build(Decoder):\n"
            "    def unembed(self, hidden):\n        return hidden @ hidden[0, :3]\n",
            4,
        ),
    ],
)
def test_an_error_in_the_users_code_names_its_line(code, line, corpus, minillm):
    Path("mine.py").write_text(code)
    train = f"train {TINY} --data corpus.txt --out run --module mine.py:build"
    assert f"mine.py, line {line}" in minillm(train, code=2).err


def test_a_broken_side_file_is_named_by_its_path(prepared):
    save_byte_tokenizer()
    Path("bytes/tokenizer_config.json").write_text("{")
    assert "bytes/tokenizer_config.json is not valid JSON" in prepared([{"text": "a"}], code=2)


@pytest.mark.parametrize("line", ["train --data a --out {}", "convert {} out --to llama"])
def test_another_scheme_than_gs_is_refused(line, minillm):
    assert "gs://" in minillm(line.format("nowhere://b/run"), code=2).err
