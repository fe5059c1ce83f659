"""A PyTorch Llama with names of its own, described once and then read and written.

minillm convert RUN theirs --to examples/own_layout.py:MY_LAYOUT
minillm convert theirs hf --to llama --layout examples/own_layout.py:MY_LAYOUT
"""

import bridge

MY_LAYOUT = bridge.Layout(
    name="mine",
    embed="wte.weight",
    layers="h",
    layer={
        "ln1.weight": "attention_norm",
        "attn.wqkv.weight": ("attention.q", "attention.k", "attention.v"),
        "attn.wo.weight": "attention.out",
        "ln2.weight": "ffn_norm",
        "mlp.w12.weight": ("ffn.gate", "ffn.up"),
        "mlp.w3.weight": "ffn.down",
    },
    norm="ln_f.weight",
    head="lm_head.weight",
    interleaved=True,
    keys={"n_heads": "heads", "context_len": "max_len", "rope_theta": "rope_base"},
    fixed={"norm_eps": 1e-6},
    files=("weights.safetensors", "model.json"),
)
