"""A port's program cut into stages, each of which can run once one more weight is known."""

import collections
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from bridge._compare.trace.program import Program, Step, run, unit_slice
from bridge._match.names import slot_name
from minillm_jax._base.types import Shape

Arrays = dict[int, Any]


@dataclass(eq=False)
class Slot:
    """A weight, or one layer of a weight that is a stack."""

    weight: str
    shape: Shape
    axis: int | None = None
    index: int = 0
    feeds: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The program's arrays that are this one, each with the order of its axes there."""
    steps: list[Step] = field(default_factory=list)
    live: set[int] = field(default_factory=set)
    """The arrays that later stages need."""

    @property
    def name(self) -> str:
        return slot_name(self.weight, self.axis, self.index)

    def arrays(self, value: np.ndarray) -> dict[int, np.ndarray]:
        whole = value if self.axis is None else np.expand_dims(value, self.axis)
        return {number: whole.transpose(order) for number, order in self.feeds.items()}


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
    order = tuple(range(len(shape)))
    whole = Slot(name, shape, feeds={number: order})
    cutting = []
    while [step.operation for step in users[number]] == ["transpose"]:
        cutting.append(step := users[number][0])
        order, [number] = tuple(order[axis] for axis in step.params["permutation"]), step.outputs
    turned = tuple(shape[axis] for axis in order)
    cuts = [_unit_slice(step, turned, known) for step in users[number]]
    axis = cuts[0][0] if cuts and cuts[0] else None
    if axis is None or {*cuts} != {(axis, index) for index in range(turned[axis])}:
        return [whole], []
    rest = shape[: order[axis]] + shape[order[axis] + 1 :]
    slots = [Slot(name, rest, order[axis], index) for index in range(turned[axis])]
    for step, cut in zip(users[number], cuts, strict=True):
        slots[cut[1] if cut else 0].feeds[step.outputs[0]] = order
    return slots, cutting + users[number]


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
