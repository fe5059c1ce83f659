"""Files from the Hugging Face Hub."""

import re
from collections.abc import Sequence
from pathlib import Path

from minillm_jax._errors import InputError

FILE_ENDINGS = (".pt", ".pth", ".bin", ".ckpt", ".safetensors", ".json")


def is_hub_id(source: str) -> bool:
    """OWNER/NAME or OWNER/NAME@REVISION. What looks like a mistyped path is not sent out."""
    match = re.fullmatch(r"(\w[\w.-]*)/(\w[\w.-]*)(@.+)?", source)
    return bool(match and not Path(match[1]).is_dir() and not match[2].endswith(FILE_ENDINGS))


def fetch(source: str, revision: str | None, patterns: Sequence[str]) -> Path:
    """The folder, in the Hub's local cache, that holds the files matching `patterns`."""
    import huggingface_hub  # Slow to import.

    repository, _, suffix = source.partition("@")
    try:
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision or suffix or None, allow_patterns=list(patterns)
        )
    except Exception as error:  # Its errors, and those of its HTTP library, share no narrower base.
        raise InputError(
            f"{source} is not a path here, and the Hugging Face Hub did not supply it "
            f"({str(error).partition(chr(10))[0]}). Check the name, the revision and your access."
        ) from None
    return Path(str(folder))
