"""A port's prefill and cached steps, against a full pass: PyTorch's or the port's own."""

import dataclasses
import inspect
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
import numpy as np

from bridge._compare.blame import ROUNDED, find_the_place, pieces_for, telling_why_not
from bridge._compare.reference import Reference
from bridge._compare.report.figures import differing_places
from bridge._compare.report.findings import Findings, Row
from bridge._compare.report.report import Report
from bridge._compare.report.tolerance import Judge
from bridge._compare.sides.drawn import lengthened, window_of
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.jax_side import Port
from bridge._compare.sides.outputs import Pair, distance, main_keys, pick, within
from bridge._compare.sides.padding import masks_among
from bridge._compare.sides.torch_side import Original
from bridge._compare.trace.locate import Follower
from bridge._compare.trace.program import Program
from bridge._compare.trace.twins import Trace
from bridge._compare.trace.values import Values, Watch
from minillm_jax._base.errors import require

Decode = tuple[Callable[..., Any], Callable[..., Any]]
"""`new_cache(model, batch, length)` and `step(model, cache, ids)`."""

SHORT_PREFILL, STEPS, FEW_STEPS, PADDING = 5, 64, 16, 3
UNPADDED = "decode adds the padding itself; give inputs without any."


@dataclass(frozen=True)
class Schedule:
    prefill: int
    end: int
    pads: tuple[int, ...] = ()
    """Before each row's first token."""

    def __str__(self) -> str:
        steps = f"a prefill of {self.prefill} and {self.end - self.prefill} steps"
        return steps + (" with left padding" if self.pads else "")


def require_decode(decode: Any) -> None:
    require(
        isinstance(decode, tuple | list) and len(decode) == 2 and all(map(callable, decode)),
        "decode must be a pair of functions: new_cache(model, batch, length), and step(model, "
        "cache, ids), which returns the logits and the cache.",
    )


def against_the_module(
    report: Report, port: Port, original: Original, inputs: Inputs, decode: Decode, rtol: Any
) -> None:
    require(
        all(mask.tokens.all() for mask in masks_among(original, inputs)),
        UNPADDED,
    )
    window, pair = window_of(original), report._pairs[0]
    if window:
        random = np.random.default_rng(0)
        inputs = lengthened(original, inputs, window + FEW_STEPS, random) or inputs
    reference = Reference(original, inputs, original(inputs), [pair], rtol)
    [whole] = reference.rows([reference.expected[pair]])
    masks = [mask.array for mask in masks_among(original, inputs)]

    def blame(found: Findings, stepwise: Port) -> None:
        find_the_place(found, stepwise, original, inputs, [Pair((), pair.torch)])

    _Steps(port, inputs, decode, masks).check(
        report, reference.expected[pair], whole, window, blame
    )


def against_its_own(port: Port, inputs: Inputs, decode: Decode, rtol: float | None) -> Report:
    """The floor is how far the port's full pass moves when its roundings are shaken."""
    output, weights = port(inputs), port.tree.weights
    pair = Pair(main_keys(output), ())
    expected, full = np.asarray(pick(output, pair.jax)), Program.of(port, inputs, [pair])
    judge, [end] = Judge("bfloat16" if full.is_narrow else "float32"), full.outputs.values()
    shaken = full.values(weights, Watch(0, sketches=False, keep=[end]))[end].array
    floor = distance(shaken, expected)
    whole = Row("", "", 0, judge.tolerance("output", floor) if rtol is None else rtol, None, floor)
    report = Report("its own full pass", judge.precision, expected[..., 0].size, inputs=str(inputs))
    report.sides = "the full pass", "the steps"

    def blame(found: Findings, stepwise: Port) -> None:
        with telling_why_not(found):
            wide = Program.of(port, inputs, [pair], widened=True)
            steps = Program.of(stepwise, inputs, [Pair((), ())], widened=True)

            def record(watch: Watch) -> tuple[Values, dict[Pair, int]]:
                return wide.values(weights, watch), wide.outputs

            theirs = Trace.of(record, pieces_for(found, inputs, steps), {})
            Follower(theirs, steps, weights, ROUNDED * full.is_narrow).locate(found)
        found.first_divergence = None  # JAX's values have lines, but no modules' paths.

    if inputs.length < STEPS:
        report.add_blind_spot(
            "later positions", f"A sequence of {inputs.length} may not pass a window."
        )
    masks = [array for name, array in inputs.kwargs.items() if name.endswith("mask")]
    require(all(mask.all() for mask in masks), UNPADDED)
    _Steps(port, inputs, decode, masks).check(report, expected, whole, None, blame)
    return report


