"""The PyTorch module that a checkpoint is compared through."""

import inspect
from typing import Any

import torch
from torch import nn

from bridge._files.pickles import to_tensor
from bridge._layouts.detect import detect
from bridge._layouts.fitting import best_fit, fitted
from bridge._layouts.hugging_face.choice import HUGGING_FACE
from bridge._layouts.layout import Layout
from bridge._layouts.registry import LAYOUTS, NAMED
from bridge._read.load import Opened, live_source
from bridge._write.save import state_dict
from minillm_jax._base.errors import log, require
from minillm_jax._base.user_code import building, required_arguments
from minillm_jax._model.skeleton import check_shapes, shapes_of


def reference_module(opened: Opened) -> nn.Module:
    """The layout's own: our twin, transformers' class or the user's. It is in float32."""
    layout = opened.layout if opened.layout and opened.layout.module else _closest_layout(opened)
    if opened.layout and layout is not opened.layout:
        log.warning(
            "The %s layout brings no PyTorch module, so the model is compared in the %s layout. To "
            "check the names and the pairing too, give --torch-module.",
            opened.layout.name,
            layout.name,
        )
    assert layout.module is not None
    module, layout = layout.module(_config_object(opened, layout)), layout._in_memory()[0]
    state = _state(opened, layout)
    parameters = dict(module.named_parameters(remove_duplicate=False))
    names = detect(parameters, "the module", given=layout).names
    found = {name: parameters[key] for key, name in names.items()}
    check_shapes(shapes_of(state), shapes_of({layout.head: state[layout.head]} | found), "the file")
    for name, parameter in found.items():  # With no second copy, and a tied pair stays one.
        parameter.data = state[name]
    return module


def named_layout(opened: Opened, is_the_users: object = False) -> Layout | None:
    """The module's, where detection could not find it."""
    given = opened.given
    is_own = given and given not in NAMED.values() and (is_the_users or given.module)
    return given if is_own else None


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
        keys, configs = module.state_dict().keys(), live_source(module).configs
        layout, bare, *_ = detect(keys, "the module", configs, given=named_layout(opened, True))
        state = _state(opened, layout)
        # What is missing or extra is for the check to report.
        module.load_state_dict(
            {key: state[name] for key, name in bare.items() if name in state}, strict=False
        )
    return module


def _closest_layout(opened: Opened) -> Layout:
    """The first with a module that holds the model unchanged, beginning with the one it is like."""
    snapshot = opened.snapshot
    order = sorted(LAYOUTS.values(), key=lambda layout: layout.name != snapshot.config.init)
    fits = (best_fit(snapshot, layout) for layout in order if layout.module)
    exact = next((fit.layout for fit in fits if not (fit.obstacles or fit.changes)), None)
    obstacles = [] if exact else best_fit(snapshot, HUGGING_FACE).obstacles
    require(
        not obstacles,
        f"No layout's PyTorch module computes this model ({'; '.join(obstacles)}), so there is "
        "nothing to compare it with. Give `minillm parity` your own as --torch-module.",
    )
    return exact or fitted(snapshot.replace(optimizer=None), HUGGING_FACE)[1]


def _config_object(opened: Opened, layout: Layout) -> Any:
    return layout._config_object(opened.snapshot, opened.stated if opened.layout is layout else {})


def _state(opened: Opened, layout: Layout) -> dict[str, torch.Tensor]:
    """The file's own tensors where it has them, so that a fault in our table shows."""
    own = opened.layout
    if opened.tensors is None or own is None or _spelling(own) != _spelling(layout):
        snapshot = opened.snapshot.replace(optimizer=None).astype("float32")
        return state_dict(*fitted(snapshot, layout))
    state = {name: to_tensor(tensor.astype("float32")) for name, tensor in opened.tensors.items()}
    return {layout.head: state[layout.embed]} | state


def _spelling(layout: Layout) -> tuple[Any, ...]:
    return layout.embed, layout.layers, layout.layer, layout.interleaved, layout.qkv_by_group
