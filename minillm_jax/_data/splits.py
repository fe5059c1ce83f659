"""Which split each file of a data set is in, by its card or else by the Hub's rules for names."""

import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal

from fsspec.utils import glob_translate

from minillm_jax._data.files import SHARD_NUMBER, DataFile
from minillm_jax._errors import InputError, log

SplitName = Literal["train", "validation", "test"]
Files = Mapping[PurePosixPath, DataFile]
"""By their paths inside a folder."""

WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
WORDS |= {f"{word}set": split for word, split in WORDS.items()}


def split_in(name: str) -> SplitName | None:
    """That of the last such word, as in `wiki.valid.txt` or `train_data_test.jsonl`."""
    return next((WORDS[word] for word in reversed(_words(name)) if word in WORDS), None)


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]+\.)", "_", name)  # As in `StoriesValid.txt`.
    return re.findall(r"h[eo]ldout|[^-._ 0-9=]+", re.sub(r"(?<=h[eo]ld).out", "out", name.lower()))


def splits_by_name(files: Files) -> dict[PurePosixPath, SplitName | None]:
    found = {path: _split_of(path.parts) for path in files}
    rests = {path: _beside_the_split(path) for path, split in found.items() if split}
    of_held_out = {rest for path, rest in rests.items() if found[path] != "train"}
    for path, rest in rests.items():  # `the-great-train-robbery.txt` shows no split by itself.
        is_telling = files[path].is_named_a_table or len(rest) < 2 or rest in of_held_out
        if found[path] == "train" and is_telling:
            return found
    # Among texts, `how-to-test.md` and `dev/notes.md` are just texts.
    return {
        path: split if files[path].is_named_a_table or _is_plainly_held_out(path) else None
        for path, split in found.items()
    }


def _beside_the_split(path: PurePosixPath) -> tuple[str, ...]:
    """The other words of the name that tells the split."""
    names = [*path.parent.parts, path.stem]
    name = next((x for x in names if split_in(f"{x}.")), path.stem)
    return tuple(word for word in _words(f"{name}.") if word not in (*WORDS, "of"))


def _split_of(parts: tuple[str, ...]) -> SplitName | None:
    """A folder that is named for a split and nothing else decides. Failing that, the last name."""
    plain = [WORDS[part.lower()] for part in parts[:-1] if part.lower() in WORDS]
    found = [*map(split_in, parts), *plain]
    if found[len(parts) - 1] in ("validation", "test") and parts[-1].split(".")[0] in WORDS:
        return found[len(parts) - 1]  # `train/test.jsonl`
    return next(filter(None, reversed(found)), None)


def _is_plainly_held_out(path: PurePosixPath) -> bool:
    names = {*path.parent.parts[:1], *(SHARD_NUMBER.sub("", x) for x in path.stem.split("."))}
    return bool({name.lower() for name in names} & {"test", "validation", "valid", "val"})


def splits_by_card(files: Files) -> dict[PurePosixPath, SplitName | None] | None:
    """For the files of the default config. None if the README's header does not list them."""
    card = files.get(PurePosixPath("README.md"))
    if card is None or not next(card.blocks(), "").lstrip().startswith("---"):
        return None
    from huggingface_hub import DatasetCard  # Slow to import.

    try:
        configs = DatasetCard("".join(card.blocks())).data.get("configs") or []
        usual = [x for x in configs if x.get("default") or x.get("config_name") == "default"]
        config = next(iter(usual or configs * (len(configs) == 1)), None)
        patterns = _patterns(config) if config else []
    except Exception as error:  # YAML's errors, or a header of another shape.
        raise InputError(f"The header of {card.name} cannot be read ({error}); mend it.") from None
    if configs and config is None:
        names = ", ".join(str(x.get("config_name")) for x in configs[:8])
        log.warning(
            "%s lists several configs (%s), and all are read; name the folder of one.",
            card.name,
            names,
        )
    found = {
        path: split
        for split, pattern in patterns
        for path in files
        if re.match(glob_translate(pattern.removeprefix("./")), str(path))
    }
    if None in {
        split for split, _ in patterns
    }:  # The card lists files, and leaves the splits open.
        named = splits_by_name({path: files[path] for path in found})
        return {path: split or named[path] for path, split in found.items()} or None
    return found or None


def _patterns(config: Mapping[str, Any]) -> list[tuple[SplitName | None, str]]:
    """Held-out splits come last, so that they keep a file that two patterns match."""

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    inside = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
    listed = [
        entry if isinstance(entry, dict) else {"path": entry}
        for entry in as_list(config.get("data_files") or ["**"] * bool(inside))
    ]
    patterns = [
        (split_in(entry.get("split", "")), inside + pattern)
        for entry in listed
        for pattern in as_list(entry["path"])
    ]
    return sorted(patterns, key=lambda pair: pair[0] in ("validation", "test"))
