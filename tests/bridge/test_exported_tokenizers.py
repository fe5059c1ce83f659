"""An export gives our token ids in transformers 4 and 5, or is refused. Rare text gets a notice."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from tokenizers import pre_tokenizers

import bridge
from minillm_jax import InputError
from minillm_jax._data.text.tokenizer_classes import QWENS_SPLIT
from scripts.outside import packages
from tests.bridge.vocabularies import byte_level, sentencepiece, split_by
from tests.support import TEXT, config, sharp_model

pytest.importorskip("transformers")

TEXTS = [TEXT[:2000], "In 1998, 37 cafe\u0301s  closed.", " a</s>b <|endoftext|> c<think>"]
ENCODE = """
import json, sys, transformers
folders, texts = json.load(sys.stdin)
load = transformers.AutoTokenizer.from_pretrained
print(json.dumps({folder: load(folder)(texts).input_ids for folder in folders}))
"""


@pytest.mark.peer
def test_each_version_gives_our_ids_or_is_named(caplog):
    digits = pre_tokenizers.Digits(individual_digits=True)
    kinds = {
        "plain": byte_level("plain"),
        "spaced": byte_level("spaced", spaced=True),
        "digits": byte_level("digits", digits, tokenizer_class="GPT2Tokenizer"),
        "gpt2": byte_level("gpt2", tokenizer_class="GPT2Tokenizer"),
        "new": byte_level("new", tokenizer_class="TokenizersBackend"),
        "qwen": byte_level("qwen", split_by(QWENS_SPLIT)),
        "pieces": sentencepiece("pieces"),
        "llama": sentencepiece("llama", tokenizer_class="LlamaTokenizer", legacy=True),
        "no-bos": sentencepiece("no-bos", tokenizer_class="LlamaTokenizer", add_bos_token=False),
    }
    shapes = [{}, {"qkv_bias": True}, {"qk_norm": True}, {"windows": (8,)}, {"logit_divisor": 2.0}]
    exports = {}
    for number, shape in enumerate(shapes):
        model = sharp_model(config(vocab_size=512, n_layers=1, **shape))
        for kind, tokenizer in kinds.items():
            caplog.clear()
            try:
                bridge.save(model, f"{kind}-{number}", tokenizer=kind)
            except InputError as error:  # Only Qwen2's class cannot be talked out of its own split.
                assert "qkv_bias" in shape and "--tokenizer none" in str(error)
                continue
            ours = [tokenizer.backend.encode(text).ids for text in TEXTS]
            exports[f"{kind}-{number}"] = ours, caplog.text
    assert not exports["plain-0"][1] and "In transformers 5" in exports["qwen-1"][1]
    assert "plain-1" not in exports
    for version, path in ((4, packages("flax-twins")), (5, "")):
        found = subprocess.run(
            [sys.executable, "-c", ENCODE],
            input=json.dumps([list(exports), TEXTS]).encode(),
            env=os.environ | {"PYTHONPATH": path},
            stdout=subprocess.PIPE,
            check=True,
        )
        theirs = json.loads(found.stdout)
        differing = {name for name, (ours, _) in exports.items() if theirs[name] != ours}
        named = {name for name, (_, said) in exports.items() if f"transformers {version}" in said}
        assert differing == named
        assert not [name for name, (ours, _) in exports.items() if theirs[name][0] != ours[0]]


def test_another_tokenizer_than_the_models_is_refused():
    byte_level("own"), sentencepiece("other")
    bridge.save(sharp_model(config(vocab_size=512)), "model", "jax", tokenizer="own")
    with pytest.raises(InputError, match="other is not the model's"):
        bridge.convert("model", "out", "llama", tokenizer="other")
    assert not Path("out").exists()
