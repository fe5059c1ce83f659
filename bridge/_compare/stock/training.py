"""The training levels: every gradient, and a few AdamW steps of the real trainer."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from bridge._compare.report.findings import Row
from bridge._compare.report.tolerance import Judge, as_float64
from bridge._compare.stock.exact import Exact
from bridge._compare.stock.forward import next_tokens, token_losses
from bridge._compare.stock.names import TorchNames, first_tensor
from bridge._files.pickles import lazy_tensor
from bridge._layouts.table import Table
from minillm_jax._data.batches.batch import Batch
from minillm_jax._model.decoder import Decoder
from minillm_jax._model.skeleton import Skeleton
from minillm_jax._ops import with_fast_forms
from minillm_jax._ops.execution import Execution
from minillm_jax._train.gradients import loss_and_gradients
from minillm_jax._train.objective import Objective
from minillm_jax._train.optim.optimizers import Optimizer
from minillm_jax._train.settings.recipe import Recipe
from minillm_jax._train.state import TrainState
from minillm_jax._train.step import Step, compile_step

# High enough that a fault in the optimizer shows, and low enough that rounding does not grow.
RECIPE = Recipe(lr=1e-3, schedule="constant")
# AdamW divides by each gradient's size, so where that is tiny, rounding decides the update.
UPDATE_CEILING = {"float32": 0.05, "mixed": 0.9, "bfloat16": 0.9}

Parameters = dict[str, Tensor]
Forward = Callable[[Tensor, Parameters], Tensor]


@dataclass(frozen=True)
class Trainers:
    """The same training in Flax, in PyTorch and in float64, each on a copy of its weights."""

    model: Decoder
    side: TorchNames
    exact: Exact
    execution: Execution
    judge: Judge

    def gradient_rows(self, tokens: np.ndarray) -> dict[str, Row]:
        """By our name for each weight."""
        compute = jax.jit(functools.partial(loss_and_gradients, self._plan().objective))
        flax = compute(TrainState(self._flax_weights(), {}, {}), _batch(tokens), jax.random.key(0))[
            1
        ]
        pytorch = self._under_our_names(
            _gradients(self._torch_forward, self._torch_weights(), tokens)
        )
        exact = (
            {}
            if self.judge.rtol is not None
            else _gradients(self._exact_forward, self._exact_weights(), tokens)
        )
        rows = {}
        for key, names in Table(self.side.layout, self.model.config).names.items():
            for name in names:
                label = self.side.keys[key] + (f" [{name.rpartition('.')[2]}]" if names[1:] else "")
                rows[name] = self.judge.row(
                    "gradient", label, flax[name], pytorch[name], exact.get(name)
                )
        return rows

    def step_rows(self, batches: Sequence[np.ndarray]) -> tuple[list[Row], dict[str, list[float]]]:
        """The rows, and the loss curves."""
        plan, weights, flax_losses = self._plan(), self._flax_weights(), []
        take_step, state = compile_step(plan), TrainState(weights, {}, plan.optimizer.init(weights))
        for done, tokens in enumerate(batches):
            state, result = take_step(state, _batch(tokens), np.int32(done), np.float32(RECIPE.lr))
            flax_losses.append(float(result.loss))
        trained = self._torch_weights()
        torch_losses = _train(self._torch_forward, trained, batches)
        flax, pytorch = self._update(state.weights), self._update(self._under_our_names(trained))
        exact, exact_losses = None, None
        if self.judge.rtol is None:
            exact_losses = _train(self._exact_forward, trained := self._exact_weights(), batches)
            exact = self._update(trained)
        name, ceiling = (
            f"weight update after {len(batches)} steps",
            UPDATE_CEILING[self.execution.precision],
        )
        update = self.judge.row("update", name, flax, pytorch, exact, ceiling)
        curve = self.judge.row(
            "training", "training losses", flax_losses, torch_losses, exact_losses
        )
        return [curve, update], {"flax": flax_losses, "pytorch": torch_losses}

    def _plan(self) -> Step:
        config = dataclasses.replace(self.model.config, dropout=0.0, router_aux_loss_coef=0.0)
        model = Decoder(config, abstract=True)
        objective = Objective(
            Skeleton.of(model),
            with_fast_forms(dataclasses.replace(self.execution, custom_vjp=True)),
        )
        return Step(objective, Optimizer.of("adamw", RECIPE))

    def _flax_weights(self) -> dict[str, jax.Array]:
        return {name: jnp.array(w, jnp.float32) for name, w in self.model.weights().items()}

    def _torch_weights(self) -> Parameters:
        return {
            key: p.detach().clone().requires_grad_()
            for key, p in self.side.module.named_parameters()
        }

    def _exact_weights(self) -> Parameters:
        return {name: w.double().requires_grad_() for name, w in self.exact.weights.items()}

    def _torch_forward(self, tokens: Tensor, weights: Parameters) -> Tensor:
        device, is_mixed = self.side.device, self.execution.precision == "mixed"
        with torch.autocast(device.type, torch.bfloat16, enabled=is_mixed):
            output = torch.func.functional_call(self.side.module, weights, tokens.to(device))
        return first_tensor(output).float()

    def _exact_forward(self, tokens: Tensor, weights: Parameters) -> Tensor:
        return Exact(self.exact.config, weights)(tokens)

    def _under_our_names(self, values: Parameters) -> dict[str, np.ndarray]:
        keys = self.side.keys
        theirs = {
            name: lazy_tensor(values[keys[name]], name, "the module")
            for name in keys
            if keys[name] in values
        }
        layout = self.side.layout
        if layout.embed not in theirs:  # A tied pair goes by the name that was registered first.
            theirs[layout.embed] = theirs.pop(layout.head)
        return {
            name: x.read() for name, x in Table(layout, self.model.config).to_ours(theirs).items()
        }

    def _update(self, trained: Mapping[str, object]) -> Tensor:
        return torch.cat(
            [(as_float64(trained[name]) - w).flatten() for name, w in self.exact.weights.items()]
        )


def _batch(tokens: np.ndarray) -> Batch:
    return Batch(tokens, next_tokens(tokens), np.ones(tokens.shape, np.float32))


@torch.enable_grad()
def _backward(forward: Forward, weights: Parameters, tokens: np.ndarray) -> float:
    loss = token_losses(forward(torch.from_numpy(tokens).long(), weights), tokens).mean()
    if loss.requires_grad:
        loss.backward()
    return loss.item()


def _gradients(forward: Forward, weights: Parameters, tokens: np.ndarray) -> Parameters:
    _backward(forward, weights, tokens)
    return {name: torch.zeros_like(w) if w.grad is None else w.grad for name, w in weights.items()}


def _train(forward: Forward, weights: Parameters, batches: Sequence[np.ndarray]) -> list[float]:
    groups = [
        {"params": [w for w in weights.values() if min(w.ndim, 2) == rank], "weight_decay": decay}
        for rank, decay in ((2, RECIPE.weight_decay), (1, 0.0))
    ]
    optimizer = torch.optim.AdamW(groups, RECIPE.lr, (RECIPE.beta1, RECIPE.beta2), RECIPE.adam_eps)
    losses = []
    for tokens in batches:
        optimizer.zero_grad()
        losses.append(_backward(forward, weights, tokens))
        torch.nn.utils.clip_grad_norm_(list(weights.values()), RECIPE.clip_norm)
        optimizer.step()
    return losses
