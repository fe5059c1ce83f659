"""Matches and checks one of transformers' own Flax ports, and prints the figures as JSON.

`run` starts it in a process that has transformers 4.57 first on its path.
"""

import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from scripts.outside import ROOT, packages


class Twin(NamedTuple):
    kind: str
    checkpoint: str
    tiny: dict[str, int]


SMALL = {"vocab_size": 97, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
TWINS = {
    "gpt2": Twin("GPT2LMHeadModel", "openai-community/gpt2", SMALL),
    "t5": Twin(
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"vocab_size": 97, "d_model": 48, "num_layers": 3, "num_heads": 4, "d_kv": 8, "d_ff": 64},
    ),
    "vit": Twin(
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        SMALL | {"intermediate_size": 64, "image_size": 32, "patch_size": 8},
    ),
}


def run(name: str, real: bool) -> dict[str, Any]:
    command = [sys.executable, "-m", "scripts.flax_twins", name, *["--real"] * real]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([packages("flax-twins"), str(ROOT)])}
    done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout)


def _inputs(name: str, config: Any) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    if name == "vit":
        return {"pixel_values": random.standard_normal((1, 3, *[config.image_size] * 2))}
    keys = ["input_ids", *["decoder_input_ids"] * config.is_encoder_decoder]
    return {key: random.integers(config.vocab_size, size=(1, 128)) for key in keys}


def _measure(name: str, real: bool) -> dict[str, Any]:
    import jax
    import torch
    import transformers
    from flax.traverse_util import flatten_dict, unflatten_dict
    from transformers.modeling_flax_pytorch_utils import convert_pytorch_state_dict_to_flax

    import bridge

    clip: Any = jax.numpy.clip  # Flax T5 uses a keyword that JAX has since renamed.
    vars(jax.numpy)["clip"] = lambda *args, a_max=None, **kwargs: clip(
        *args, **kwargs, **({} if a_max is None else {"max": a_max})
    )
    twin = TWINS[name]
    kind = getattr(transformers, twin.kind)
    torch.manual_seed(0)
    module = kind.from_pretrained(twin.checkpoint) if real else kind(kind.config_class(**twin.tiny))
    flax = getattr(transformers, f"Flax{twin.kind}")(module.config)
    inputs, state = _inputs(name, module.config), module.state_dict()
    converted = flatten_dict(convert_pytorch_state_dict_to_flax(dict(state), flax))
    expected = {key: jax.numpy.array(converted[key]) for key in flax.required_params}
    params = unflatten_dict(expected)

    def apply(weights: Any, **given: Any) -> Any:
        return flax(**given, params=weights).logits

    start, before = time.perf_counter(), _resident_bytes()
    report = bridge.assert_parity(apply, module, inputs, params=params)
    figures = {
        "parameters": module.num_parameters(),
        "error": report.rows[0].error,
        "tolerance": report.rows[0].tolerance,
        "parity_seconds": time.perf_counter() - start,
    }
    # One weight of the middle layer, 1% off, takes the slower way that finds the place.
    names = [key for key, weight in module.named_parameters() if weight.ndim == 2]
    spoiled = names[len(names) // 2]
    own, start = state[spoiled].clone(), time.perf_counter()
    state[spoiled].mul_(1.01)
    failed = bridge.parity(apply, module, inputs, params=params)
    state[spoiled].copy_(own)
    figures |= {
        "spoiled": spoiled,
        "blamed": [failed.first_divergence, failed.torch_source, failed.jax_source],
        "locating_seconds": time.perf_counter() - start,
        "parity_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before,
    }
    start = time.perf_counter()
    mapping = bridge.match(apply, module, inputs, params=flax.params_shape_tree)
    figures["match_seconds"] = time.perf_counter() - start
    found = flatten_dict(loaded := mapping.to_jax(module))
    back = mapping.to_torch(loaded)
    return figures | {
        "same_as_transformers": found.keys() == expected.keys()
        and all(np.array_equal(found[key], expected[key]) for key in found),
        "same_on_return": back.keys() == state.keys()
        and all(torch.equal(back[key], state[key]) for key in state),
    }


def _resident_bytes() -> int:
    """And forgets the peak so far, which loading the weights has set."""
    Path("/proc/self/clear_refs").write_text("5")
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], "--real" in sys.argv)))
