"""What `convert` and `save` write, so that `--force` can tell it from anything else."""

import functools
import re
from pathlib import Path

from etils import epath

from bridge._files.safetensors import read_safetensors
from bridge._files.training import BESIDE_WEIGHTS
from bridge._layouts import pico, pico_analysis
from bridge._layouts.detect import detect
from bridge._layouts.hugging_face.families import FAMILIES
from bridge._layouts.layout import Layout
from bridge._layouts.registry import LAYOUTS
from bridge._read.sources import ADAPTER, ADAPTER_WEIGHTS, open_source
from minillm_jax._base.errors import InputError
from minillm_jax._checkpoint.checkpoint import MANIFEST, PART
from minillm_jax._checkpoint.run_folder import RECORD, RunFolder
from minillm_jax._data.text.tokenizer import SIDECAR_NAMES
from minillm_jax._io.destination import Output
from minillm_jax._io.documents import read_json
from minillm_jax._io.paths import children, exists, is_local, kind_of
from minillm_jax._io.transfer import local_copy

SHARDS = re.compile(r"model-\d{5}-of-\d{5}\.safetensors|model\.safetensors\.index\.json")
ORBAXS = r"_[A-Za-z_]+|commit_success\.txt|array_metadatas/process_\d+"
OCDBTS = r"(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]+)"
IN_OUR_LAYOUT = re.compile(
    rf"{re.escape(RECORD)}|checkpoints/\d+/({re.escape(MANIFEST)}|{PART.pattern}/({ORBAXS}|{OCDBTS}))"
)


def model_output(layout: Layout | None = None) -> Output:
    """A model in any layout of ours, or in this one."""
    layouts = [*LAYOUTS.values(), *filter(None, [layout])]
    return Output(
        noun="model",
        is_one=functools.partial(_is_model, layouts),
        could_write=functools.partial(_could_write, layouts),
    )


def _is_model(layouts: list[Layout], path: epath.Path) -> bool:
    try:
        if kind_of(path) == "file":
            return _are_a_models(layouts, list(open_source(local_copy(path), layouts[-1]).tensors))
        if (run := RunFolder(path)).exists():  # One that has trained is more than a model.
            return run.record().data is None and len(run.steps()) == 1
        names = children(path)
        shards = [name for name in names if name.endswith(".safetensors")]
        if not ("config.json" in names and shards):
            pairs = [one.files for one in layouts if one.files and set(one.files) <= set(names)]
            return bool(pairs) and (not is_local(path) or _is_model(layouts, path / pairs[0][0]))
        kind = read_json(path / "config.json").get("model_type")
        if not is_local(path):  # The names of its tensors would take a download of them all.
            return kind in (*FAMILIES, *pico.MODEL_TYPES)
        tensors = [name for shard in shards for name in read_safetensors(Path(path / shard))]
        return _are_a_models(layouts, tensors)
    except (InputError, FileNotFoundError):
        return False


def _are_a_models(layouts: list[Layout], tensors: list[str]) -> bool:
    try:
        return bool(detect(tensors, ""))
    except InputError:
        return layouts[-1].name not in LAYOUTS and bool(detect(tensors, "", given=layouts[-1]))


def _could_write(layouts: list[Layout], folder: epath.Path, name: str) -> bool:
    if name in pico.CODE or pico_analysis.FILES.fullmatch(name):  # Or else they are its owner's.
        return not exists(folder / "config.json") or "pico_hf." in str(
            read_json(folder / "config.json").get("auto_map")
        )
    if name in BESIDE_WEIGHTS[1:]:  # The Trainer's own checkpoints have other files too.
        return exists(folder / BESIDE_WEIGHTS[-1])
    own = (name for layout in layouts for name in layout.files or ())
    return name in (*SIDECAR_NAMES, *BESIDE_WEIGHTS, *own) or bool(
        SHARDS.fullmatch(name) or IN_OUR_LAYOUT.fullmatch(name)
    )


def _is_gguf(path: epath.Path) -> bool:
    if kind_of(path) != "file":
        return False
    with path.open("rb") as file:
        return file.read(4) == b"GGUF"


GGUF_FILE = Output(noun="GGUF file", is_one=_is_gguf, could_write=lambda *_: False)
PEFT_FOLDER = Output(
    noun="LoRA adapter",
    is_one=lambda path: exists(path / ADAPTER) and exists(path / ADAPTER_WEIGHTS[0]),
    could_write=lambda _, name: name in (ADAPTER, ADAPTER_WEIGHTS[0], *SIDECAR_NAMES),
)
