"""A port's program cut into stages, each of which can run once one more weight is known."""

import collections
import functools
import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge._compare.trace.program import Program, Step, run, unit_slice
from bridge._match.names import slot_name
from minillm_jax._base.types import Shape

Arrays = dict[int, Any]

COMBINING = (
    "add",
    "concatenate",
    "stack",
    "select_n",
    "scatter",
    "scatter-add",
    "dynamic_update_slice",
)


@dataclass(eq=False)
class Slot:
    """A weight, or one layer of a weight that is a stack."""

    weight: str
    shape: Shape
    axis: int | None = None
    index: int = 0
    feeds: list[int] = field(default_factory=list)
    """The program's arrays that are this one."""
    turns: Sequence[Callable[[np.ndarray], np.ndarray]] = ()
    """The reshapes and transpositions that the stack goes through before it is cut."""
    steps: list[Step] = field(default_factory=list)
    live: set[int] = field(default_factory=set)
    """The arrays that later stages need."""

    @property
    def name(self) -> str:
        return slot_name(self.weight, self.axis, self.index)

    def arrays(self, value: np.ndarray) -> dict[int, np.ndarray]:
        whole = value if self.axis is None else np.expand_dims(value, self.axis)
        for turn in self.turns:
            whole = turn(whole)
        return dict.fromkeys(self.feeds, whole)


def stages(program: Program) -> tuple[Arrays, list[Slot]]:
    """The arrays that need no weight, and the slots in the order in which they meet the inputs."""
    start, weighted, steps = dict(program.given), {*program.weights.values()}, []
    for step in program.steps:
        if weighted.intersection(step.inputs):
            weighted.update(step.outputs)
            steps.append(step)
        else:
            run(step, start)
    users = collections.defaultdict(list)
    for step in steps:
        for number in step.inputs:
            users[number].append(step)
    slots, replaced = [], set[int]()
    for name, number in program.weights.items():
        found, cutting = _slots(name, program.shapes[number].shape, number, users, start)
        if cutting and _are_side_by_side(found, users):
            found, cutting = [Slot(name, program.shapes[number].shape, feeds=[number])], []
        slots += found
        replaced.update(map(id, cutting))
    steps = [step for step in steps if id(step) not in replaced]
    slots = _by_first_use(slots, steps, program)
    stage_of = {number: order for order, slot in enumerate(slots) for number in slot.feeds}
    for step in steps:
        stage = max(stage_of.get(number, -1) for number in step.inputs)
        stage_of.update(dict.fromkeys(step.outputs, stage))
        slots[stage].steps.append(step)
    needed = {*program.outputs.values()}
    for order, slot in reversed([*enumerate(slots)]):
        slot.live = needed = {number for number in needed if stage_of.get(number, -1) <= order}
        needed = needed | {number for step in slot.steps for number in step.inputs}
    return start, slots


def _slots(
    name: str, shape: Shape, number: int, users: dict[int, list[Step]], known: Arrays
) -> tuple[list[Slot], list[Step]]:
    """Its slots, and the steps that only cut it into those."""
    whole, turning, shapes = Slot(name, shape, feeds=[number]), [], [shape]
    while [step.operation for step in users[number]] in (["transpose"], ["reshape"]):
        turning.append(step := users[number][0])
        order, [number] = step.params.get("permutation"), step.outputs
        shapes.append(
            step.params["new_sizes"] if order is None else tuple(shapes[-1][n] for n in order)
        )
    cuts = [_unit_slice(step, shapes[-1], known) for step in users[number]]
    axis = cuts[0][0] if cuts and cuts[0] else None
    if axis is None or {*cuts} != {(axis, index) for index in range(shapes[-1][axis])}:
        return [whole], []
    turns: list[Any] = []
    for step, before, after in reversed([*zip(turning, shapes, shapes[1:], strict=False)]):
        if step.operation == "transpose":
            turns.insert(0, functools.partial(np.transpose, axes=step.params["permutation"]))
            axis = step.params["permutation"][axis]
            continue
        turns.insert(0, operator.methodcaller("reshape", (*after[:axis], 1, *after[axis + 1 :])))
        place = math.prod(after[:axis]), after[axis]
        same = [n for n, size in enumerate(before) if (math.prod(before[:n]), size) == place]
        if not same:
            return [whole], []
        axis = same[0]
    rest = shape[:axis] + shape[axis + 1 :]
    slots = [Slot(name, rest, axis, index, turns=turns) for index in range(shape[axis])]
    for step, cut in zip(users[number], cuts, strict=True):
        slots[cut[1] if cut else 0].feeds.append(step.outputs[0])
    return slots, turning + users[number]


def _are_side_by_side(slots: list[Slot], users: dict[int, list[Step]]) -> bool:
    """Whether they are experts and not layers: what two of them give first meets in a sum.

    A layer's bias meets the layers before it in a sum too, but is no result yet.
    """
    if len(slots) < 2:
        return False
    origins = {number: {side} for side in (0, 1) for number in slots[side].feeds}
    following = {step.outputs[0]: step for number in origins for step in users[number]}
    worked_on = set[int]()
    while following:
        step = following.pop(min(following))  # Numbers rise in the order of the steps.
        met = {side for number in step.inputs for side in origins.get(number, ())}
        if len(met) == 2:
            results = (number in worked_on for number in step.inputs if number in origins)
            return step.operation in COMBINING and all(results)
        if step.operation == "dot_general" or worked_on.intersection(step.inputs):
            worked_on.update(step.outputs)
        origins |= dict.fromkeys(step.outputs, met)
        following |= {user.outputs[0]: user for number in step.outputs for user in users[number]}
    return False


def _unit_slice(step: Step, shape: Shape, known: Arrays) -> tuple[int, int] | None:
    if step.operation == "slice":
        is_the_only_layer = shape[:1] == (1,) and step.params["limit_indices"] == shape
        if is_the_only_layer and not any(step.params["start_indices"]):
            return 0, 0
        return unit_slice(shape, step.params)
    if step.operation != "dynamic_slice" or not known.keys() >= {*step.inputs[1:]}:
        return None
    starts = [int(known[number]) for number in step.inputs[1:]]
    limits = np.add(starts, step.params["slice_sizes"]).tolist()
    return unit_slice(shape, {"start_indices": starts, "limit_indices": limits, "strides": None})


def _by_first_use(slots: list[Slot], steps: list[Step], program: Program) -> list[Slot]:
    """Without those that the outputs do not depend on."""
    waiting = {number: [slot] for slot in slots for number in slot.feeds}
    ordered: dict[Slot, None] = {}
    for step in steps:
        met = [slot for number in step.inputs for slot in waiting.get(number, ())]
        if program.varying.intersection(step.outputs):
            ordered.update(dict.fromkeys(met))
        else:
            waiting.update({number: [*dict.fromkeys(met)] for number in step.outputs})
    for number in program.outputs.values():
        ordered.update(dict.fromkeys(waiting.get(number, ())))
    return [*ordered]
