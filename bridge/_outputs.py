"""What `convert` and `save` write, so that `--force` can tell it from anything else."""

import re
from pathlib import Path

from etils import epath

from bridge._files.safetensors import read_safetensors
from bridge._files.sources import open_source
from bridge._layouts import detect
from bridge._layouts.llama import FAMILIES
from bridge._optimizer import TRAINING_FILES
from minillm_jax._copies import local_copy
from minillm_jax._data.tokenizer import COMPANION_NAMES
from minillm_jax._destination import Output
from minillm_jax._errors import InputError
from minillm_jax._files import children, exists, is_local, kind_of, read_json
from minillm_jax._storage.checkpoint import MANIFEST, PART
from minillm_jax._storage.run_folder import RECORD, RunFolder

MODEL_TYPES = (*FAMILIES, "pico", "pico_decoder")
PICO_CODE = ("pico.py", "pico_hf.py")
IN_A_FOLDER = re.compile(
    r"config\.json|model(-\d{5}-of-\d{5})?\.safetensors|model\.safetensors\.index\.json"
)
ORBAXS = r"_[A-Za-z_]+|commit_success\.txt|array_metadatas/process_\d+"
OCDBTS = r"(ocdbt\.process_\d+/)?(manifest\.ocdbt|d/[0-9a-f]+)"
IN_OUR_LAYOUT = re.compile(
    rf"{re.escape(RECORD)}|checkpoints/\d+/({re.escape(MANIFEST)}|{PART.pattern}/({ORBAXS}|{OCDBTS}))"
)


def _is_model(path: epath.Path) -> bool:
    try:
        if kind_of(path) == "file":
            return bool(detect(open_source(local_copy(path)).tensors, path))
        if (run := RunFolder(path)).exists():  # One that has trained is more than a model.
            return run.record().data is None and len(run.steps()) == 1
        config, shards = (
            read_json(path / "config.json"),
            [n for n in children(path) if n.endswith(".safetensors")],
        )
        if not is_local(path):  # The names of its tensors would take a download of them all.
            return bool(shards) and config.get("model_type") in MODEL_TYPES
        names = [name for shard in shards for name in read_safetensors(Path(path / shard))]
        return bool(detect(names, path))
    except (InputError, FileNotFoundError):
        return False


def _could_write(folder: epath.Path, name: str) -> bool:
    if name in PICO_CODE:  # Those of another pico folder are its owner's code.
        return not exists(folder / "config.json") or "pico_hf." in str(
            read_json(folder / "config.json").get("auto_map")
        )
    return name in (*COMPANION_NAMES, *TRAINING_FILES) or bool(
        IN_A_FOLDER.fullmatch(name) or IN_OUR_LAYOUT.fullmatch(name)
    )


MODEL = Output(noun="model", is_one=_is_model, could_write=_could_write)
