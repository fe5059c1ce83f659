"""Any PyTorch module, run as it is and left as it was found."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.lines import call_users_code
from bridge._compare.sides.rounding import (
    FLOAT32_EPS,
    Rounding,
    looks_like_waves,
    shaken_tables,
    unfused,
    unwatched,
)
from bridge._files.tensors import as_tensor
from minillm_jax._base.errors import InputError, require

NARROW = {torch.bfloat16: "bfloat16", torch.float16: "float16"}
EPS = {"float32": FLOAT32_EPS, "float16": 2.0**-10, "bfloat16": 2.0**-7, "mixed": 2.0**-7}


class Original:
    """The module that a port is held against."""

    def __init__(self, module: nn.Module, precision: str | None = None) -> None:
        self.module = unwrapped(module)
        state = self.module.state_dict(keep_vars=True)
        self.state: dict[str, Tensor] = {k: v for k, v in state.items() if isinstance(v, Tensor)}
        first_names = {tensor: name for name, tensor in reversed(self.state.items())}
        self.canonical = {name: first_names[tensor] for name, tensor in self.state.items()}
        """A tied tensor has several names, and goes by the first."""
        self.weights = {
            name: tensor
            for name, tensor in self.state.items()
            if self.canonical[name] == name and tensor.is_floating_point()
        }
        self.parameters = [n for n, w in self.weights.items() if isinstance(w, nn.Parameter)]
        sizes: Counter[tuple[torch.dtype, torch.device]] = Counter()
        for name, weight in self.module.named_parameters():
            require(not weight.is_meta, f"{name} is on the meta device, and has no values.")
            sizes[weight.dtype, weight.device] += weight.numel() * weight.is_floating_point()
        usual = torch.float32, torch.device("cpu")
        self.dtype, self.device = max(sizes, key=sizes.__getitem__, default=usual)
        self.precision = checked_precision(self.dtype, precision)
        norms = [part for part in self.module.modules() if _is_batch_norm(part)]
        self._norms, self.norm_modes = norms, {part.training for part in norms}
        """Whether its batch norms use the batch's statistics. Empty if it has none."""

    @property
    def batch_statistics(self) -> bool | None:
        """None if its batch norms are in different modes."""
        return None if len(self.norm_modes) > 1 else any(self.norm_modes)

    @property
    def statistics(self) -> dict[str, Tensor]:
        """The running statistics as they are now."""
        return {
            f"{path}.{name}".lstrip("."): buffer
            for path, part in self.module.named_modules()
            if _is_batch_norm(part)
            for name, buffer in part.named_buffers()
            if buffer.is_floating_point()
        }

    @property
    def vocabularies(self) -> set[int]:
        return {x.num_embeddings for x in self.module.modules() if isinstance(x, nn.Embedding)}

    def by_name(self, inputs: Inputs) -> dict[str, Any]:
        """Each input under its parameter's name in `forward`."""
        parameters = inspect.signature(self.module.forward).parameters.values()
        names = [one.name for one in parameters if one.kind < one.VAR_POSITIONAL]
        names += [f"input {place}" for place in range(len(names), len(inputs.args))]
        return dict(zip(names, inputs.args, strict=False)) | inputs.kwargs

    def tensors(self, inputs: Inputs) -> list[Tensor]:
        def tensor(array: np.ndarray) -> Tensor:
            made = as_tensor(array).to(self.device)
            if made.dtype == torch.int32:
                return made.long()
            return made.to(self.dtype) if made.is_floating_point() else made

        return [tensor(array) for array in inputs.arrays]

    def __call__(self, inputs: Inputs, tensors: list[Tensor] | None = None) -> Any:
        """Gradients are recorded only when `tensors` stand in for the inputs' arrays."""
        with self.keeping_statistics():
            return self.step(inputs, tensors)

    def step(self, inputs: Inputs, tensors: list[Tensor] | None = None) -> Any:
        """The same call, but it may move the running statistics."""
        call = inputs.holding(self.tensors(inputs) if tensors is None else tensors)
        mixed = torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "mixed")
        tracked = tensors is not None and torch.is_grad_enabled()
        try:
            with steady(self.module), _NoDropout(), mixed, torch.set_grad_enabled(tracked):
                return call_users_code(self.module, *call.args, **call.kwargs)
        except Exception as error:  # The user's own code can raise anything.
            raise InputError(
                f"The PyTorch module failed on {inputs} ({type(error).__name__}: {error})."
            ) from error

    @contextlib.contextmanager
    def keeping_statistics(self) -> Iterator[None]:
        """Within it, the batch norms that train write to copies."""
        own = [(part, dict(part._buffers)) for part in self._norms if part.training]
        try:
            with unwatched():
                for part, buffers in own:
                    part._buffers.update(
                        {k: x.clone() for k, x in buffers.items() if x is not None}
                    )
            yield
        finally:
            for part, buffers in own:
                part._buffers.update(buffers)

    @contextlib.contextmanager
    def in_eval_mode(self) -> Iterator["Original"]:
        with steady(self.module):  # Which puts the modes back.
            for part in self._norms:
                part.training = False
            yield Original(self.module)

    @contextlib.contextmanager
    def in_float32(self) -> Iterator["Original"]:
        tensors = (*self.module.parameters(), *self.module.buffers())
        with holding({x: x.detach().float() for x in tensors if x.dtype in NARROW}):
            yield Original(self.module)

    @contextlib.contextmanager
    def watched(self, mode: Rounding, seed: int | None = None) -> Iterator[None]:
        tables = {} if seed is None else shaken_tables(self.module, seed)
        with holding(tables), unfused(), mode:
            yield


