"""A kill, and a failure, at each step of a save, a prune and a replacement."""

import contextlib
from pathlib import Path

import numpy as np
import optax
import pytest
from flax import nnx

import bridge
from minillm_jax import InputError, train
from minillm_jax._base.errors import explained
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._checkpoint.sidecars import sidecars_of
from minillm_jax._cli.main import run as command
from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.text.tokenizer import Tokenizer, write_sidecars
from minillm_jax._io import staging
from minillm_jax._io.paths import locate
from minillm_jax._train.logs.metrics import read_metrics
from tests.models import Bigram
from tests.support import TEXT, config, random_tokens, sharp_model

MODEL = Bigram(nnx.Rngs(0))


def trained_to(steps, out):
    options = {"optimizer": optax.sgd(0.1), "keep": 1, "steps": steps, "out": out}
    model = train(model=MODEL, batches=lambda step: random_tokens(2, 5, seed=step), **options)
    return model.head.kernel[...].tobytes()


@pytest.fixture
def saving(place):
    """A run at step 1, whose next step saves and then prunes its only checkpoint."""
    out = f"{place.root}/run"
    expected = {step: trained_to(step, "calm") for step in (1, 2)}
    trained_to(1, out)

    def check():
        run = RunFolder(locate(out))
        assert run.steps() and run.steps_on_disk() == run.steps()
        for step in run.steps():
            arrays = run.snapshot(str(step)).weights
            assert {name: x.read() for name, x in arrays.items()}["head.kernel"].tobytes() == (
                expected[step]
            )
        assert len(read_metrics(run.path)) >= run.steps()[-1]
        return run.steps()[-1]

    return out, expected, check


def test_a_kill_at_each_step_of_a_save_and_a_prune(place, saving):
    out, expected, check = saving
    states, resumed = place.states_during(lambda: trained_to(2, out)), set()
    assert len(states) > 15
    for state in states:
        place.restore(state)
        # Resuming is slow, so it is tried once for each shape of the checkpoints' folders.
        shape = frozenset("/".join(n.split("/")[:4]) for n in state if "checkpoints" in n)
        if check() and shape not in resumed:
            resumed.add(shape)
            assert trained_to(2, out) == expected[2] and check() == 2
            assert [row["step"] for row in read_metrics(locate(out))] == [1, 2]
            assert not [name for name in place.state() if "damaged" in name]


@pytest.mark.slow
def test_a_failure_at_each_step_of_a_save_and_a_prune(place, saving):
    out, _, check = saving

    def attempt():
        try:
            return bool(trained_to(2, out))
        except Exception as error:
            assert explained(error), error
            return False

    outcomes = [(succeeded, check()) for succeeded in place.failures_of(attempt)]
    assert (True, 1) not in outcomes and {(False, 1), (False, 2), (True, 2)} <= set(outcomes)


def model_in(path):
    model = bridge.load(path)
    return np.asarray(model.embed[...]).tobytes(), model.config, sidecars_of(model)


def store_in(path):
    store = open_prepared(path)
    if store is None:
        raise InputError("There is no store.")
    return store.train.tokens[:].tobytes(), store.fingerprint, store.tokenizer.files


@pytest.fixture(params=["llama", "llama without exchange", "jax", "minillm", "store"])
def replacing(request, place, minillm, monkeypatch):
    """The command that replaces an output, and what can be read there: "old", "new" or None."""
    kind = request.param.split()[0]
    if request.param != kind:
        if "://" in str(place.root):
            pytest.skip("Only a disk renames.")
        monkeypatch.setattr(staging, "exchange", lambda *_: False)
    if kind == "minillm":
        pytest.importorskip("torch")
    out, read, known = f"{place.root}/out", store_in if kind == "store" else model_in, {}
    for seed, name in enumerate(["new", "old"]):
        line = f"convert {name} {out} --to {kind} --force"
        if kind == "store":
            line = f"prepare {name} --out {out} --vocab-size {260 + seed} --force"
            Path(name).write_text(TEXT[seed:999])
        else:
            shape = config(n_layers=1, n_kv_heads=6, context_len=30 + seed)
            bridge.save(sharp_model(shape, seed), name)
            write_sidecars(Path(name), Tokenizer.train([TEXT[:999]], 260 + seed).files)
        minillm(line)
        known[name] = read(out)

    def found():
        with contextlib.suppress(InputError):
            there = read(out)
            return next((name for name in known if known[name] == there), "a mixture")

    return line.replace(" old ", " new ").replace("size 261", "size 260").split(), found


@pytest.mark.slow
def test_a_kill_at_each_step_of_a_replacement(place, replacing, request):
    arguments, found = replacing
    states, seen = place.states_during(lambda: command(arguments)), set()
    for state in states:
        place.restore(state)
        seen.add(outcome := found())
        if outcome is None and "without exchange" in request.node.name:
            assert any(name.endswith("previous/model.safetensors") for name in state)
        assert command(arguments) == 0 and found() == "new"
        assert not [name for name in place.state() if ".partial" in name or ".incomplete" in name]
    has_a_gap = "://" in str(place.root) or "without exchange" in request.node.name
    assert seen == {"old", "new", *[None] * has_a_gap}


@pytest.mark.slow
def test_a_failure_at_each_step_of_a_replacement(place, replacing, capsys):
    arguments, found = replacing
    allowed = {(0, "new"), (2, "old"), (2, "new"), *[(2, None)] * ("://" in str(place.root))}
    outcomes = {(code, found()) for code in place.failures_of(lambda: command(arguments))}
    assert {(0, "new"), (2, "old")} <= outcomes <= allowed
    assert "Traceback" not in capsys.readouterr().err
