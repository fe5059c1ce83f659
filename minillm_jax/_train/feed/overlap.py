"""What a branch's data has in common with that of its source, which the model has learnt from."""

import fnmatch
from collections.abc import Sequence
from pathlib import PurePosixPath

from minillm_jax._base.errors import require
from minillm_jax._data.read.splits import split_in
from minillm_jax._io.paths import holds, locate
from minillm_jax._train.feed.sources import Sets, training_part
from minillm_jax._train.setup.branch import Origin
from minillm_jax._train.setup.job import Job


def refuse_leaks_from(origin: Origin, job: Job, sets: Sets) -> None:
    """A validation loss would say nothing if the source had trained on its tokens."""
    was, now = origin.settings, job.config.flat()
    earlier = origin.record.branch.read if origin.record.branch else {}
    trained = "+".join([training_part(origin.record.data or ""), *earlier]).split("+")
    old, new = (0 if x["validation_data"] else x.get("validation_fraction") for x in (was, now))
    for data in sets.training:
        require(
            old == new or data.store.fingerprint in trained or not origin.has_read(data.names),
            f"{origin.name} held out another part of {data.name} than this branch would, which "
            "would mix up what is trained on and what is validated on. Leave out --validation-data "
            "and --validation-fraction, and score other data with `minillm eval`.",
        )
    for data in (x for x in sets.validation if x.store.validation is None):
        path = str(locate(data.names[0]))
        is_a_copy = data.store.fingerprint[:32] in [x[:32] for x in trained]
        require(
            path in was["validation_data"] or not (is_a_copy or _is_among(path, was["data"])),
            f"{origin.name} has trained on {data.name}, so it cannot validate. To score it anyway, "
            "give --allow held-out.",
        )


def _is_among(path: str, sources: Sequence[str]) -> bool:
    """A folder or a pattern gives no training data from its validation and test splits."""
    for source in sources:
        if holds(source, path) or fnmatch.fnmatchcase(path, source):
            own = set(PurePosixPath(path).parts) - set(PurePosixPath(source).parts)
            if not {*map(split_in, own)} & {"validation", "test"}:
                return True
    return False
