"""The files on this machine that some work names, and its words as the hosts must be given them."""

import ast
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._io.paths import is_local

PACKAGES = ("minillm_jax", "bridge")
LARGEST = 2**30  # Bytes in all. Each host gets a copy of its own, after every preemption too.
NAMING_FILES = (
    *("--config", "--module", "--layout", "--chat-template", "--tokenizer"),
    *("--init", "--base", "--data", "--validation-data", "--cooldown-from"),
)


class Files:
    def __init__(self) -> None:
        self.found: dict[Path, Path] = {}
        """From where the work will look for each, to where it is."""
        self.named: list[str] = []
        self._bytes = 0

    def of_command(self, words: Sequence[str]) -> list[str]:
        """For one of our commands. A preset's name, or --out, may be a folder's by chance."""
        respelt, flag = [], None
        for word in words:
            start, value = _flag_and_value(word)
            flag = start.rstrip("=").replace("_", "-") or flag
            respelt.append(start + self.add(value) if flag in (None, *NAMING_FILES) else word)
        return respelt

    def of_script(self, words: Sequence[str]) -> list[str]:
        """Nothing says what a script's arguments mean, so only single files are taken."""
        parts = map(_flag_and_value, words)
        return [start + (self.add(x) if _is_file(_split(x)[0]) else x) for start, x in parts]

    def add(self, word: str, required: bool = False) -> str:
        """Takes what a path, a pattern or FILE.py:NAME names, and returns it as a relative one."""
        name, ending = _split(word)
        name = os.path.expanduser(name)  # noqa: PTH111
        paths = [name] if os.path.exists(name) else glob.glob(name, recursive=True)  # noqa: PTH110, PTH207
        if not (word and is_local(word) and paths):
            require(not required, f"There is no {word} on this machine; check the path.")
            return word
        new, size = {}, self._bytes
        for file in (x for path in paths for x in _files_in(Path(os.path.abspath(path)))):  # noqa: PTH100
            if file not in self.found:
                new[file], size = file, size + file.stat().st_size
            if size > LARGEST and Path(name).is_absolute() and not required:
                log.warning(
                    "%s is too large to send, so the hosts must have it at that path.", word
                )
                return word
            require(
                size <= LARGEST,
                f"With {word}, there is more than {LARGEST // 2**30} GiB to send to each host; "
                "put it in a bucket, and give its gs:// address.",
            )
        self.found, self._bytes = self.found | new, size
        self.named += [word] * bool(new)
        if name.endswith(".py") and _is_file(name):
            place = Path(os.path.abspath(name))  # noqa: PTH100
            self._add_imports(place, place.parent, place.resolve().parent)
        return os.path.relpath(name) + ending if Path(name).is_absolute() else word

    def _add_imports(self, file: Path, place: Path, folder: Path) -> None:
        """The modules and packages beside a script that it imports, and those that they import."""
        for name in sorted(_imported_by(file) - {*PACKAGES}):
            inside = [x for x in _files_in(folder / name) if x.suffix == ".py"]
            for module in [*_files_in(folder / f"{name}.py"), *inside]:
                if (there := place / module.relative_to(folder)) not in self.found:
                    self.found[there] = module
                    self.named.append(os.path.relpath(there))
                    self._add_imports(module, place, folder)


def _imported_by(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes(), file)))
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}, is not Python ({error.msg}).") from None
    names = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    names += [x.module for x in nodes if isinstance(x, ast.ImportFrom) and x.module and not x.level]
    return {name.partition(".")[0] for name in names}


def _files_in(path: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """Hidden ones stay here, as they may hold keys."""
    if path.is_file():
        yield path
    elif path.is_dir() and path.resolve() not in above:
        for inner in sorted(path.iterdir()):
            if not inner.name.startswith(".") and inner.name != "__pycache__":
                yield from _files_in(inner, above | {path.resolve()})


def _flag_and_value(word: str) -> tuple[str, str]:
    flag, equals, value = word.partition("=")
    return (flag + equals, value) if word.startswith("--") else ("", word)


def _split(word: str) -> tuple[str, str]:
    match = re.fullmatch(r"(.*\.py)(:\w+)", word)
    return (match[1], match[2]) if match else (word, "")


def _is_file(name: str) -> bool:
    return os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113
