"""Run by test_mesh.py: every method at once, whole and with a stop in the middle."""

import contextlib
import signal
import sys

import bridge
from minillm_jax import train

METHODS = {
    "muon": {"optimizer": "muon", "data": "corpus.txt", "lr": 3e-3, "learning_dynamics": True}
    | {"dynamics_sequences": 6},
    "dpo": {"data": "pairs.jsonl", "lr": 1e-3, "scan_layers": True},
    "lora": {"data": "pairs.jsonl", "lr": 1e-3, "lora_rank": 3, "sample_prompts": "The"}
    | {"special_tokens": "<|new|>"},
    "experts": {
        "data": "corpus.txt",
        "lr": 3e-3,
        "separate_documents": True,
        "microbatch_size": None,
    }
    | {"eval_tasks": "tasks/choice.yaml", "remat": "minimal"},
}


def run(out, method, **more):
    options = {"steps": 4, "batch_size": 16, "seq_len": 24, "eval_every": 4, "eval_sequences": 6}
    options |= {"microbatch_size": 2, "validation_fraction": 0.2}
    train(model=bridge.load("base"), out=out, **options | METHODS[method] | more)


def branch(source, out, **more):
    train(branch_from=source, out=out, steps=6, **more)


def preempt(event):
    if event.step == 2:
        signal.raise_signal(signal.SIGTERM)


if __name__ == "__main__":
    method, mesh = sys.argv[1], "data=2,fsdp=2,tensor=2"
    run("split", method, mesh=mesh)
    with contextlib.suppress(SystemExit):
        run("stopped", method, mesh=mesh, callbacks=[preempt])
    bridge.load("stopped", step=2)
    run("stopped", method, mesh=mesh)
    if method == "experts":
        branch("split", "split branch")
