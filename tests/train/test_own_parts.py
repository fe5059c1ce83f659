"""The trainer with the caller's module, loss, optimizer, frozen weights and callbacks."""

import json
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError, losses, train
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._io.paths import locate
from minillm_jax._model.skeleton import named_arrays
from minillm_jax._train.devices.placement import place
from minillm_jax._train.setup.job import resolve
from tests import models
from tests.models import CHANGED, Bigram
from tests.support import (
    ROOT,
    TINY,
    assert_same_bits,
    config,
    error,
    metrics,
    random_tokens,
    sharp_model,
    write_lines,
)

MODELS = ROOT / "tests/models.py"


def batch(step):
    ids, mask = random_tokens(4, 9, seed=step), np.ones((4, 8), np.float32)
    mask[0], mask[1, :5] = 0, 0
    return ids[:, :-1], ids[:, 1:], mask


def run(out="run", steps=2, **more):
    return train(**{"batches": batch, "out": out, "steps": steps} | more)


def stored(out):
    return {name: x.read() for name, x in RunFolder(locate(out)).checkpoint().lazy("").items()}


def token_losses(model, tokens, targets):
    return optax.softmax_cross_entropy_with_integer_labels(model(tokens), targets)


def plain_loss(model, batch):
    """NaN for a microbatch in which nothing counts."""
    each = token_losses(model, batch.tokens, batch.targets)
    return (each * batch.mask).sum() / batch.mask.sum()


def by_hand(model, transformation, steps, loss_fn=plain_loss):
    model = nnx.clone(model)
    optimizer = nnx.Optimizer(model, transformation, wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer, parts):
        optimizer.update(model, nnx.grad(loss_fn)(model, losses.Batch(*parts)))

    for done in range(steps):
        step(model, optimizer, batch(done))
    return model


def worst(found, expected):
    found, expected = named_arrays(found), named_arrays(expected)
    assert found.keys() == expected.keys()
    unequal = [name for name in found if not np.array_equal(found[name], expected[name])]
    return np.max([0, *(error(found[name], expected[name]) for name in unequal)])


@pytest.mark.slow
@pytest.mark.parametrize("name", CHANGED)
def test_the_module_given_is_what_trains_resumes_and_comes_back(name):
    model, options = CHANGED[name](), {"optimizer": optax.sgd(0.1, 0.9), "clip_norm": 0}
    trained = run("whole", 3, model=model, **options)
    assert type(trained) is type(model) and worst(model, CHANGED[name]()) == 0
    assert worst(trained, by_hand(model, options["optimizer"], 3)) < 1e-5
    run("run", 3, model=run("run", 2, model=model, **options), **options)
    assert_same_bits(stored("run"), stored("whole"))
    assert worst(bridge.load("run", into=model), trained) == 0
    for without in (lambda: bridge.load("run"), lambda: run("run", 4, **options)):
        with pytest.raises(InputError, match=r"into=module.*--module FILE.py:NAME"):
            without()


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{"scan_layers": True}, {"remat": "full"}])
def test_variables_pass_through_microbatches_and_layers(layout):
    trained = run(model=CHANGED["swapped"](), microbatch_size=1, **layout)
    assert [int(block.ffn.tokens[...]) for block in trained.layers] == [64, 64]
    assert trained.layers[1].ffn.dropout.rngs.count[...] == 8


def by_rows(model, batch):
    each = token_losses(model, batch.tokens, batch.targets)
    return jnp.sqrt((each * batch.mask).sum(1) + 1).mean()


@pytest.mark.parametrize("loss_fn", [plain_loss, losses.mean_over("sequences")(by_rows)])
def test_accumulation_changes_nothing(loss_fn):
    def logging(model, batch):
        return loss_fn(model, batch), {"again": loss_fn(model, batch)}

    logging.__dict__.update(loss_fn.__dict__)
    model, sgd = Bigram(nnx.Rngs(0)), optax.sgd(0.5)
    trained = run(model=model, loss_fn=logging, optimizer=sgd, clip_norm=0, microbatch_size=1)
    assert worst(trained, by_hand(model, sgd, 2, loss_fn)) < 1e-5
    assert metrics("run", "again") == pytest.approx(metrics("run"))
    assert metrics("run")[0] == pytest.approx(float(loss_fn(model, losses.Batch(*batch(0)))))
    assert b"again" in b"".join(file.read_bytes() for file in Path("run/tensorboard").iterdir())


