"""50 steps of the real trainer against the originals under PyTorch's AdamW.

Where the originals are absent, our twins stand in, which `tests/golden` ties to them.
"""

import functools
import math

import numpy as np
import pytest

import bridge
from minillm_jax import train
from tests.pytorch import original_or_twin, torch, twins
from tests.support import error, metrics, random_tokens

pytestmark = pytest.mark.optimized

STEPS, WARMUP, LR = 50, 5, 1e-3
RECIPES = {
    "minillm": {},
    "pico": {
        "beta2": 0.999,
        "weight_decay": 0.01,
        "decay": "all",
        "clip_norm": 0.0,
        "schedule": "linear",
        "final_lr_fraction": 0.0,
    },
}


def batch(step):
    """Rows count different numbers of tokens, so a mean of the microbatches' means is wrong."""
    ids = random_tokens(4, 33, vocab=30, seed=step)
    return ids[:, :-1], ids[:, 1:], (np.arange(32) < [[32], [3], [20], [9]]).astype(np.float32)


@functools.cache
def in_pytorch(layout):
    module = original_or_twin(layout)
    if layout == "pico":
        optimizer = torch.optim.AdamW(module.parameters(), LR)
    elif isinstance(module, twins.GPT):  # Only the original brings its recipe.
        groups = [{"params": [x], "weight_decay": 0.1 * (x.ndim > 1)} for x in module.parameters()]
        optimizer = torch.optim.AdamW(groups, LR, betas=(0.9, 0.95))
    else:
        optimizer = module.configure_optimizer(LR, 0.1)
    losses, norms = [], []
    for step in range(STEPS):
        gone = (step - WARMUP) / (STEPS - WARMUP)
        falling = 1 - gone if layout == "pico" else 0.55 + 0.45 * math.cos(math.pi * gone)
        for group in optimizer.param_groups:
            group["lr"] = LR * (step / WARMUP if step < WARMUP else falling)
        tokens, targets, mask = map(torch.tensor, batch(step))
        logits = module(tokens.long())[0].transpose(1, 2)
        each = torch.nn.functional.cross_entropy(logits, targets.long(), reduction="none")
        loss = (each * mask).sum() / mask.sum()
        optimizer.zero_grad()
        loss.backward()
        limit = 1.0 if layout == "minillm" else math.inf
        norms.append(torch.nn.utils.clip_grad_norm_(module.parameters(), limit).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms, module.state_dict()


def distances(layout, **changes):
    """The largest difference in loss, and the largest error of any tensor's update."""
    losses, norms, trained = in_pytorch(layout)
    assert min(norms) > 1  # So clipping, where it is on, always acts.
    start = original_or_twin(layout)
    model = train(
        model=bridge.from_torch(start),
        batches=batch,
        **{"out": "run", "steps": STEPS, "warmup_steps": WARMUP, "lr": LR},
        **{"batch_size": 4, "seq_len": 32, "microbatch_size": 2},
        **RECIPES[layout] | changes,
    )
    ours, before = bridge.to_torch(model, layout), start.state_dict()
    updates = [error(ours[name] - before[name], trained[name] - before[name]) for name in ours]
    return np.abs(np.array(metrics("run")) - losses).max(), max(updates)


@pytest.mark.parametrize("layout", RECIPES)
def test_losses_and_weight_updates_track_pytorch(layout):
    loss, update = distances(layout)
    assert loss < 1e-4 and update < 1e-3
    assert error(metrics("run", "grad_norm"), in_pytorch(layout)[1]) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "fault"),
    [
        ("minillm", {"decay": "all"}),
        ("minillm", {"beta2": 0.999}),
        ("minillm", {"clip_norm": 0.0}),
        ("pico", {"decay": "matrices"}),
    ],
)
def test_a_wrong_recipe_does_not(layout, fault):
    assert distances(layout, **fault)[1] > 1e-2