class _Steps:
    def __init__(self, port: Port, inputs: Inputs, decode: Decode, masks: list[Any]) -> None:
        self._port, self._inputs, (self._new_cache, self._step) = port, inputs, decode
        given = dict(enumerate(inputs.args)) | inputs.kwargs
        self._rest = [key for key, x in given.items() if not any(x is mask for mask in masks)]
        ids = [key for key in self._rest if np.asarray(given[key]).dtype.kind == "i"]
        self._key = "decoder_input_ids" if "decoder_input_ids" in ids else [*ids, *self._rest][0]
        self._rest.remove(self._key)
        self._shape = np.shape(given[self._key])[:2]
        self._takes = inspect.signature(self._step).parameters.keys()

    def check(
        self,
        report: Findings,
        expected: np.ndarray,
        whole: Row,
        window: int | None,
        blame: Callable[[Findings, Port], None],
    ) -> None:
        require(
            expected.ndim == 3 and expected.shape[:2] == self._shape and self._shape[1] > 3,
            f"decode needs a sequence of 4 or more, and an output for each of its positions; the "
            f"input is {self._shape}, and the output {expected.shape}.",
        )
        if "mask" not in self._takes:
            sentence = "The step takes no mask, so it was not given left padding."
            report.add_blind_spot("left padding", sentence)
        for schedule in self._schedules(window):
            error, places = self._judged(schedule, expected, whole.tolerance)
            report.rows.append(
                dataclasses.replace(whole, level="cache", name=str(schedule), error=error)
            )
            if not report.ok:
                self._blame(report, schedule, places, expected, whole.tolerance, blame)
                return

    def _schedules(self, window: int | None) -> Iterator[Schedule]:
        """Steps from the start, across the window and after a long prefill, and then padding."""
        batch, time = self._shape
        yield (first := Schedule(min(SHORT_PREFILL, time // 2), min(time, STEPS)))
        if window and STEPS - FEW_STEPS < window < time:
            yield Schedule(window - FEW_STEPS, min(window + FEW_STEPS, time))
        yield Schedule(max(time - FEW_STEPS, time - time // 4), time)
        if "mask" in self._takes:
            most = min(PADDING, first.prefill - 1)
            pads = tuple((most - row) % (most + 1) for row in range(batch))
            yield dataclasses.replace(first, pads=pads if batch == 1 else (*pads[:-1], 0))

    def _judged(
        self, schedule: Schedule, expected: np.ndarray, tolerance: float
    ) -> tuple[float, np.ndarray]:
        """The error, and whether each place differs, by its position in the full pass."""
        found = np.asarray(self._stepwise(schedule, schedule.end)(self._inputs))
        require(
            found.ndim == 3 and found.shape[-1] >= expected.shape[-1],
            f"The steps give logits of {found.shape}, and the full pass {expected.shape}.",
        )
        ours, theirs = np.zeros((2, len(expected), schedule.end, expected.shape[-1]), np.float32)
        for row, pad in enumerate(schedule.pads or [0] * len(expected)):
            stop = schedule.end - pad
            start = max(stop - found.shape[1], 0)
            theirs[row, start:stop] = expected[row, start:stop]
            ours[row, start:stop] = within(found[row, start - stop :], theirs[row, start:stop])
        return distance(ours, theirs), differing_places(ours, theirs, tolerance)

    def _blame(
        self,
        report: Findings,
        schedule: Schedule,
        places: np.ndarray,
        expected: np.ndarray,
        tolerance: float,
        blame: Callable[[Findings, Port], None],
    ) -> None:
        rows, positions = (np.flatnonzero(places.any(axis)).tolist() for axis in (1, 0))
        report.conditions.append(f"It shows in cached decoding, with {schedule}.")
        if schedule.pads:  # With equal padding, each step is at one position of the full pass.
            schedule = Schedule(
                max(schedule.pads) + 1, schedule.end, (max(schedule.pads),) * len(places)
            )
            places = self._judged(schedule, expected, tolerance)[1]
            places[:, 0] = False
        if places.any():
            report.differing_positions = [first := int(places.any(0).argmax())]
            blame(report, self._stepwise(schedule, first + 1 + max(schedule.pads, default=0)))
        else:
            report.notes.append("The place could not be found, since no single step shows it.")
        report.differing_rows = rows if len(rows) < len(places) else []
        report.differing_positions = positions

    def _stepwise(self, schedule: Schedule, until: int) -> Port:
        """The port as a function that gives the logits of the last positions before `until`."""

        def decode(model: Any, *args: Any, **kwargs: Any) -> Any:
            given = dict(enumerate(args)) | kwargs
            ids, pads = given[self._key], np.array(schedule.pads or [0] * self._shape[0])
            positions = np.arange(schedule.end) - pads[:, None]
            extras = {"mask": (positions >= 0).astype(np.int32), "positions": positions.clip(0)}
            if schedule.pads:
                ids = ids[np.arange(len(ids))[:, None], extras["positions"]]
            rest = Inputs(
                tuple(given[key] for key in self._rest if isinstance(key, int)),
                {key: given[key] for key in self._rest if isinstance(key, str)},
            )
            cache = self._new_cache(model, len(ids), schedule.end, *rest.args, **rest.kwargs)
            outputs, starts = [], [0, *range(schedule.prefill, max(until, schedule.prefill) + 1)]
            for start, stop in itertools.pairwise(starts):
                options = {name: jnp.asarray(x[:, start:stop]) for name, x in extras.items()}
                options["start"] = jnp.int32(start)
                taken = {name: x for name, x in options.items() if name in self._takes}
                result = self._step(model, cache, ids[:, start:stop], **taken)
                require(
                    isinstance(result, tuple) and len(result) == 2,
                    "The step must return two things: the logits and the cache.",
                )
                logits, cache = result
                outputs.append(logits if logits.ndim == 3 else logits[:, None])
            return jnp.concatenate(outputs, 1)

        return dataclasses.replace(self._port, function=decode)