def test_the_default_loss_accumulates_exactly_under_a_faint_mask():
    faint = [(*batch(0)[:2], batch(0)[2] / 16)]
    for size in (1, 4):
        run(f"{size}", 1, model=Bigram(nnx.Rngs(0)), batches=faint, microbatch_size=size)
    assert metrics("1") == pytest.approx(metrics("4"))


@pytest.fixture
def examples(corpus, minillm):
    minillm("prepare corpus.txt --out text --vocab-size 300")
    rows = [{"prompt": f"{n} and {n}", "completion": f" is {2 * n}"} for n in range(60)]
    write_lines("sums.jsonl", rows)
    minillm("prepare sums.jsonl --out store --tokenizer text --validation-fraction 0.2")
    return {"data": "store", "tokenizer": "store", "steps": 2, "batch_size": 4, "seq_len": 32}


@pytest.mark.slow
def test_a_loss_gets_the_model_bound_to_dropout_segments_and_precision(examples):
    shape = config(vocab_size=300, dropout=0.2)
    options = examples | {"model": models.subclass(models.Tempered, shape), "precision": "mixed"}
    train(out="default", **options)
    train(out="own", loss_fn=plain_loss, **options)
    for field in ("loss", "val_loss"):
        assert metrics("own", field) == pytest.approx(metrics("default", field), rel=1e-5)
    for name, other in {"exact": {"precision": "float32"}, "calm": {"dropout": 0.0}}.items():
        train(out=name, loss_fn=plain_loss, **options | other)
        assert metrics(name) != pytest.approx(metrics("own"), rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "packed"),
    [
        (models.windowed, True),
        (lambda shape: models.swapped(lambda *both: models.Shifted(*both, gate=0.0), shape), False),
        (lambda shape: Bigram(nnx.Rngs(0), 300), False),
    ],
)
def test_examples_are_packed_only_where_they_stay_apart(make, packed, examples, caplog):
    seen = []

    def loss_fn(model, batch):
        seen.append(batch.segments is not None)
        return losses.cross_entropy(model, batch)

    train(model=make(config(vocab_size=300)), loss_fn=loss_fn, out="run", **examples)
    assert set(seen) == {packed}


def test_a_loss_has_a_key_for_each_step_and_may_take_derivatives_itself():
    def loss_fn(model, batch):
        ones = jax.tree.map(jnp.ones_like, model)
        loss, slope = jax.jvp(lambda m: losses.cross_entropy(m, batch), (model,), (ones,))
        return loss + 1e-3 * slope**2, {"draw": jax.random.uniform(batch.key), "odd": jnp.nan}

    model = sharp_model(config(n_layers=1))
    run("whole", 3, model=model, loss_fn=loss_fn, schedule_steps=3)
    run("run", 3, model=run(model=model, loss_fn=loss_fn, schedule_steps=3), loss_fn=loss_fn)
    assert len(set(metrics("run", "draw"))) == 3 and metrics("run", "odd") == [None] * 3
    assert metrics("run", "draw") == metrics("whole", "draw")


def test_a_subclasss_own_loss_is_used_and_remembered(minillm):
    class Doubled(Decoder):
        def loss(self, tokens, targets, mask):
            return 2 * super().loss(tokens, targets, mask)

    run(model=models.subclass(Doubled), steps=1)
    assert metrics("run")[0] == pytest.approx(2 * float(sharp_model().loss(*batch(0))))
    assert type(bridge.load("run")) is Decoder
    with pytest.raises(InputError, match=r"own loss_fn \(Doubled.loss\)"):
        run()


@pytest.mark.slow
def test_a_line_search_can_differentiate_the_loss_through_our_kernels():
    options = {"model": sharp_model(), "optimizer": optax.lbfgs(), "microbatch_size": 1}
    train(**options, batches=lambda _: random_tokens(2, 9), out="run", steps=2)
    assert metrics("run")[1] < metrics("run")[0]


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: optax.adafactor(1e-2, min_dim_size_to_factor=8),
        lambda: optax.lbfgs(),
        lambda: optax.polyak_sgd(),
        lambda: optax.noisy_sgd(0.1, key=0),
        lambda: optax.MultiSteps(optax.adam(1e-2, mu_dtype=jnp.bfloat16), 3),
        lambda: optax.inject_hyperparams(optax.sgd)(optax.linear_schedule(1, 0, 5)),
        lambda: optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau(accumulation_size=9)),
        lambda: optax.contrib.schedule_free_adamw(1e-2),
        lambda: optax.contrib.muon(1e-2),
    ],
)
def test_any_transformation_trains_and_resumes(make):
    model = Bigram(nnx.Rngs(0))
    options = {"model": model, "optimizer": make(), "batches": lambda _: batch(0)}
    run("whole", 4, **options)
    run("run", 2, **options)
    run("run", 4, **options | {"optimizer": make()})
    assert_same_bits(stored("run"), stored("whole"))
    assert metrics("run")[-1] < metrics("run")[0] and not metrics("run", "lr")


