"""Files from the Hugging Face Hub."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from minillm_jax._base.errors import HostFault, InputError

FILE_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json")
DATA_SETS = "hf://datasets/"

HubFile = tuple[int, str, Callable[[], Path]]
"""Its size, its version, and a function that downloads it."""


def is_hub_id(source: str) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION. What looks like a mistyped path is not sent out."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(@.+)?", source)
    return bool(match and not Path(match[1]).is_dir() and not match[2].endswith(FILE_ENDINGS))


def fetch(source: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder, in the Hub's local cache, that holds the files matching `patterns`."""
    repository, _, suffix = source.partition("@")
    with _asking(source) as hub:
        folder = hub.snapshot_download(
            repository, revision=revision or suffix or None, allow_patterns=list(patterns)
        )
    return Path(str(folder))


def data_set_files(source: str) -> tuple[str, str, dict[str, HubFile]]:
    """The data set's own address, the path or pattern inside it, and all its files."""
    match = re.fullmatch(rf"({DATA_SETS}([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?)/?(.*)", source)
    if not match:
        raise InputError(f"{source} is not of the form {DATA_SETS}OWNER/NAME[@REVISION][/PATH].")
    root, repository, revision, inside = match.groups()
    return root, inside.rstrip("/"), _listed(root, repository, revision and unquote(revision))


@functools.cache
def _listed(root: str, repository: str, revision: str | None) -> dict[str, HubFile]:
    """All from one commit, even if the data set changes while it is read."""
    with _asking(root) as hub:
        commit = hub.HfApi().dataset_info(repository, revision=revision).sha
        where = {"repo_type": "dataset", "revision": commit}
        tree = list(hub.HfApi().list_repo_tree(repository, recursive=True, **where))

    def download(name: str) -> Path:
        with _asking(f"{root}/{name}") as hub:
            return Path(hub.hf_hub_download(repository, name, **where))

    return {
        file.path: (file.size, file.blob_id, functools.partial(download, file.path))
        for file in tree
        if hasattr(file, "blob_id")
    }


@contextlib.contextmanager
def _asking(source: str) -> Iterator[Any]:
    import huggingface_hub  # Slow to import.

    try:
        yield huggingface_hub
    except Exception as error:  # Its errors, and those of its HTTP library, share no narrower base.
        raise HostFault(
            f"{source} is not a path here, and the Hugging Face Hub did not supply it "
            f"({str(error).partition(chr(10))[0]}). Check the name, the revision and your access."
        ) from None
