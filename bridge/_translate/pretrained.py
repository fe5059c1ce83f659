"""What a model of transformers brings: its class, its inputs, its config and its tokenizer."""

import contextlib
import copy
import inspect
from typing import Any

import numpy as np
import torch
from torch import nn

from bridge._hints import Hints
from bridge._parity.modules import reference_module
from bridge._read.load import open_checkpoint
from minillm_jax._base.errors import InputError, cause_of, require, some_of
from minillm_jax._data.text.tokenizer import GENERATION_CONFIG, Sidecars, Tokenizer
from minillm_jax._io.hub import is_hub_id
from minillm_jax._io.paths import PathLike, exists, locate
from minillm_jax._io.transfer import local_copy

ROWS, LENGTH = 2, 24
OWN_FILES = "_minillm_sidecars"


def open_module(source: str) -> nn.Module:
    """As the class that its config names, or else as our twin of mini-llm or Pico."""
    import transformers

    is_on_the_hub = is_hub_id(source)
    require(
        is_on_the_hub or exists(locate(source)), f"There is nothing at {source}; check the path."
    )
    if not (is_on_the_hub or exists(locate(source) / "config.json")):
        return _twin(source)
    place = source if is_on_the_hub else str(local_copy(locate(source)))
    try:
        config = transformers.AutoConfig.from_pretrained(place, trust_remote_code=False)
        kind = getattr(transformers, (config.architectures or ["AutoModel"])[0])
        require(
            issubclass(kind, transformers.PreTrainedModel) or kind is transformers.AutoModel,
            "no model",
        )
        module, report = kind.from_pretrained(place, dtype=torch.float32, output_loading_info=True)
    except Exception as error:  # transformers raises all kinds.
        with contextlib.suppress(InputError):
            return _twin(source)
        raise InputError(
            f"transformers cannot open {source} ({cause_of(error)}). If it has code of its own, "
            "load it in a file of yours, and give that as --torch-module."
        ) from error
    missing = sorted(report["missing_keys"])
    require(not missing, f"{source} lacks {some_of(missing, 3)}, which would be random.")
    return module


def _twin(source: str) -> nn.Module:
    opened = open_checkpoint(source, Hints())
    module = reference_module(opened).eval()
    vars(module)[OWN_FILES] = opened.snapshot.sidecars
    return module


def example_inputs(module: Any, seed: int) -> dict[str, np.ndarray] | None:
    """None for a module that does not say what it takes."""
    config: Any = getattr(module, "config", None)
    name = getattr(module, "main_input_name", None)
    if not (name and hasattr(config, "get_text_config")):
        return None
    random, takes = np.random.default_rng(seed), inspect.signature(module.forward).parameters
    has_decoder = getattr(config, "is_encoder_decoder", False) and "decoder_input_ids" in takes

    def ids(length: int) -> np.ndarray:
        return random.integers(config.get_text_config(decoder=True).vocab_size, size=(ROWS, length))

    side = getattr(config, "image_size", 224)
    shapes = {
        "pixel_values": (getattr(config, "num_channels", 3), *np.broadcast_to(side, 2).tolist()),
        "input_features": (
            getattr(config, "num_mel_bins", 0),
            2 * getattr(config, "max_source_positions", 0),
        ),
        "input_values": (4000,),
    }
    if name == "input_ids":
        inputs = {name: ids(LENGTH)}
        if has_decoder or not module.can_generate():  # Such a model sees the padding on its right.
            inputs["attention_mask"] = np.arange(LENGTH) < np.array([[LENGTH], [LENGTH - 5]])
            inputs["attention_mask"] = inputs["attention_mask"].astype(np.int32)
        if (
            "token_type_ids" in takes
            and getattr(config, "type_vocab_size", 0) > 1
            and "attention_mask" in inputs
        ):
            inputs["token_type_ids"] = random.integers(config.type_vocab_size, size=(ROWS, LENGTH))
    else:
        require(all(shapes.get(name, [0])), f"Give an example of the module's {name} (--inputs).")
        inputs = {name: random.standard_normal((ROWS, *shapes[name]), np.float32)}
    return inputs | ({"decoder_input_ids": ids(LENGTH - 7)} if has_decoder else {})


def config_files(module: Any) -> dict[str, bytes]:
    if not hasattr(getattr(module, "config", None), "to_json_string"):
        return {}
    config = copy.deepcopy(module.config)
    config.architectures, config.dtype = [type(module).__name__], "float32"
    return {"config.json": config.to_json_string().encode()}


def tokenizer_files(module: Any, given: PathLike | None) -> Sidecars:
    files: dict[str, bytes] = {}
    if given not in (None, "none"):
        files |= Tokenizer.open(str(given)).files
    elif given is None and OWN_FILES in vars(module):
        files |= vars(module)[OWN_FILES]
    elif given is None and (own := getattr(module, "name_or_path", "")):
        with contextlib.suppress(InputError):  # A model of images has none.
            files |= Tokenizer.open(own).files
    if hasattr(getattr(module, "generation_config", None), "to_json_string"):
        files[GENERATION_CONFIG] = module.generation_config.to_json_string().encode()
    return files
