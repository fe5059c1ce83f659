"""Record what the originals compute, so that parity is tested where neither they nor PyTorch are.

python -m scripts.record_golden
"""

import json
from pathlib import Path

import safetensors.torch
import torch

from scripts import originals

GOLDEN = Path(__file__).parents[1] / "tests/golden"
CONFIGS: dict[str, dict[str, object]] = {
    "minillm": {
        "vocab_size": 40,
        "context_len": 300,
        "d_model": 24,
        "n_heads": 3,
        "n_layers": 2,
        "ffn_mult": 2.0,
        "dropout": 0.0,
        "tie_embeddings": True,
    },
    "pico": {
        "model_type": "pico_decoder",
        "vocab_size": 40,
        "max_seq_len": 300,
        "d_model": 48,
        "attention_n_heads": 6,
        "attention_n_kv_heads": 2,
        "n_layers": 2,
        "activation_hidden_dim": 40,
        "norm_eps": 1e-5,
        "position_emb_theta": 500_000.0,
        "batch_size": 1,
    },
}


def sharpen(module: torch.nn.Module, seed: int) -> None:
    """Random norms and sharp attention. Fresh weights would hide swapped norms and a wrong RoPE."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for weight in module.parameters():
            noise = torch.randn(weight.shape, generator=generator)
            weight.copy_(1 + 0.3 * noise if weight.ndim == 1 else noise * weight.shape[1] ** -0.5)


def main() -> None:
    for layout, fields in CONFIGS.items():
        module, folder = originals.build(layout, fields).eval(), GOLDEN / layout
        sharpen(module, 0)
        tokens = torch.randint(40, (1, 290), generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            expected = {"tokens": tokens, "logits": module(tokens)[0]}
        if layout == "minillm":
            expected["greedy"] = module.generate(tokens, 20, top_k=1)[0]
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(fields, indent=2) + "\n")
        safetensors.torch.save_file(dict(module.named_parameters()), folder / "model.safetensors")
        safetensors.torch.save_file(expected, GOLDEN / f"{layout}.expected.safetensors")


if __name__ == "__main__":
    main()
