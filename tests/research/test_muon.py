"""Muon against `torch.optim.Muon`, and its state across the bridge."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import InputError, train
from minillm_jax._train.optim.optimizers import Optimizer
from minillm_jax._train.settings.recipe import Recipe
from tests.models import Foreign
from tests.pytorch import hugging_face, loss_of, torch, twin
from tests.support import error, metrics, random_tokens, sharp_model


def batch(step):
    return random_tokens(4, 17, vocab=30, seed=step)


@pytest.mark.parametrize("scaling", ["match_rms_adamw", "original"])
def test_each_update_is_pytorchs(scaling):
    random = np.random.default_rng(0)
    shapes = {"tall": (96, 32), "wide": (32, 96), "square": (48, 48), "alike": (48, 48)}
    ours = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    theirs = {name: torch.tensor(x, requires_grad=True) for name, x in ours.items()}
    reference = torch.optim.Muon(theirs.values(), 0.02, 0.3, 0.9, adjust_lr_fn=scaling)
    own = {"muon_lr_scale": 2, "muon_weight_decay": 0.3, "muon_momentum": 0.9}
    optimizer = Optimizer.of("muon", Recipe(lr=0.01, muon_scaling=scaling, **own), shapes)
    state, update = optimizer.init(ours), jax.jit(optimizer.update)
    for step in range(4):
        before = {name: x.detach().numpy().copy() for name, x in theirs.items()}
        gradients = {name: random.standard_normal(x, np.float32) for name, x in shapes.items()}
        for name, weight in theirs.items():
            weight.grad = torch.tensor(gradients[name])
        reference.step()
        after, state = update(gradients, state, before, steps_done=step, lr=0.01)
        errors = [
            error(after[name] - before[name], theirs[name].detach().numpy() - before[name])
            for name in shapes
        ]
        # One sum in another order flips a rounding to bfloat16, and the iteration spreads it.
        assert min(errors) < 1e-4 and max(errors) < 2e-2, errors
        for name, weight in theirs.items():
            assert (
                error(state[f"momentum.{name}"], reference.state[weight]["momentum_buffer"]) < 1e-6
            )


def optimizers(module):
    named = dict(module.named_parameters())
    hidden = [x for name, x in named.items() if x.ndim == 2 and "layers." in name]
    rest = [x for x in named.values() if not any(x is one for one in hidden)]
    return {
        "muon": torch.optim.Muon(hidden, 2e-3, 0.05, adjust_lr_fn="match_rms_adamw"),
        "adamw": torch.optim.AdamW(rest, 1e-3),
    }


def take_steps(module, both, steps):
    losses = []
    for step in steps:
        module.zero_grad()
        (loss := loss_of(module, batch(step)[:, :-1], batch(step)[:, 1:])).backward()
        for optimizer in both.values():
            optimizer.step()
        losses.append(loss.item())
    return losses


def test_a_run_crosses_the_bridge_and_comes_back():
    whole, first = twin("pico"), twin("pico")
    expected = take_steps(whole, optimizers(whole), range(9))
    take_steps(first, both := optimizers(first), range(3))
    bridge.save(bridge.from_torch(first), "theirs", "pico")
    torch.save({name: one.state_dict() for name, one in both.items()}, "theirs/optimizer.pt")
    bridge.convert("theirs", "run", "jax", with_optimizer=True)

    bridge.convert("run", "same", "pico", with_optimizer=True)
    same = torch.load("same/optimizer.pt")
    for name, optimizer in both.items():
        torch.testing.assert_close(
            same[name]["state"], optimizer.state_dict()["state"], rtol=0, atol=0
        )

    train(batches=batch, out="run", steps=6)
    bridge.convert("run", "back", "pico", with_optimizer=True)
    last = twin("pico", seed=1)
    last.load_state_dict(bridge.to_torch(bridge.load("back"), "pico"))
    both = optimizers(last)
    both["muon"].param_groups[0]["lr"] = 1  # The file must bring its own.
    for name, state in torch.load("back/optimizer.pt").items():
        both[name].load_state_dict(state)
    losses = metrics("run") + take_steps(last, both, range(6, 9))
    np.testing.assert_allclose(losses, expected[3:], rtol=2e-4)


def test_what_would_train_otherwise_is_refused():
    module = hugging_face("phi3", pad_token_id=None)
    train(model=bridge.from_torch(module), optimizer="muon", batches=batch, out="run", steps=1)
    module.save_pretrained("phi3")
    take_steps(module, both := optimizers(module), range(1))
    torch.save([one.state_dict() for one in both.values()], "phi3/optimizer.pt")
    with pytest.raises(InputError, match="stacks several matrices"):
        bridge.convert("phi3", "moved", "jax", with_optimizer=True)
    with pytest.raises(InputError, match="muon_momentum requires --optimizer muon"):
        train(model=sharp_model(), muon_momentum=0.9, batches=batch, out="other", steps=1)
    with pytest.raises(InputError, match="optimizer was muon, now adamw"):
        train(optimizer="adamw", batches=batch, out="run", steps=2)


def with_a_hidden_layer():
    model = Foreign(rngs := nnx.Rngs(0))
    model.norm = nnx.Linear(16, 16, rngs=rngs)
    return model


@pytest.mark.parametrize(
    ("make", "left"),
    [(sharp_model, {"embed"}), (with_a_hidden_layer, {"embed.embedding", "places", "head.kernel"})],
)
def test_embeddings_the_head_and_vectors_get_adamw(make, left):
    train(model=make(), optimizer="muon", batches=batch, out="run", steps=1)
    arrays = json.loads(Path("run/checkpoints/1/checkpoint.json").read_text())["arrays"]
    assert {x[3:] for x, a in arrays.items() if x[:3] == "mu." and a["shape"][1:]} == left
    assert {len(a["shape"]) for x, a in arrays.items() if x.startswith("momentum.")} == {2}
