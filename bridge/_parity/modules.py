"""The PyTorch module that a checkpoint is compared through."""

import contextlib
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from bridge import twins
from bridge._files.pickles import to_tensor
from bridge._layouts import LAYOUTS, detect
from bridge._layouts.table import Layout
from bridge._load import Opened
from bridge._save import fitted, state_dict
from minillm_jax._data.tokenizer import SOURCE_CONFIG, companion_json
from minillm_jax._errors import InputError, import_extra
from minillm_jax._user_code import building, required_arguments


def reference_module(opened: Opened) -> nn.Module:
    """Our twin, or transformers' own class, in float32."""
    layout = opened.layout or _closest_layout(opened)
    config = _config_object(opened, layout)
    if layout.name == "llama":
        with torch.device("meta"):  # Drawing weights that are about to be replaced is slow.
            module = _transformers().AutoModelForCausalLM.from_config(
                config, trust_remote_code=False
            )
        module.model.rotary_emb = type(module.model.rotary_emb)(config)
    else:
        module = (twins.GPT if layout.name == "minillm" else twins.PicoDecoder)(config)
    module.load_state_dict(_state(opened, layout), assign=layout.name == "llama")
    if layout.name == "llama" and config.tie_word_embeddings:
        module.lm_head.weight = module.model.embed_tokens.weight
    return module


def users_module(address: str, maker: Any, opened: Opened) -> nn.Module:
    """A module, or a function of no arguments that makes one, is taken as it is.

    A class, or a function of the config, is built and then given the checkpoint's weights.
    """
    with building(address):
        return _made(maker, opened)


def _made(maker: Any, opened: Opened) -> nn.Module:
    if isinstance(maker, nn.Module):
        return maker
    takes_config = bool(required_arguments(maker))
    module = (
        maker(_config_object(opened, opened.layout or _closest_layout(opened)))
        if takes_config
        else maker()
    )
    if takes_config or inspect.isclass(maker):
        layout, bare = detect(module.state_dict(), "the module")
        state = _state(opened, layout)
        # What is missing or extra is for the check to report.
        module.load_state_dict(
            {key: state[name] for key, name in bare.items() if name in state}, strict=False
        )
    return module


def _closest_layout(opened: Opened) -> Layout:
    """For a model in our own layout: the first that holds it unchanged."""
    order = ["pico", "minillm"] if opened.snapshot.config.init == "pico" else ["minillm", "pico"]
    for name in order:
        with contextlib.suppress(InputError):
            if LAYOUTS[name].fit(opened.snapshot).config == opened.snapshot.config:
                return LAYOUTS[name]
    return LAYOUTS["llama"]


def _config_object(opened: Opened, layout: Layout) -> Any:
    snapshot = opened.snapshot
    if layout.name != "llama":
        config = snapshot.config
        of_a_fork = {"rope_theta": config.rope_theta, "norm_eps": config.norm_eps}
        return SimpleNamespace(**of_a_fork | layout.write_config(config, {}))
    fields = layout.write_config(layout.fit(snapshot).config, snapshot.companions)
    # transformers reads the file's own config where there is one, so a fault in our reading shows.
    stated = companion_json(snapshot.companions, SOURCE_CONFIG) if opened.layout is layout else {}
    tied = {"tie_word_embeddings": snapshot.config.tie_embeddings}
    return _transformers().AutoConfig.for_model(
        **((stated if "hidden_size" in stated else fields) | tied)
    )


def _state(opened: Opened, layout: Layout) -> dict[str, torch.Tensor]:
    """The file's own tensors where it has them, so that a fault in our table shows."""
    if opened.layout is not layout or opened.tensors is None:
        return state_dict(
            fitted(opened.snapshot.replace(optimizer=None).astype("float32"), layout), layout
        )
    state = {name: to_tensor(tensor.astype("float32")) for name, tensor in opened.tensors.items()}
    return {layout.head: state[layout.embed]} | state


def _transformers() -> Any:
    return import_extra("transformers", "torch", "Checking a Hugging Face model")
