"""AdamW's state between PyTorch's state dict and ours, through the layouts' own tables."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from bridge._files.pickles import lazy_tensor
from bridge._files.training import Training
from bridge._layouts.detect import bare_names
from bridge._layouts.layout import Layout
from bridge._layouts.table import Table
from bridge._optimizer.muon import apart, export_muon, import_muon, tables
from bridge._optimizer.schedules import carried_schedule
from minillm_jax._base.errors import InputError, log, require, validated
from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.lazy_array import Lazy, LazyArray
from minillm_jax._checkpoint.snapshot import OptimizerState, Snapshot
from minillm_jax._model.config import ModelConfig
from minillm_jax._model.skeleton import check_shapes
from minillm_jax._train.settings.declare import names
from minillm_jax._train.settings.recipe import SCHEDULE, Recipe, as_carried

STATES = ("AdamW's moments", "Muon's momentum and AdamW's moments")


def import_optimizer(
    training: Training, layout: Layout, config: ModelConfig, where: object
) -> tuple[OptimizerState, int]:
    """The state, and the steps that it has taken."""
    (state_dict, muons), where = apart(training.optimizer), f"the optimizer of {where}"
    require(
        isinstance(state_dict, dict) and state_dict.get("param_groups") and "state" in state_dict,
        f"There is no state dict in {where}; save optimizer.state_dict().",
    )
    groups = [group for group in state_dict["param_groups"] if group["params"]]
    count = sum(len(x["params"]) for x in [*groups, *(muons["param_groups"] if muons else ())])
    spellings = (Table(spelling, config) for spelling in layout._in_memory())
    table = min(spellings, key=lambda table: abs(len(table.names) - count))
    table, muons_table = tables(table) if muons else (table, table)
    shapes = table.shapes
    members = _members(groups, table, where)
    settings = _hyperparameters(groups, members, shapes, where)
    states = {
        name: state_dict["state"].get(position, {})
        for group, group_names in zip(groups, members, strict=True)
        for position, name in zip(group["params"], group_names, strict=True)
    }
    steps = {int(state.get("step", 0)) for state in states.values()}
    require(
        len(steps) == 1,
        f"The tensors in {where} have taken {sorted(steps)} steps, as when some are frozen; "
        "convert without --with-optimizer.",
    )
    step = steps.pop()

    def moment(key: str) -> Lazy:
        if step == 0:
            return {
                name: LazyArray.of(np.broadcast_to(np.float32(0), shape))
                for name, shape in shapes.items()
            }
        found = {name: lazy_tensor(s[key], name, where) for name, s in states.items() if key in s}
        check_shapes(
            {name: array.shape for name, array in found.items()}, shapes, f"{key} of {where}"
        )
        return found

    mu, nu = (table.to_ours(moment(key)) for key in ("exp_avg", "exp_avg_sq"))
    momentum, more = import_muon(muons, muons_table, groups[0], step, where) if muons else ({}, {})
    carried, left = carried_schedule(training, groups[0], step, layout._own_recipe)
    settings |= carried | more
    left += ["clipping"] if "clip_norm" not in settings else []
    log.warning(
        "Carried: %s at step %d, %s. Not carried: %s; `train` takes %s as flags.",
        STATES[bool(muons)],
        step,
        ", ".join(f"{name} {value}" for name, value in settings.items()),
        ", ".join([*left, "batch size and the position in the data"]),
        "them" if "schedule" not in settings or "clip_norm" not in settings else "the batch size",
    )
    return OptimizerState(mu, nu, settings, momentum), step


def recipe_of(optimizer: OptimizerState) -> Recipe:
    known = {n: x for n, x in optimizer.settings.items() if n in names(Recipe) and x is not None}
    return validated(Recipe, as_carried(known), "The run's recipe")


def export_optimizer(snapshot: Snapshot, layout: Layout) -> dict[str, Any]:
    """What `torch.optim.AdamW.load_state_dict` takes, once `write_pickle` has written it.

    With Muon it is that and Muon's, under "adamw" and "muon".
    """
    optimizer, config, step = snapshot.optimizer, snapshot.config, snapshot.step or 0
    assert optimizer is not None
    recipe, known = recipe_of(optimizer), optimizer.settings
    table = Table(layout, config)
    table, muons_table = tables(table) if optimizer.momentum else (table, table)
    mu, nu = map(table.to_theirs, (optimizer.mu, optimizer.nu))
    state: dict[int, Any] = {}
    groups = []
    for index, members in enumerate(_grouped(table.shapes, recipe.decay)):
        positions = list(range(len(state), len(state) + len(members)))
        for position, name in zip(positions, members, strict=True):
            state[position] = {
                "step": LazyArray.of(np.array(step, np.float32)),
                "exp_avg": mu[name],
                "exp_avg_sq": nu[name],
            }
        groups.append(
            {
                "lr": recipe.learning_rate(step),
                "betas": (recipe.beta1, recipe.beta2),
                "eps": recipe.adam_eps,
                "weight_decay": 0.0 if index else recipe.weight_decay,
                **dict.fromkeys(("amsgrad", "maximize", "capturable", "differentiable"), False),
                **dict.fromkeys(("foreach", "fused")),
                "decoupled_weight_decay": True,
                **({"initial_lr": recipe.lr} if "schedule" in known else {}),
                "params": positions,
            }
        )
    stays = [*SCHEDULE, "clip_norm"] if "schedule" in known else ["clip_norm"]
    stays = [] if layout._is_for_trainer and not optimizer.momentum else stays
    left = {name: known[name] for name in stays if name in known}
    left = {
        name: x for name, x in left.items() if x or name not in ("cooldown_steps", "warmup_start")
    }
    log.warning(
        "Carried: %s at step %d, its settings and its learning rate of %g, in %s. "
        "Not carried: %sthe position in the data.",
        STATES[bool(optimizer.momentum)],
        step,
        groups[0]["lr"],
        "one group" if recipe.decay == "all" else "two groups (matrices, then the rest)",
        "".join(f"{name} {value}, " for name, value in left.items()),
    )
    adamws = {"state": state, "param_groups": groups}
    if not optimizer.momentum:
        return adamws
    return {
        "muon": export_muon(optimizer.momentum, muons_table, recipe, groups[0]),
        "adamw": adamws,
    }


def _grouped(shapes: Mapping[str, Shape], decay: str) -> list[list[str]]:
    if decay == "all":
        return [list(shapes)]
    return [[name for name in shapes if min(len(shapes[name]), 2) == rank] for rank in (2, 1)]


def _members(groups: list[dict[str, Any]], table: Table, where: str) -> list[list[str]]:
    """The tensors of each group. PyTorch only numbers them, so a wrong guess would be silent."""
    shapes, layout, config = table.shapes, table.layout, table.config
    if all("param_names" in group for group in groups):
        bare = bare_names(
            layout, [name for group in groups for name in group["param_names"]], where
        )
        tied = {layout.head: layout.embed} if config.tie_embeddings else {}
        members = [[tied.get(bare[n], bare[n]) for n in group["param_names"]] for group in groups]
        check_shapes(
            {name: shapes.get(name, ()) for group in members for name in group}, shapes, where
        )
        return members
    sizes = [len(group["params"]) for group in groups]
    for decay in ("all", "matrices"):
        if list(map(len, members := _grouped(shapes, decay))) == sizes:
            return members
    raise InputError(
        f"The grouping of {where} ({sizes} tensors) is neither one group of all {len(shapes)}, nor "
        "the matrices and then the rest; build it from named_parameters(), so that it has names."
    )


def _hyperparameters(
    groups: list[dict[str, Any]], members: list[list[str]], shapes: Mapping[str, Shape], where: str
) -> dict[str, Any]:
    for group in groups:
        is_adam = {"betas", "eps", "amsgrad"} <= group.keys()
        require(
            is_adam,
            f"Only AdamW's state is carried, or that and Muon's, and {where} is something else.",
        )
        for option in ("amsgrad", "maximize"):
            require(not group.get(option), f"{option} is set in {where}, and ours has none.")
        require(
            group.get("decoupled_weight_decay", True) or not group["weight_decay"],
            f"The weight decay in {where} is Adam's L2 penalty, and ours is AdamW's.",
        )
    shared = {tuple(map(float, (group["lr"], *group["betas"], group["eps"]))) for group in groups}
    require(
        len(shared) == 1, f"The groups of {where} differ in lr, betas or eps; ours has one of each."
    )
    decays = {
        (min(len(shapes[name]), 2), float(group["weight_decay"]))
        for group, group_names in zip(groups, members, strict=True)
        for name in group_names
    }
    rate = max(decay for _, decay in decays)
    only_matrices = len(groups) > 1 and decays == {(2, rate), (1, 0.0)}
    require(
        only_matrices or decays == {(2, rate), (1, rate)},
        f"The grouping of {where} decays neither everything alike nor just the matrices.",
    )
    settings = dict(zip(("lr", "beta1", "beta2", "adam_eps"), shared.pop(), strict=True))
    return settings | {"weight_decay": rate, "decay": "matrices" if only_matrices else "all"}