def test_an_optimizer_can_take_our_schedule_and_is_clipped():
    model, options = Bigram(nnx.Rngs(0)), {"lr": 0.5, "warmup_steps": 2, "clip_norm": 0.01}
    trained = run(steps=5, model=model, optimizer=optax.sgd, **options)
    rates = jnp.array(metrics("run", "lr"))
    expected = optax.chain(optax.clip_by_global_norm(0.01), optax.sgd(lambda count: rates[count]))
    assert rates[:3].tolist() == [0, 0.25, 0.5]
    assert worst(trained, by_hand(model, expected, 5)) < 1e-4


def test_frozen_weights_stay_and_have_no_state(minillm):
    model, options = sharp_model(), {"freeze": ["layers.0.*", "embed"], "schedule_steps": 3}
    run("whole", 3, model=model, **options)
    run(model=model, **options)
    after = run(steps=3).weights()
    assert_same_bits(stored("run"), stored("whole"))
    for name, weight in model.weights().items():
        frozen = name == "embed" or name.startswith("layers.0.")
        assert np.array_equal(after[name], weight) == frozen == (f"mu.{name}" not in stored("run"))
    minillm("convert run out --to llama")
    assert "frozen weights" in minillm("convert run more --to llama --with-optimizer", code=2).err


@pytest.mark.slow
@pytest.mark.parametrize("scan", [False, True])
def test_a_frozen_weight_costs_no_gradient(scan):
    def matmuls(*freeze):
        given = {"batch_size": 2, "seq_len": 8, "scan_layers": scan, "freeze": freeze}
        job = resolve(given, model=sharp_model(config(n_layers=4)))
        step = job.step(place(job, jax.devices())).trace((2, 8), False)
        program = step.lower().compile().as_text()
        # A gradient of a feed-forward matrix is the one product of that shape.
        return len(re.findall(r"= f32\[(?:1,)?(?:64,48|48,64)\]\S* (?:dot|custom-call)\(", program))

    assert matmuls() == (3 if scan else 12)
    assert matmuls("layers.[01].*") == (3 if scan else 6)
    assert matmuls("*.ffn.*") == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("first", "then", "message"),
    [
        ({"loss_fn": plain_loss}, {}, r"own loss_fn \(plain_loss\)"),
        ({}, {"loss_fn": plain_loss}, "loss_fn is cross-entropy, not plain_loss"),
        ({"optimizer": optax.sgd(0.1)}, {}, "own optimizer"),
        ({}, {"optimizer": optax.sgd(0.1)}, "optimizer is AdamW"),
        (
            {"optimizer": optax.sgd(0.1, 0.9)},
            {"optimizer": optax.adam(0.1)},
            "not this optimizer's.*missing: optimizer.0.count.*unexpected: optimizer.0.trace",
        ),
        ({"freeze": "head.*"}, {"freeze": "embed.*"}, "freeze was"),
        ({}, {"model": Bigram(nnx.Rngs(0), 99)}, "head.out_features was 97, now 99"),
        (
            {},
            {"model": Bigram(nnx.Rngs(0), 99), "allow": "changed-code"},
            r"weights.head.bias is \(97,\), not \(99,\)",
        ),
        ({}, {"model": sharp_model()}, "holds Bigram.*stock decoder"),
        ({"model": sharp_model()}, {"model": CHANGED["unembed"]()}, "unembed is overridden"),
    ],
)
def test_resuming_as_something_else_is_refused_by_name(first, then, message):
    model = {"model": Bigram(nnx.Rngs(0))}
    run(**model | first)
    before = stored("run"), Path("run/run.json").read_text()
    with pytest.raises(InputError, match=message):
        run(steps=3, **model | then)
    assert_same_bits(stored("run"), before[0])
    assert Path("run/run.json").read_text() == before[1]


def test_with_no_step_left_the_stored_weights_come_back_with_a_notice(caplog):
    trained = run(model=Bigram(nnx.Rngs(0)))
    assert worst(run(model=Bigram(nnx.Rngs(1))), trained) == 0
    assert "stored weights are returned, and those of model= were not used" in caplog.text