class _NoDropout(torch.overrides.TorchFunctionMode):
    """For calls such as `F.dropout(x, 0.1)`, which take no notice of a module's mode."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if name == "scaled_dot_product_attention" and "dropout_p" in kwargs:
            kwargs = kwargs | {"dropout_p": 0.0}
        return args[0] if "dropout" in name and args else func(*args, **kwargs)


def unwrapped(module: nn.Module) -> nn.Module:
    """torch.compile's wrapper would trace our hooks away, or compile again for them."""
    require(
        isinstance(module, nn.Module), f"Expected a PyTorch module, not a {type(module).__name__}."
    )
    return getattr(module, "_orig_mod", module)


def _is_batch_norm(part: nn.Module) -> bool:
    """PyTorch's own, or any layer with running statistics."""
    names = (name for name, _ in part.named_buffers(recurse=False))
    is_leaf = next(part.children(), None) is None
    return is_leaf and any(re.search(r"(running|moving)_|^(mean|var)$", name) for name in names)


def checked_precision(dtype: torch.dtype, asked: str | None) -> str:
    natural = NARROW.get(dtype, "float32")
    require(
        asked in (None, natural) or (asked, natural) == ("mixed", "float32"),
        f"A {natural} module cannot be compared in {asked} precision: bfloat16 is for a module "
        "with bfloat16 weights, and float32 and mixed for one with float32 weights.",
    )
    return asked or natural


@contextlib.contextmanager
def holding(replacements: Mapping[Tensor, Tensor]) -> Iterator[None]:
    """Gives tensors other contents for a while. Their own are never written to."""
    own = {tensor: tensor.data for tensor in replacements}
    try:
        for tensor, contents in replacements.items():
            tensor.data = contents
        yield
    finally:
        for tensor, contents in own.items():
            tensor.data = contents


def telling_weights(original: Original, seed: int, float32: bool = False) -> dict[Tensor, Tensor]:
    """For `holding`: random weights, all different, and large enough for attention to choose."""
    random, made = torch.Generator().manual_seed(seed), {}
    statistics = original.statistics
    for name, weight in original.weights.items():
        contents = weight.detach()
        noise = torch.randn(weight.shape, generator=random).to(weight.device)
        if _is_fixed(weight):  # The port may compute such a table itself. Statistics move, though.
            if name in statistics:
                contents = 0.2 * noise if name.endswith("mean") else (0.2 * noise).exp()
        elif weight.squeeze().ndim > 1:
            contents = noise.mul_(0.6 * weight.squeeze()[0].numel() ** -0.5)
        else:
            contents = 0.2 * noise + (weight.detach().float().mean() > 0.5)
        made[weight] = contents.to(torch.float32 if float32 else weight.dtype)
    return made


def _is_fixed(weight: Tensor) -> bool:
    """A buffer, or a frozen parameter that holds waves or their frequencies."""
    if not isinstance(weight, nn.Parameter):
        return True
    falls = weight.ndim == 1 and len(weight) > 1 and bool((weight.diff() < 0).all())
    return not weight.requires_grad and (falls or looks_like_waves(weight))


@contextlib.contextmanager
def steady(module: nn.Module) -> Iterator[None]:
    """No dropout, compilation or TF32, while batch norms keep their mode. All is put back."""
    modes = {part: part.training for part in module.modules()}
    backends = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
    precisions, overall = [backend.fp32_precision for backend in backends], "highest"
    with contextlib.suppress(RuntimeError):  # Raised once the newer setting has been used.
        overall = torch.get_float32_matmul_precision()
    cudnn = torch.backends.cudnn.enabled
    try:
        for part in modes:
            part.training = part.training and _is_batch_norm(part)
        torch.set_float32_matmul_precision("highest")
        torch.backends.cudnn.enabled = False  # Its convolutions take TF32 by default.
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.backends.cudnn.enabled = cudnn
        torch.set_float32_matmul_precision(overall)
        for backend, precision in zip(backends, precisions, strict=True):
            backend.fp32_precision = precision
        for part, training in modes.items():
            part.training = training
