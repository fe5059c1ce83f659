"""Small tokenizers of the kinds that real models have."""

import io
import json
from pathlib import Path

import pytest
import tokenizers
from tokenizers import normalizers, pre_tokenizers

from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from tests.support import TEXT

NUMBERS = " ".join(str(n * 37 % 2000) for n in range(2000))


def byte_level(folder, *splits, normalizer=None, ignore_merges=False, spaced=False, **config):
    """With no `splits`, the one that we train."""
    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([TEXT, NUMBERS], 500).backend.to_str())
    has_own = any(isinstance(split, pre_tokenizers.Split) for split in splits)
    last = pre_tokenizers.ByteLevel(add_prefix_space=spaced, use_regex=not has_own)
    backend.pre_tokenizer = pre_tokenizers.Sequence([*splits, last]) if splits else last
    backend.normalizer, backend.model.ignore_merges = normalizer, ignore_merges
    backend.add_tokens(["<think>"])
    return _written(folder, backend, {"eos_token": "<|endoftext|>"} | config)


def split_by(pattern):
    return pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")


def sentencepiece(folder, prefix=True, keep_in=None, **config):
    """As Llama 2's, or without the prefix as Gemma's. `keep_in` gets its tokenizer.model."""
    library, model = pytest.importorskip("sentencepiece"), io.BytesIO()
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXT.splitlines()),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 500, "byte_fallback": True, "minloglevel": 2},
        **{"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True},
    )
    if keep_in:
        Path(keep_in, "tokenizer.model").write_bytes(model.getvalue())
    pieces = library.SentencePieceProcessor(model_proto=model.getvalue()).id_to_piece
    ids = {pieces(id_): id_ for id_ in range(500)}
    pairs = ((piece[:cut], piece[cut:]) for piece in ids for cut in range(1, len(piece)))
    merges = [pair for pair in pairs if set(pair) <= ids.keys()]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(ids, merges, unk_token="<unk>", byte_fallback=True)
    )
    steps = [normalizers.Prepend("▁")] * prefix + [normalizers.Replace(" ", "▁")]
    backend.normalizer = normalizers.Sequence(steps)
    backend.add_special_tokens(["<unk>", "<s>", "</s>"])
    start = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend.post_processor = start
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    return _written(folder, backend, named | config)


def _written(folder, backend, config):
    Path(folder).mkdir()
    files = {"tokenizer.json": backend.to_str(), "tokenizer_config.json": json.dumps(config)}
    write_sidecars(Path(folder), {name: text.encode() for name, text in files.items()})
    return Tokenizer.open(folder)
