"""A PyTorch module's parameters and blocks, under the names of the layout that it is in."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from os.path import commonprefix
from typing import Any, NamedTuple

from torch import Tensor, nn

from bridge._compare.stock.exact import branch
from bridge._hints import Hints
from bridge._layouts.detect import detect
from bridge._layouts.layout import Layout
from bridge._layouts.table import Table
from bridge._read.load import live_source, recognise
from minillm_jax._base.errors import InputError, require
from minillm_jax._model.config import ModelConfig


class Call(NamedTuple):
    input: Tensor
    output: Tensor


class TorchNames:
    def __init__(self, module: nn.Module, given: Layout | None = None) -> None:
        self.module, self.given = module, given
        source = live_source(self.module)
        self.layout, bare, *_ = detect(source.tensors, source.where, source.configs, given=given)
        self.tensors = {name: source.tensors[key] for key, name in bare.items()}
        self.keys = {name: key for key, name in bare.items()}
        """From the layout's name for a parameter to the module's own, wrappers included."""
        parameter = next(self.module.parameters())
        self.device, self.dtype = parameter.device, parameter.dtype

    def stated(self) -> dict[str, float]:
        """What the module's own config says, where it has a readable one."""
        with contextlib.suppress(InputError):
            hints = Hints(layout=self.given)  # type: ignore[arg-type]
            config = recognise(live_source(self.module), hints, quietly=True).snapshot.config
            return {"rope_theta": config.rope_theta, "norm_eps": config.norm_eps}
        return {}

    def paths(self, config: ModelConfig) -> dict[str, str]:
        """From our name for each block to its module's path, in the order in which they run."""
        theirs = {
            name: key for key, names in Table(self.layout, config).names.items() for name in names
        }
        theirs["head"] = self.layout.head
        order = [*branch(config, "attention"), *branch(config, "ffn")]
        inner = [f"layers.{index}.{part}" for index in range(config.n_layers) for part in order]
        paths = {}
        for block in ("embed", *inner, "norm", "head"):
            keys = [
                self.keys.get(key, key)
                for name, key in theirs.items()
                if f"{name}.".startswith(f"{block}.")
            ]
            paths[block] = commonprefix(keys).rpartition(".")[0]
        return paths

    @contextlib.contextmanager
    def recording(
        self, paths: Mapping[str, str], rows: tuple[int, ...]
    ) -> Iterator[dict[str, Call]]:
        """Gives, at its end, the input and output of each block. `rows` is the shape of the ids."""
        modules, calls = dict(self.module.named_modules(remove_duplicate=False)), dict[str, Call]()
        inputs, outputs = {}, {}

        def watch(block: str, module: nn.Module, stack: contextlib.ExitStack) -> None:
            # Copies, since the module may go on to change either in place.
            def before(_: nn.Module, args: Any, kwargs: Any) -> None:
                inputs[block] = (
                    first_tensor([*args, kwargs.get("hidden_states"), *kwargs.values()])
                    .cpu()
                    .clone()
                )

            def after(_: nn.Module, __: Any, output: Any) -> None:
                outputs[block] = first_tensor(output).cpu().clone()

            stack.enter_context(
                module.register_forward_pre_hook(before, with_kwargs=True, prepend=True)
            )
            stack.enter_context(module.register_forward_hook(after))

        with contextlib.ExitStack() as stack:
            for block, path in paths.items():
                if path in modules:
                    watch(block, modules[path], stack)
            yield calls

        def by_position(x: Tensor) -> Tensor:  # A module may fold the batch into the positions.
            folded = x.is_floating_point() and x.shape[:-1] == (math.prod(rows),)
            return x.reshape(*rows, -1) if folded else x

        for block, output in outputs.items():
            calls[block] = Call(by_position(inputs[block]), by_position(output))


def first_tensor(value: Any) -> Tensor:
    value = value["logits"] if isinstance(value, Mapping) else getattr(value, "logits", value)
    if isinstance(value, tuple | list):
        value = next((item for item in value if isinstance(item, Tensor)), None)
    require(
        isinstance(value, Tensor),
        "The module must return logits, or a tuple that starts with them.",
    )
    return value
