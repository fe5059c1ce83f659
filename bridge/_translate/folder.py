"""A translation's folder. Reading it needs no PyTorch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy
from etils import epath

from bridge._files.safetensors import read_metadata
from bridge._write.outputs import model_output
from minillm_jax._base.errors import InputError, require
from minillm_jax._base.types import Shape
from minillm_jax._io.destination import Output
from minillm_jax._io.paths import exists
from minillm_jax._io.transfer import local_copy

CODE, MAPPING, TABLES, WEIGHTS = "model.py", "mapping.toml", "tables.npz", "weights"
CONFIG, ORIGINAL = f"{WEIGHTS}/config.json", f"{WEIGHTS}/original.safetensors"
MARK, FORMAT_VERSION = "minillm_translation_format", "1"


@dataclass(frozen=True)
class OriginalFacts:
    """What the way back needs to know of the PyTorch module."""

    shapes: dict[str, Shape]
    """Of the tensors that the port holds."""
    rest: dict[str, np.ndarray]
    """The others, which go back as they came."""
    inputs: list[np.ndarray]
    sample: np.ndarray
    """Of the outputs on those, to tell whether an edit has changed what the port computes."""

    def save(self, folder: Path) -> None:
        arrays = {f"rest/{name}": x for name, x in self.rest.items()} | {"sample": self.sample}
        arrays |= {f"inputs/{place}": x for place, x in enumerate(self.inputs)}
        metadata = {MARK: FORMAT_VERSION, "shapes": json.dumps(self.shapes)}
        contiguous = {name: np.array(x, order="C") for name, x in arrays.items()}
        safetensors.numpy.save_file(contiguous, folder / ORIGINAL, metadata)

    @classmethod
    def read(cls, folder: epath.Path) -> "OriginalFacts":
        require(
            exists(folder / ORIGINAL),
            f"{folder} has no {ORIGINAL}, so its mapping is not where `minillm translate` put it. "
            "For any other mapping, use its to_torch in Python.",
        )
        path = Path(local_copy(folder / ORIGINAL))
        try:
            metadata, arrays = read_metadata(path), safetensors.numpy.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{folder / ORIGINAL} is damaged ({error}); copy it again.") from None
        require(
            (version := metadata.get(MARK)) == FORMAT_VERSION,
            f"{path} has format {version}, and this release reads {FORMAT_VERSION}; upgrade it.",
        )
        return cls(
            {name: tuple(shape) for name, shape in json.loads(metadata["shapes"]).items()},
            {name[5:]: x for name, x in arrays.items() if name.startswith("rest/")},
            [arrays[f"inputs/{n}"] for n in range(sum(x.startswith("inputs/") for x in arrays))],
            arrays["sample"],
        )


def sample_of(outputs: list[np.ndarray]) -> np.ndarray:
    flat = np.concatenate([np.asarray(x).real.astype(np.float32).ravel() for x in outputs])
    return np.nan_to_num(flat[:: len(flat) // 4096 + 1], posinf=0, neginf=0).clip(-1e4, 1e4)


def write_code(folder: Path, text: str, tables: Mapping[str, np.ndarray]) -> Path:
    if tables:
        np.savez_compressed(folder / TABLES, **tables)  # type: ignore[arg-type]
    (folder / CODE).write_text(text, encoding="utf-8")
    return folder / CODE


def _could_write(folder: epath.Path, name: str) -> bool:
    if name in (CODE, MAPPING, TABLES, CONFIG, ORIGINAL) or name.startswith("__pycache__/model."):
        return True
    first, _, rest = name.partition("/")
    return first == WEIGHTS and model_output().could_write(folder / WEIGHTS, rest)


TRANSLATION = Output(
    noun="translation",
    is_one=lambda path: exists(path / ORIGINAL) and model_output().is_one(path / WEIGHTS),
    could_write=_could_write,
    folders=(WEIGHTS, "__pycache__"),
)
