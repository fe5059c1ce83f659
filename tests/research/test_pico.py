"""pico-train's YAML files, and learning dynamics against hooks on Pico's own module."""

import json
from pathlib import Path

import numpy as np
import pytest
import yaml

import bridge
from minillm_jax._cli.train import with_config_file
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._train.settings.recipe import PICO_RECIPE, choose_recipe
from tests.pytorch import loss_of, original, torch, twin
from tests.support import error

YAML = """
model:
  d_model: 48
  n_layers: 2
  vocab_size: 300
  max_seq_len: 16
  attention_n_heads: 6
  attention_n_kv_heads: 2
  activation_hidden_dim: 64
data:
  dataloader: {batch_size: 6}
training:
  max_steps: 4
  fabric: {num_devices: 4, precision: 32-true}
  optimization:
    lr: 3e-2
    lr_warmup_steps: 1
    gradient_accumulation_steps: 2
checkpointing:
  run_name: tiny
  save_every_n_steps: 2
  learning_dynamics:
    layer_suffixes: [attention.q_proj, k_proj, o_proj, swiglu.w_2, norm]
    sequence_idx: -2
    batch_size: 4
    eval_data: null
evaluation:
  paloma: {batch_size: 32}
monitoring:
  colour: blue
"""


@pytest.mark.slow
@pytest.mark.parametrize("build", [original, twin])
def test_a_yaml_run_has_the_dynamics_that_hooks_see(build, corpus, minillm):
    build("pico")
    Path("pico.yaml").write_text(YAML)
    line = "train --config pico.yaml --data corpus.txt --microbatch-size 3 --dynamics-sequences 5"
    notices = minillm(line).err
    for key in ("num_devices", "accumulation_steps", "paloma.batch_size", "monitoring.colour"):
        assert key in notices
    for _ in range(2):
        minillm("convert runs/tiny out --to pico --force")
    stated = yaml.safe_load(Path("out/training_config.yaml").read_text())
    assert stated["checkpointing"]["run_name"] == "tiny"
    assert stated["model"]["attention_n_kv_heads"] == 2
    assert sorted(x.name for x in Path("out/checkpoints").iterdir()) == [
        "step_0",
        "step_2",
        "step_4",
    ]

    store = open_prepared("runs/tiny/tokens")
    text, held_out = (split.tokens[:].astype(np.int64) for split in (store.train, store.validation))
    windows = -(-(len(held_out) - 1) // 16)
    for step in (0, 2):
        model = bridge.load("runs/tiny", step=step)
        module = build("pico", model.config)
        module.load_state_dict(bridge.to_torch(model, "pico"))
        starts = {"train": (text, range(6 * step, 6 * step + 6))}
        starts["val"] = held_out, [place * windows // 5 for place in range(5)]
        for split, (tokens, numbers) in starts.items():
            rows = np.stack([tokens[16 * number :][:17] for number in numbers])
            for kind, expected in hooked(module, rows).items():
                folder = f"out/checkpoints/step_{step}/learning_dynamics"
                found = torch.load(f"{folder}/{split}_{kind}.pt", weights_only=True)
                assert found.keys() == expected.keys() and len(found) == 13
                assert max(error(found[name], expected[name]) for name in found) < 1e-5, kind


def hooked(module, rows):
    parts = ("attention.q_proj", "k_proj", "o_proj", "swiglu.w_2", "norm")
    named = module.named_modules(prefix="_forward_module")
    layers = {name: layer for name, layer in named if any(part in name for part in parts)}
    outputs = {layer: [] for layer in layers.values()}
    hooks = [
        layer.register_forward_hook(lambda layer, _, y: outputs[layer].append(y[:, -2]))
        for layer in outputs
    ]
    module.zero_grad()
    for part in (rows[:4], rows[4:]):
        loss_of(module, part[:, :-1], part[:, 1:]).backward()
    for hook in hooks:
        hook.remove()
    return {
        "activations": {name: torch.cat(outputs[layer]) for name, layer in layers.items()},
        "weights": {name: layer.weight for name, layer in layers.items()},
        "gradients": {name: layer.weight.grad for name, layer in layers.items()},
    }


def test_what_a_file_leaves_out_has_pico_trains_default(caplog):
    Path("pico.yml").write_text("model:\n  d_model: 96\n  attention_n_kv_heads: null\n")
    settings = json.loads(json.dumps(with_config_file({"config": "pico.yml", "lr": 1e-3})))
    assert settings == settings | {
        **{"preset": "pico-medium", "d_model": 96, "n_kv_heads": 0, "lr": 1e-3, "seed": 42},
        **{"batch_size": 1024, "steps": 200_000, "shuffle": False, "precision": "mixed"},
        "data": ["hf://datasets/pico-lm/pretokenized-dolma"],
        "validation_data": ["hf://datasets/pico-lm/pretokenized-paloma-tinsy"],
        "tokenizer": "allenai/OLMo-7B-0724-hf",
    }
    assert "downloaded first" in caplog.text
    assert (
        choose_recipe(with_config_file({"config": "pico.yml", "init": "x"}), None)[1] == PICO_RECIPE
    )


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("training: {optimization: {optimizer: sgd}}", "optimizer 'sgd'"),
        ("training: {fabric: {precision: 16-mixed}}", "give --precision"),
        ("training: {max_steps: many}", "training.max_steps"),
        ("training:\n  optimization:\n    lr:\n", "optimization.lr no value"),
        ("model: {d_model: 8, d_model: 16}", "stands twice"),
        ("model: 3", "indented keys"),
        ("steps: 3", "TOML"),
        ("checkpointing: {learning_dynamics: {layer_suffixes: [mlp]}}", "swiglu.w_2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(text, cause, corpus, minillm):
    Path("pico.yaml").write_text(text)
    line = "train --config pico.yaml --data corpus.txt --out run --preset pico-tiny --batch-size 2"
    assert cause in minillm(line, code=2).err