class Growing(Bigram):
    def __init__(self):
        super().__init__(nnx.Rngs(0))
        self.mean = models.Counter(0)

    def __call__(self, ids):
        self.mean.set_value(self.mean[...] + ids.mean())
        return super().__call__(ids)


class Pair(Bigram):
    def __call__(self, ids):
        return super().__call__(ids), None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "bfloat16"}, "precision bfloat16 acts through our layers"),
        ({"remat": "full"}, "remat acts through"),
        ({"scan_layers": True}, "scan_layers acts through"),
        ({"dropout": 0.1}, "dropout cannot reach it"),
        ({"optimizer": optax.sgd(1), "lr": 1, "warmup_steps": 2}, "lr and warmup_steps cannot"),
        ({"optimizer": optax.sgd, "weight_decay": 0.1}, "weight_decay cannot reach"),
        ({"optimizer": "adam"}, "no optimizer 'adam'"),
        ({"optimizer": lambda schedule: None}, "returned a NoneType"),
        ({"optimizer": optax.masked(optax.sgd(1), {"head": True})}, "one flat dict"),
        ({"freeze": ["head"]}, r"matches none.*Did you mean 'head.\*'"),
        ({"freeze": ["*"]}, "nothing to train"),
        ({"loss_fn": lambda model, batch: model(batch.tokens)}, "as a scalar"),
        ({"loss_fn": lambda model, batch: (0.0, {"lr": 1})}, "cannot log a metric as 'lr'"),
        ({"callbacks": print}, "list of functions"),
        ({"model": lambda width: None}, "needs width, but can be given only"),
        ({"model": lambda: 3}, "must be a Flax NNX module"),
        ({"model": Pair(nnx.Rngs(0))}, "it returned a tuple"),
        ({"model": Growing()}, "variable mean from int32"),
        ({"model": nnx.eval_shape(lambda: Bigram(nnx.Rngs(0)))}, "no values"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        run(**{"model": Bigram(nnx.Rngs(0))} | options)


def test_callbacks_see_each_step_and_can_keep_and_log(corpus):
    events, kept = [], {}

    def probe(event):
        events.append(event)
        if event.step % 2 == 0:
            kept[event.step] = event.model
            event.log({"size": jnp.abs(event.model.head.kernel[...]).sum()})
            event.model.calls[...] += 0

    options = {"data": corpus, "seq_len": 8, "steps": 4, "eval_every": 3, "save_every": 2}
    model = models.foreign(nnx.Rngs(0))
    trained = train(model=model, callbacks=[probe], out="run", **options)
    train(model=model, out="unwatched", **options)
    assert_same_bits(stored("run"), stored("unwatched"))
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [event.metrics for event in events] == rows and len(metrics("run", "size")) == 2
    assert worst(kept[2], bridge.load("run/checkpoints/2", into=model)) == 0
    assert worst(kept[4], trained) == 0 and trained.calls[...] == 4
    with pytest.raises(InputError, match="inside the callback"):
        events[0].model  # noqa: B018


def test_a_callback_that_asks_for_nothing_reads_nothing(monkeypatch):
    order, read = [], jax.device_get

    def noting(value):
        order.extend(["read"] * (type(value).__name__ == "StepResult"))
        return read(value)

    monkeypatch.setattr(jax, "device_get", noting)
    run(model=Bigram(nnx.Rngs(0)), callbacks=[lambda event: order.append(event.step)])
    assert order == [1, "read", 2, "read"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "shape"),
    [("foreign", "--seq-len 32 --batch-size 8"), ("counting", TINY), ("Tempered", TINY)],
)
def test_the_commands_take_a_module(name, shape, corpus, minillm):
    module = f"--module {MODELS}:{name}"
    line = f"train --data corpus.txt {shape} --schedule-steps 4 {module}"
    minillm(f"{line} --out whole --steps 4")
    minillm(f"{line} --out run --steps 2")
    for command in ("train --out run --steps 4", "eval run --data run/tokens"):
        assert "--module FILE.py:NAME" in minillm(command, code=2).err
    assert "into=module" in minillm("convert run out --to llama", code=2).err
    minillm(f"train --out run --steps 4 {module}")
    assert_same_bits(stored("run"), stored("whole"))
    assert "models.py" not in Path("run/run.json").read_text()
    scored = json.loads(minillm(f"eval run --data run/tokens --json {module}").out)
    assert scored["loss"] == pytest.approx(metrics("run", "val_loss")[-1], rel=1e-5)
    past_the_context = "--prompt The --max-new-tokens 45 --temperature 0 --eos-id 299"
    assert len(minillm(f"generate run {past_the_context} {module}").out) > 45
    assert json.loads(minillm("inspect run --json --scan").out)["module"]
    minillm(f"train --init run --data corpus.txt --seq-len 16 --out more --steps 1 {module}")


