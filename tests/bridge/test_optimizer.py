import json
from pathlib import Path

import numpy as np
import pytest

import bridge
from minillm_jax import InputError, train
from minillm_jax._train.settings.recipe import PICO_RECIPE
from tests.pytorch import SHAPES, any_module, assert_same_tensors, fields, loss_of, torch, twin
from tests.support import metrics, random_tokens


def batch(step):
    return random_tokens(4, 17, vocab=30, seed=step)


def adamw(module, layout):
    if layout == "pico":
        return torch.optim.AdamW(module.parameters(), 1e-3)
    groups = [
        {"params": [p for p in module.parameters() if p.ndim == rank], "weight_decay": decay}
        for rank, decay in ((2, 0.1), (1, 0.0))
    ]
    own = hasattr(module, "configure_optimizer")
    return module.configure_optimizer(1e-3, 0.1) if own else torch.optim.AdamW(groups, 1e-3)


def take_steps(module, optimizer, steps):
    losses = []
    for step in steps:
        optimizer.zero_grad()
        loss = loss_of(module, batch(step)[:, :-1], batch(step)[:, 1:])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def save(layout, module, state):
    """As each layout's own trainer does."""
    if layout == "minillm":
        content = {"model": module.state_dict(), "config": fields(layout), "optimizer": state}
        torch.save(content, "theirs")
    elif layout == "llama":
        module.save_pretrained("theirs")
        torch.save(state, "theirs/optimizer.pt")
    else:
        folder = Path("theirs/checkpoints/step_20/fabric_state")
        folder.mkdir(parents=True)
        (folder.parent / "config.json").write_text(json.dumps(fields(layout)))
        content = {"_model": module.state_dict(), "_optimizer": state, "_checkpoint_step": 20}
        torch.save(content | {"_rng_states": np.random.get_state()}, folder / "checkpoint.pt")


def exported(layout, run):
    bridge.convert(run, "back", layout, with_optimizer=True)
    if layout == "minillm":
        return torch.load("back", weights_only=True)["optimizer"]
    return torch.load("back/optimizer.pt", weights_only=True)


@pytest.mark.parametrize("layout", ["minillm", "pico", "llama"])
def test_the_state_comes_back_bit_for_bit(layout):
    module = any_module(layout)
    optimizer = adamw(module, layout)
    take_steps(module, optimizer, range(3))
    before = optimizer.state_dict()
    save(layout, module, before)
    bridge.convert("theirs", "run", "jax", with_optimizer=True)
    after = exported(layout, "run")
    assert after["param_groups"] == [group | {"fused": None} for group in before["param_groups"]]
    assert after["state"].keys() == before["state"].keys()
    for position, state in before["state"].items():
        assert_same_tensors(after["state"][position], state)


@pytest.mark.parametrize(
    ("layout", "moments"), [("minillm", True), ("pico", True), ("llama", True), ("minillm", False)]
)
@pytest.mark.slow
def test_a_run_moves_to_jax_and_back_in_mid_training(layout, moments):
    undisturbed = any_module(layout)
    expected = take_steps(undisturbed, adamw(undisturbed, layout), range(60))

    module = any_module(layout)
    optimizer = adamw(module, layout)
    losses = take_steps(module, optimizer, range(20))
    for state in [] if moments else optimizer.state.values():
        state["exp_avg"].zero_(), state["exp_avg_sq"].zero_()
    save(layout, module, optimizer.state_dict())
    bridge.convert("theirs", "run", "jax", with_optimizer=True)
    model = train(out="run", batches=batch, steps=40, batch_size=4, seq_len=16)
    module = any_module(layout)
    module.load_state_dict(bridge.to_torch(model, layout))
    optimizer = adamw(module, layout)
    optimizer.load_state_dict(exported(layout, "run"))
    losses += metrics("run") + take_steps(module, optimizer, range(40, 60))
    drift = np.abs(np.array(losses) - expected).max()
    assert drift < 1e-4 if moments else drift > 1e-2


def test_names_allow_any_order():
    module = twin("minillm")
    optimizer = torch.optim.AdamW(list(module.named_parameters())[::-1], 1e-3)
    take_steps(module, optimizer, range(2))
    save("minillm", module, optimizer.state_dict())
    bridge.convert("theirs", "run", "jax", with_optimizer=True)
    state = exported("minillm", "run")["state"]
    for position, parameter in enumerate(module.parameters()):
        assert_same_tensors(state[position], optimizer.state[parameter])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.AdamW([{"params": p[:3]}, {"params": p[3:]}]), "grouping"),
        (lambda p: torch.optim.AdamW(p[::-1]), "wrong shape"),
        (lambda p: torch.optim.AdamW(p, amsgrad=True), "amsgrad"),
        (lambda p: torch.optim.Adam(p, weight_decay=0.1), "L2 penalty"),
        (lambda p: torch.optim.SGD(p, momentum=0.9), "Only AdamW"),
    ],
)
def test_a_state_that_cannot_be_placed_is_refused(make, message):
    module = twin("minillm")
    optimizer = make(list(module.parameters()))
    take_steps(module, optimizer, range(1))
    save("minillm", module, optimizer.state_dict())
    with pytest.raises(InputError, match=message):
        bridge.convert("theirs", "run", "jax", with_optimizer=True)


def test_a_conversion_that_changes_the_training_is_refused():
    module = twin("minillm", SHAPES["minillm"])
    save("minillm", module, adamw(module, "minillm").state_dict())
    with pytest.raises(InputError, match="unties the head"):
        bridge.convert("theirs", "out", "pico", with_optimizer=True)


@pytest.mark.parametrize("kind", ["cosine", "pico"])
def test_a_schedule_is_carried_and_goes_on(kind, caplog):
    module = twin("pico")
    optimizer = adamw(module, "pico")
    schedulers = torch.optim.lr_scheduler
    if kind == "cosine":
        scheduler = schedulers.CosineAnnealingLR(optimizer, 10, 1e-4)
    else:
        scheduler = schedulers.LambdaLR(optimizer, lambda step: step / PICO_RECIPE.warmup_steps)
    rates = []
    for step in range(6):
        if step == 3:
            states = {"optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
            torch.save({"model": module.state_dict(), "config": fields("pico"), **states}, "a.pt")
        rates += scheduler.get_last_lr()
        take_steps(module, optimizer, [step])
        scheduler.step()
    bridge.convert("a.pt", "run", "jax", with_optimizer=True)
    assert "Not carried: clipping" in caplog.text
    train(out="run", batches=batch, steps=6, batch_size=4, seq_len=16)
    assert metrics("run", "lr") == pytest.approx(rates[3:], rel=1e-9)
