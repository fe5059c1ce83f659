"""Names every package that the Python at hand lacks. It needs none itself."""

import importlib.metadata
import re
import sys
import tomllib
from collections.abc import Iterable, Iterator
from pathlib import Path

NOT_IMPORTED = ("grain",)  # Only by runs of format 1.


def missing(requirements: Iterable[str], seen: set[str]) -> Iterator[str]:
    """With what those that are there require in turn. One that has a condition is left out."""
    for requirement in (x for x in requirements if ";" not in x):
        name = re.split(r"[^\w.-]", requirement)[0].lower().replace("_", "-")
        if name not in seen:
            seen.add(name)
            try:
                yield from missing(importlib.metadata.requires(name) or (), seen)
            except importlib.metadata.PackageNotFoundError:
                yield name


def main() -> None:
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    if names := sorted(missing(project["dependencies"], {*NOT_IMPORTED})):
        sys.exit(
            f"{sys.executable} lacks some packages. To add them: pip install {' '.join(names)}"
        )


if __name__ == "__main__":
    main()
