"""Files from the Hugging Face Hub."""

import contextlib
import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

from minillm_jax._base.errors import HostFault, InputError, log
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import to_json, write_whole

FILE_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json")
DATA_SETS = "hf://datasets/"

HubFile = tuple[int, str, Callable[[], Path]]
"""Its size, its version, and a function that downloads it."""


class HubUnreachable(HostFault):
    """The Hub gave no answer, as opposed to a refusal."""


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
    """All from one commit, even if the data set changes. Offline, it is the one last listed."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    name = quote(f"{repository}@{revision or 'main'}", safe="")
    kept = Path(HF_ASSETS_CACHE, "minillm-jax", f"{name}.json")
    try:
        with _asking(root) as hub:
            commit = hub.HfApi().dataset_info(repository, revision=revision).sha
            tree = hub.HfApi().list_repo_tree(
                repository, recursive=True, repo_type="dataset", revision=commit
            )
            files = {x.path: (x.size, x.blob_id) for x in tree if hasattr(x, "blob_id")}
        with contextlib.suppress(OSError):  # A cache that others fill may be read-only.
            kept.parent.mkdir(parents=True, exist_ok=True)
            write_whole(kept, to_json({"commit": commit, "files": files}))
    except HubUnreachable:
        if not kept.exists():
            raise
        commit, files = operator.itemgetter("commit", "files")(read_json(kept))
        log.warning("The Hub cannot be reached, so %s is read as it was at %.7s.", root, commit)

    def download(name: str) -> Path:
        with _asking(f"{root}/{name}") as hub:
            return Path(hub.hf_hub_download(repository, name, repo_type="dataset", revision=commit))

    return {
        name: (size, version, functools.partial(download, name))
        for name, (size, version) in files.items()
    }


@contextlib.contextmanager
def _asking(source: str) -> Iterator[Any]:
    import huggingface_hub.errors  # Slow to import.

    try:
        yield huggingface_hub
    except Exception as error:  # Its errors, and those of its HTTP library, share no narrower base.
        lines = [x for x in map(str.strip, str(error).splitlines()) if x]
        cause = " ".join(lines)[:600] or type(error).__name__
        if isinstance(error, huggingface_hub.errors.GatedRepoError):
            raise HostFault(
                f"{source} is gated on the Hugging Face Hub ({cause}). Accept its terms on its "
                "page there, and then run `hf auth login` or set HF_TOKEN."
            ) from None
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise (HostFault if status and status < 500 else HubUnreachable)(
            f"{source} is not a path here, and the Hugging Face Hub did not supply it ({cause}). "
            "Check the name, the revision and your access."
        ) from None
