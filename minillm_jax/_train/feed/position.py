"""Where in its data a branch goes on, so that it neither repeats nor skips what the source read."""

import dataclasses
from collections.abc import Sequence

from minillm_jax._base.errors import log, some_of
from minillm_jax._checkpoint.run_record import Branch
from minillm_jax._data.batches.mixture import Picker, in_groups, picker, turns_before
from minillm_jax._train.feed.sources import training_part
from minillm_jax._train.setup.job import Job

OF_THE_ORDER = ("seed", "shuffle", "seq_len")


def branch_of(job: Job, fingerprint: str, group: int = 1) -> Branch | None:
    """`group` is how many sequences a source gives at each of its turns."""
    if job.origin is None:
        return job.before.branch if job.before else None
    source, step = job.origin.record, job.origin.step
    was, now = job.origin.settings, job.config.flat()
    before = source.branch or Branch()
    shapes = {step: (was["batch_size"], was["seq_len"])} | before.batches
    branch = Branch(step=step, batches=dict(sorted(shapes.items())))
    if any(was[name] != now[name] for name in OF_THE_ORDER):
        return branch
    place, read = before.place + (step - before.step) * was["batch_size"], dict(before.read)
    old, new = tuple(was["data_weights"]), now["data_weights"]
    sources = _sources(source.data or "", old)
    if (sources, old) == (_sources(fingerprint, new), new):
        return dataclasses.replace(branch, place=place, read=read)
    for at, (key, turns) in enumerate(zip(sources, turns_before(place // group, old), strict=True)):
        number, taken = before.read.get(key, (at, 0))
        read[key] = number, taken + turns
    return dataclasses.replace(branch, read=read)


def order_of(job: Job, branch: Branch, fingerprint: str, counts: list[int], group: int) -> Picker:
    """From a place in the run, counted in its own batches from step 0, to the sequence there."""
    weights, seed = job.config.data.data_weights, job.config.run.seed
    keys = _sources(fingerprint, weights)
    read = {at: branch.read[key] for at, key in enumerate(keys) if key in branch.read}
    turns = [count // group for count in counts]
    pick = in_groups(
        picker(
            turns, weights, seed if job.config.data.shuffle else None, job.shuffle_version, read
        ),
        group,
    )
    shift = branch.place - branch.step * job.config.batch.batch_size
    return lambda places: pick([place + shift for place in places])


def note_restarts(job: Job, branch: Branch, fingerprint: str) -> None:
    names, weights = job.config.data.data, job.config.data.data_weights
    keys = _sources(fingerprint, weights) * (1 if weights else len(names))
    again = [
        name
        for name, key in zip(names, keys, strict=True)
        if job.origin and job.origin.has_read([name]) and not (branch.place or key in branch.read)
    ]
    if again and branch.step:
        log.warning(
            "The branch reads %s from the start, in a new order. A source goes on from where it "
            "was only with the same seed and length, and alone or with --data-weights.",
            some_of(again),
        )


def _sources(fingerprint: str, weights: Sequence[float]) -> list[str]:
    """Without weights, all that is trained on is one source."""
    trained_on = training_part(fingerprint)
    return trained_on.split("+") if weights else [trained_on]
