import json
import re
from pathlib import Path

import pytest

import bridge
from minillm_jax import Decoder
from tests.pytorch import SHAPES
from tests.support import sharp_model

MODEL = sharp_model(SHAPES["pico"].replace(context_len=40))


@pytest.fixture(autouse=True)
def _model():
    bridge.save(MODEL, "model", "pico")


@pytest.mark.slow
def test_the_table_and_the_json(minillm):
    assert "Parity holds: on 40 tokens" in minillm("parity model").out
    report = json.loads(minillm("parity model --seq-len 9 --rtol 1e-5 --json").out)
    assert report["ok"] and report["tokens"] == 9 and report["logits"]["top1_agreement"] == 1
    assert {row["tolerance"] for row in report["rows"]} == {1e-5}
    assert not json.loads(minillm("parity model --rtol 1e-12 --json", code=1).out)["ok"]


def test_two_checkpoints_in_different_layouts(minillm):
    assert "Parity holds" in minillm("convert model same --to llama --verify").out
    minillm("parity model --against same")
    weights = MODEL.weights()
    weights["layers.1.ffn.up"] *= 1.001
    bridge.save(Decoder(MODEL.config, weights=weights), "other", "llama")
    out = minillm("parity model --against other --train-steps 2 --report page.html", code=1).out
    assert "First divergence: model.layers.1.mlp" in out
    page = Path("page.html").read_text(encoding="utf-8")
    assert re.findall('aria-label="(.*?)"', page) == [
        "Error by layer",
        "Error by position",
        "Training loss",
    ]
    assert ">1e-6<" in page and not re.search(r">≤?1e-?\d+\.", page)
    assert not re.search("src=|href=|<script|url\\(", page)


def test_verify_catches_a_bad_conversion(minillm, monkeypatch):
    from bridge._write import writing

    write = writing.write_shards
    monkeypatch.setattr(
        writing,
        "write_shards",
        lambda folder, tensors, size: write(
            folder, tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}, size
        ),
    )
    assert "lm_head" in minillm("convert model out --to llama --verify", code=1).err


def test_the_users_own_module_and_their_text_stays_text(minillm):
    Path("mine.py").write_text(
        "from bridge.twins import PicoDecoder\n"
        "print('chatter')\n"
        "class Mine(PicoDecoder):\n"
        "    def __init__(self, config):\n"
        "        super().__init__(config)\n"
        "        self.layers[1].attention.theta = 1e4\n"
        "Mine.__name__ = '<script>[red]'\n"
    )
    line = "parity model --torch-module mine.py:Mine"
    report = json.loads(minillm(f"{line} --json --report page.html", code=1).out)
    assert report["first_divergence"] == "layers.1.attention" and "theta" in report["cause"]
    assert "&lt;script&gt;[red]" in Path("page.html").read_text(encoding="utf-8")
    assert "defines no Other" in minillm("parity model --torch-module mine.py:Other", code=2).err
