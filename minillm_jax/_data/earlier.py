"""The files that stores of formats 1 and 2 were made from.

Those releases listed a folder by other rules. A run that began then is given the same folder
again, and must be able to tell that it has not changed.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from minillm_jax._copies import local_copy
from minillm_jax._data.files import digest
from minillm_jax._files import exists, locate
from minillm_jax._hub import DATA_SETS

NEVER_SKIPPED = (".jsonl", ".ndjson", ".json", ".parquet", ".gz", ".txt")


def earlier_digest(sources: Sequence[str]) -> str | None:
    """None for sources that those releases could not read."""
    files: list[Path] = []
    for source in sources:
        if source.startswith(DATA_SETS) or not exists(locate(source)):
            return None
        path = local_copy(locate(source))
        files += filter(_was_read, sorted(_walk(path))) if path.is_dir() else [path]
    return digest(files)


def _walk(folder: Path) -> Iterator[Path]:
    if (folder / "run.json").exists() or (folder / "store.json").exists():
        return
    for path in folder.iterdir():
        if not path.name.startswith("."):
            yield from _walk(path) if path.is_dir() else [path]


def _was_read(path: Path) -> bool:
    with path.open("rb") as file:
        return path.suffix.lower() in NEVER_SKIPPED or b"\0" not in file.read(8192)