def test_init_fills_what_a_changed_module_shares(corpus, minillm):
    minillm(f"train --data corpus.txt {TINY} --out base --steps 1")
    line = f"train --init base --data corpus.txt --out run --steps 1 --module {MODELS}:Tempered"
    assert "base lacks bias" in minillm(line, "--freeze", "layers.*", "embed", "norm").err
    assert_same_bits(
        {name: x for name, x in stored("run").items() if not name.endswith(".bias")},
        {name: x for name, x in stored("base").items() if name.startswith("weights.")},
    )


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"--module {MODELS}:foreign --d-model 8", "d_model cannot reach it"),
        (f"--module {MODELS}:foreign --preset demo", "preset cannot reach it"),
        (f"--module {MODELS}:foreign", "give --seq-len"),
        (f"--module {MODELS}:Wrapper", "needs inner"),
        (f"--module {MODELS}:CHANGED", "NNX module, not dict"),
        (f"--module {MODELS}", "FILE.py:NAME"),
    ],
)
def test_a_bad_module_flag_is_explained(flags, message, corpus, minillm):
    assert message in minillm(f"train --data corpus.txt --out run {flags}", code=2).err


@pytest.mark.slow
def test_a_run_with_a_ready_made_optimizer_opens_everywhere(corpus, minillm):
    pytest.importorskip("matplotlib")
    small = {"vocab_size": 300, "d_model": 32, "n_layers": 1, "context_len": 16}
    train(data=corpus, out="run", steps=2, optimizer=optax.sgd(0.1), loss_fn=plain_loss, **small)
    for line in ("convert run out --to llama", "generate run --prompt a", "plot run"):
        minillm(line)
    assert "own optimizer=" in minillm("convert run more --to jax --with-optimizer", code=2).err


@pytest.mark.slow
def test_a_tokenizer_is_trained_only_for_weights_that_know_none(corpus):
    options = {"data": corpus, "steps": 1, "seq_len": 8}
    with pytest.raises(InputError, match="no tokenizer"):
        train(model=models.Wrapper(sharp_model(config(vocab_size=300))), out="run", **options)
    fresh = Decoder(config(vocab_size=300, n_layers=1), rngs=nnx.Rngs(0))
    base = train(model=fresh, out="base", **options)
    corpus.write_text("Quite another text. " * 99)
    train(model=models.Wrapper(base), out="run", **options)
    assert Path("run/tokenizer.json").read_bytes() == Path("base/tokenizer.json").read_bytes()


def test_rows_that_a_loss_compares_stay_together():
    @losses.mean_over("sequences", together=2)
    def preference(model, batch):
        sums = losses.log_probs(model(batch.tokens), batch.targets).sum(1)
        return -jax.nn.log_sigmoid(sums[0::2] - sums[1::2]).mean()

    options = {"model": Bigram(nnx.Rngs(0)), "loss_fn": preference}
    assert worst(run("parts", microbatch_size=2, **options), run("whole", **options)) < 1e-5
    assert metrics("parts") == pytest.approx(metrics("whole"))
    with pytest.raises(InputError, match="2 rows together"):
        run(microbatch_size=1, **options)
    with pytest.raises(InputError, match="drop_last"):
        run(batches=[random_tokens(4, 9), random_tokens(2, 9)], **options)


def test_the_config_of_a_wrapped_decoder_is_checked():
    run(model=CHANGED["wrapper"](), steps=1)
    other = models.Wrapper(sharp_model(config(rope_theta=10.0)))
    for reopen in (lambda: bridge.load("run", into=other), lambda: run(model=other)):
        with pytest.raises(InputError, match=r"rope_theta is 10\.0"):
            reopen()


def test_a_run_is_saved_when_its_batches_run_out():
    with pytest.raises(InputError, match="ran out at step 3"):
        run(model=Bigram(nnx.Rngs(0)), batches=[batch(0), batch(1)], steps=9)
    assert RunFolder(locate("run")).steps() == [2] and len(metrics("run")) == 2
