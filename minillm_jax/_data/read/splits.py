"""Which split each file of a data set is in, by its card or else by the Hub's rules for names."""

import functools
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any, Literal, NamedTuple

from fsspec.utils import glob_translate

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.files import BLOCK_CHARACTERS, SHARD_NUMBER, DataFile
from minillm_jax._io.documents import parse_yaml

SplitName = Literal["train", "validation", "test"]
Files = Mapping[PurePosixPath, DataFile]
"""By their paths inside a folder."""

WORDS: dict[str, SplitName] = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "holdout", "heldout"), "test"),
}
WORDS |= {f"{word}set": split for word, split in WORDS.items()}
PLAIN = {"test", "validation", "valid", "val"}
"""The words that mean a split even with no training split beside them."""


def split_in(name: str) -> SplitName | None:
    """That of the last such word, as in `wiki.valid.txt` or `train_data_test.jsonl`."""
    return next((WORDS[word] for word in reversed(_words(name)) if word in WORDS), None)


def _words(name: str) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z][a-z]+\.)", "_", name)  # As in `StoriesValid.txt`.
    return re.findall(r"h[eo]ldout|[^-._ 0-9=]+", re.sub(r"(?<=h[eo]ld).out", "out", name.lower()))


def splits_by_name(
    is_a_table: Mapping[PurePosixPath, bool],
) -> dict[PurePosixPath, SplitName | None]:
    found = {path: _split_of(path.parts) for path in is_a_table}
    rests = {path: _beside_the_split(path) for path, split in found.items() if split}
    of_held_out = {rest for path, rest in rests.items() if found[path] != "train"}
    for path, rest in rests.items():  # `the-great-train-robbery.txt` shows no split by itself.
        is_telling = is_a_table[path] or len(rest) < 2 or rest in of_held_out
        if found[path] == "train" and is_telling:
            return found
    # Among texts, `how-to-test.md` and `dev/notes.md` are just texts.
    return {
        path: split if is_a_table[path] or _is_plainly_held_out(path) else None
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
    return bool({name.lower() for name in names} & PLAIN)


class Card(NamedTuple):
    """The header of a data set's README."""

    configs: dict[str, list[tuple[str, str]]]
    """Each one's patterns, after the names of their splits."""
    default: str | None

    @classmethod
    def read(cls, file: DataFile) -> "Card | None":
        start = next(file.blocks(), "")
        if not (header := re.match(r"(?s)\s*---\n(.*?)\n---", start)):
            is_open = start.lstrip().startswith("---") and len(start) == BLOCK_CHARACTERS
            require(not is_open, f"The header of {file.name} is too long; name the data's files.")
            return None
        stated = parse_yaml(header[1], f"The header of {file.name}")
        try:
            listed = (stated or {}).get("configs") or []
            named = {str(x.get("config_name")): x for x in listed}
            usual = [name for name, x in named.items() if x.get("default") or name == "default"]
            configs = {name: _patterns(config) for name, config in named.items()}
        except (AttributeError, TypeError, KeyError) as error:
            raise InputError(
                f"The header of {file.name} cannot be read ({error}); mend it."
            ) from None
        return cls(configs, next(iter(usual or ([*configs] if len(configs) == 1 else [])), None))

    def split_of(self, path: str) -> str | None:
        """In any config. Beside a training split, one of any other name is held out."""
        found = [
            split_in(name) or name
            for patterns in self.configs.values()
            for name, pattern in patterns
            if _matches(pattern, path)
            and (split_in(name) or any(split_in(x) == "train" for x, _ in patterns))
        ]
        return next((split for split in found if split != "train"), found[0] if found else None)


def splits_by_card(files: Files) -> dict[PurePosixPath, SplitName | None] | None:
    """For the files of the default config. None if the README's header does not list them."""
    readme = files.get(PurePosixPath("README.md"))
    card = readme and Card.read(readme)
    patterns = card.configs[card.default] if card and card.default else []
    found = {
        path: split_in(name) for name, x in patterns for path in files if _matches(x, str(path))
    }
    if not all(split_in(name) for name, _ in patterns):  # It leaves the splits open.
        named = splits_by_name({path: files[path].is_named_a_table for path in found})
        return {path: split or named[path] for path, split in found.items()} or None
    return found or None


def _matches(pattern: str, path: str) -> bool:
    return bool(_compiled(pattern).match(path))


@functools.lru_cache(2**14)
def _compiled(pattern: str) -> re.Pattern[str]:
    return re.compile(glob_translate(pattern.removeprefix("./")))


def _patterns(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Held-out splits come last, so that they keep a file that two patterns match."""

    def as_list(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    inside = f"{config['data_dir'].rstrip('/')}/" if config.get("data_dir") else ""
    listed = [
        entry if isinstance(entry, dict) else {"path": entry}
        for entry in as_list(config.get("data_files") or (["**"] if inside else []))
    ]
    patterns = [
        (str(entry.get("split", "")), inside + pattern)
        for entry in listed
        for pattern in as_list(entry["path"])
    ]
    return sorted(patterns, key=lambda pair: split_in(pair[0]) in ("validation", "test"))
