"""The files on this machine that some work names, and its words as the hosts must be given them."""

import ast
import contextlib
import glob
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES
from minillm_jax._io.hub import is_hub_id
from minillm_jax._io.paths import is_local

PACKAGES = ("minillm_jax", "bridge")
LARGEST = 2**30  # Bytes in all. Each host gets a copy of its own, after every preemption too.
ALWAYS_PATHS: tuple[str, ...] = ("--config", "--chat-template", "--data", "--validation-data")
ALWAYS_PATHS += ("--branch-from", "--cooldown-from")
NAMING_FILES = (
    *ALWAYS_PATHS,
    "--module",
    "--layout",
    "--tokenizer",
    "--init",
    "--base",
    "--eval-tasks",
)
# The files next to one, without which our commands would read it otherwise.
WITH_TOKENS = {
    "": ("{name}.bin", "{name}.idx"),  # Megatron's own flag takes no ending.
    ".bin": ("{stem}.idx",),
    ".idx": ("{stem}.bin",),
    ".ds": ("{name}.index", "{name}.metadata"),
}
WITH_A_MODEL = (
    *SIDECAR_NAMES,
    *(f"{{stem}}.{name}" for name in SIDECAR_NAMES),
    "config.json",
    "params.json",
)
WITH_FLAG = {"--tokenizer": SIDECAR_NAMES, "--init": WITH_A_MODEL, "--base": WITH_A_MODEL}


class Files:
    def __init__(self) -> None:
        self.found: dict[Path, Path] = {}
        """From where the work will look for each, to where it is."""
        self.named: list[str] = []
        self._bytes = 0

    def of_command(self, words: Sequence[str], source: str | None = None) -> list[str]:
        """For one of our commands. A preset's name, or --out, may be a folder's by chance."""
        respelt, flag = [], ""
        for word in words:
            start, value = _flag_and_value(word)
            flag = start.rstrip("=").replace("_", "-") or flag
            respelt.append(start + self.of_flag("--init" if word == source else flag, value))
        return respelt

    def of_flag(self, flag: str, value: str) -> str:
        """A relative path is one on this machine, unless it may be a Hub id or a layout's name."""
        if flag not in NAMING_FILES or not value or not is_local(value):
            return value
        if flag in ("--module", "--layout"):
            is_code = _split(value)[1]
            require(is_code or flag == "--layout", f"Write --module as FILE.py:NAME, not {value}.")
            return self.add(value, must_be_here=not Path(value).is_absolute()) if is_code else value
        name = Path(value).expanduser()
        for file in [Path(x) for x in glob.glob(str(name), recursive=True)] or [name]:  # noqa: PTH207
            beside = WITH_FLAG.get(flag, ()) if file.is_file() else ()
            for pattern in () if file.is_dir() else beside or WITH_TOKENS.get(file.suffix, ()):
                self.add(str(file.with_name(pattern.format(name=file.name, stem=file.stem))))
        if not name.exists() and _is_file(f"{name}.idx"):
            return os.path.relpath(name)
        is_path = flag in ALWAYS_PATHS or not is_hub_id(value)
        return self.add(value, must_be_here=is_path and not name.is_absolute())

    def of_script(self, words: Sequence[str]) -> list[str]:
        """Nothing says what a script's arguments mean, so only single files are taken."""

        def sent(value: str) -> str:
            if not _is_file((file := _split(value))[0]):
                return value
            return self.add(value) if file[1] else self.of_flag("--data", value)

        return [start + sent(value) for start, value in map(_flag_and_value, words)]

    def add(self, word: str, must_be_here: bool = False) -> str:
        """Takes what a path, a pattern or FILE.py:NAME names, and returns it as a relative one."""
        name, ending = _split(word)
        name = os.path.expanduser(name)  # noqa: PTH111
        paths = [name] if os.path.exists(name) else glob.glob(name, recursive=True)  # noqa: PTH110, PTH207
        if not (word and is_local(word) and paths):
            require(not must_be_here, f"There is no {word} on this machine; check the path.")
            return word
        new, size = {}, self._bytes
        for file in (x for path in paths for x in _files_in(Path(os.path.abspath(path)))):  # noqa: PTH100
            if file not in self.found:
                new[file], size = file, size + file.stat().st_size
            if size > LARGEST and Path(name).is_absolute() and not must_be_here:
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
        for name in sorted(_imported_by(file)):
            parts = name.split(".")
            named = [folder.joinpath(*parts[: end + 1]) for end in range(len(parts))]
            # A folder that is no package may share a library's name, as W&B's logs do.
            packages = [x for x in named if (x / "__init__.py").is_file()]
            paths = [*packages, *(x.with_suffix(".py") for x in named)] * (parts[0] not in PACKAGES)
            for module in (x for path in paths for x in _files_in(path) if x.suffix == ".py"):
                if (there := place / module.relative_to(folder)) not in self.found:
                    self.found[there] = module
                    self.named.append(os.path.relpath(there))
                    with contextlib.suppress(InputError):  # The work may never import this one.
                        self._add_imports(module, place, folder)


def _imported_by(file: Path) -> set[str]:
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes(), file)))
    except SyntaxError as error:
        raise InputError(f"{file}, line {error.lineno}, is not Python ({error.msg}).") from None
    names = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
    taken = (x for x in nodes if isinstance(x, ast.ImportFrom) and x.module and not x.level)
    return {*names, *(f"{node.module}.{x.name}" for node in taken for x in node.names)}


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
