"""A setting means what its user expects."""

import dataclasses
import json
import logging
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError, generate, layers, score, train
from minillm_jax._inference.bans import Bans
from minillm_jax._inference.sampler import Sampler
from minillm_jax._model import decoding
from minillm_jax._model.skeleton import Skeleton
from minillm_jax._train.devices.placement import place
from minillm_jax._train.optim.matrices import hidden_matrices
from minillm_jax._train.optim.muon import muon
from minillm_jax._train.optim.optimizers import adamw
from minillm_jax._train.settings.recipe import Recipe, choose_recipe
from minillm_jax._train.setup.job import resolve
from tests.data.words import save_byte_tokenizer
from tests.defaults.test_runs import as_format_4
from tests.models import Bigram, Counting, swapped
from tests.support import TINY, config, error, metrics, random_tokens, sharp_model

IDS = random_tokens(4, 9)
LABELS = np.where(np.arange(9) >= np.array([[1], [5], [7], [8]]), IDS, -100)


def arrays_of(run):
    [manifest] = Path(run).glob("checkpoints/*/checkpoint.json")
    return json.loads(manifest.read_text())["arrays"]


@pytest.mark.parametrize(
    "batch",
    [
        {"input_ids": IDS, "labels": LABELS},
        (IDS[:, :-1], LABELS[:, 1:]),
        {"tokens": IDS[:, :-1], "targets": LABELS[:, 1:], "mask": np.ones((4, 8))},
    ],
)
@pytest.mark.slow
def test_a_label_of_minus_100_is_left_out_of_the_mean(batch, caplog):
    model = sharp_model()
    options = {"model": model, "batches": lambda _: batch, "out": "run", "microbatch_size": 1}
    train(**options, steps=1)
    expected = model.loss(IDS[:, :-1], IDS[:, 1:], LABELS[:, 1:] != -100)
    assert metrics("run") == pytest.approx([float(expected)], rel=1e-5)
    assert "-100" not in caplog.text
    as_format_4()
    train(**options, steps=2)
    assert "-100 is now left out" in caplog.text


@pytest.mark.parametrize(
    ("given", "warmup", "end"),
    [
        ({"steps": 2000}, 25, 2000),
        ({"steps": 400_000}, 2500, 400_000),
        ({}, 2500, 200_000),
        ({"steps": 2000, "schedule_steps": 50_000}, 2500, 50_000),
        ({"steps": 2000, "warmup_steps": 7}, 7, 2000),
    ],
)
def test_picos_schedule_spans_the_run(given, warmup, end):
    recipe = choose_recipe(given, "pico-tiny")[1]
    assert (recipe.warmup_steps, recipe.schedule_steps) == (warmup, end)


@pytest.mark.slow
def test_generate_follows_the_generation_config_and_flags_win(minillm):
    save_byte_tokenizer()
    bridge.save(sharp_model(config(vocab_size=259)), "model", tokenizer="bytes")

    def text(flags="", code=0, **stated):
        Path("model/generation_config.json").write_text(json.dumps(stated))
        outcome = minillm(f"generate model --prompt ab {flags}", code=code)
        return outcome.err if code else outcome.out

    stated = {"temperature": 3.0, "top_k": 9, "top_p": 0.8, "max_new_tokens": 12}
    flags = " ".join(f"--{key.replace('_', '-')} {x}" for key, x in stated.items())
    assert text(**stated) == text(flags) == text(flags, temperature=0.1, do_sample=False)
    assert text(**stated, do_sample=False) == text("--max-new-tokens 12 --top-k 1") != text(flags)
    assert "num_beams 4" in text(num_beams=4, code=2)
    assert "forced_eos_token_id 0" in text(forced_eos_token_id=0, code=2)
    assert text(top_k=-1, top_p=0, max_new_tokens=12) == text("--max-new-tokens 12 --top-k 0")
    assert text(f"{flags} --no-generation-config", num_beams=4) == text(flags)


@pytest.mark.optimized
@pytest.mark.parametrize(
    "stated",
    [
        {"typical_p": 0.6},
        {"epsilon_cutoff": 0.03},
        {"epsilon_cutoff": 0.99},
        {"eta_cutoff": 0.05},
        {"no_repeat_ngram_size": 1},
        {"no_repeat_ngram_size": 3},
        {"bad_words_ids": ((3,), (1, 2), (0, 1, 4))},
        {"suppress_tokens": (0, 5), "begin_suppress_tokens": (1,), "min_new_tokens": 2},
    ],
    ids=str,
)
def test_the_further_settings_allow_the_tokens_that_transformers_allows(stated):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    prompts, logits = random_tokens(8, 30, vocab=3), np.random.default_rng(0).normal(size=(8, 40))
    kinds = {
        "typical_p": transformers.TypicalLogitsWarper,
        "epsilon_cutoff": transformers.EpsilonLogitsWarper,
        "eta_cutoff": transformers.EtaLogitsWarper,
        "no_repeat_ngram_size": transformers.NoRepeatNGramLogitsProcessor,
        "bad_words_ids": lambda x: transformers.NoBadWordsLogitsProcessor(list(map(list, x))),
        "suppress_tokens": transformers.SuppressTokensLogitsProcessor,
        "begin_suppress_tokens": lambda x: transformers.SuppressTokensAtBeginLogitsProcessor(x, 30),
        "min_new_tokens": lambda x: transformers.MinNewTokensLengthLogitsProcessor(30, x, 7),
    }
    theirs = torch.tensor(logits, dtype=torch.float32)
    for key, value in stated.items():
        theirs = kinds[key](value)(torch.tensor(prompts).long(), theirs)
    is_a_ban = stated.keys() <= vars(Bans()).keys()
    sampler = Sampler(
        top_k=None, eos_ids=(7,), **({"bans": Bans(**stated)} if is_a_ban else stated)
    )
    state = sampler.start(list(prompts), 40, 0, most_new=5)
    banned = sampler.bans.now(state.made, state.history, (7,), 40)
    allowed = np.isfinite(jax.jit(sampler.restrict)(jnp.where(banned, -np.inf, logits)))
    assert (allowed == np.isfinite(theirs.numpy())).all() and not allowed.all()
    after = sampler.draw(jnp.asarray(logits), state)
    assert allowed[np.arange(8), after.last].all()
    assert (
        state.history is None
        or (np.stack([prompts[:, -1], after.last]) == after.history[:, -2:].T).all()
    )


@pytest.mark.parametrize("make", [lambda: swapped(Counting), lambda: Bigram(nnx.Rngs(0))])
@pytest.mark.parametrize("precision", ["mixed", "float32"])
def test_the_precision_reaches_every_product_of_the_users_layers(make, precision):
    given = {"precision": precision, "batch_size": 2, "seq_len": 8}
    job = resolve(given, model=make())
    program = job.step(place(job, jax.devices())).trace((2, 8), False).lower().as_text()
    products = [line for line in program.splitlines() if "stablehlo.dot_general" in line]
    assert len(products) >= 3
    assert all(("bf16" if precision == "mixed" else "HIGHEST") in line for line in products)


class Hashing(Bigram):
    def __call__(self, ids):
        mixed = jnp.dot(ids[..., None], jnp.array([1001]), precision=self.precision)
        return super().__call__(mixed % 97)


def test_mixed_precision_never_rounds_integers():
    model = Hashing(nnx.Rngs(0))
    model.precision = None
    for use in (
        lambda: train(model=model, batches=[IDS], out="run", steps=1, precision="mixed"),
        lambda: generate(model, IDS, 1, precision="mixed"),
        lambda: score(model, IDS[0], precision="mixed"),
    ):
        with pytest.raises(InputError, match=r"product of integers at .*test_settings"):
            use()
    model.precision = "highest"
    assert error(*(score(model, IDS[0], precision=x).log_probs for x in ("mixed", None))) < 1e-2


class Assorted(nnx.Module):
    def __init__(self, config, rngs):
        def drawn(*shape):
            return nnx.Param(0.1 * jax.random.normal(rngs.params(), shape))

        self.experts, self.by_head = drawn(3, 20, 48), drawn(48, 4, 12)
        self.places, self.hashed, self.scales = drawn(32, 48), drawn(11, 48), drawn(3, 20)
        self.attention = nnx.MultiHeadAttention(4, 48, decode=False, rngs=rngs)

    def __call__(self, x):
        x += self.places[: x.shape[1]] + self.hashed[...][x.argmax(-1) % 11]
        x += jnp.einsum("btd,dhk->bthk", x, self.by_head[...]).reshape(x.shape)
        inner = jnp.einsum("btd,efd->btef", x, self.experts[...]) * self.scales[...]
        return self.attention(x) * inner.mean()


def assorted():
    return swapped(Assorted, config(n_layers=1))


def test_muon_takes_stacked_and_head_shaped_matrices_and_no_tables(caplog):
    model = assorted()
    found = hidden_matrices(model, Skeleton.of(model).weights, 8)
    assert {n.removeprefix("layers.0.ffn."): x for n, x in found.items() if "ffn." in n} == {
        "experts": (3, 20, 48),
        "by_head": (48, 48),
        **{f"attention.{x}.kernel": (-1, 48, 48) for x in ("query", "key", "value", "out")},
    }
    assert "embed" not in found and "layers.0.attention.q" in found
    caplog.set_level(logging.INFO, "minillm")
    train(model=model, optimizer="muon", batches=[IDS], out="run", steps=1)
    assert {f"momentum.{x}" for x in found} == {x for x in arrays_of("run") if "momentum." in x}
    said = {line.split()[0]: line for line in caplog.messages}
    assert "ffn.experts" in said["Muon"] and "ffn.places" in said["AdamW"]


class OneHot(nnx.Module):
    def __init__(self, rngs):
        self.words, self.places, self.hidden, self.head = (
            nnx.Linear(16, 16, rngs=rngs) for _ in range(4)
        )

    def __call__(self, ids):
        x = self.words(nnx.one_hot(ids, 16)) + self.places(jnp.eye(16)[: ids.shape[1]])
        return self.head(x + self.hidden(x))


def test_muon_tells_matrices_by_their_use_and_not_their_size():
    model = OneHot(nnx.Rngs(0))
    assert hidden_matrices(model, Skeleton.of(model).weights, 8) == {"hidden.kernel": (16, 16)}


def test_muon_updates_each_matrix_of_a_stack_as_it_would_alone():
    recipe, stack = Recipe(lr=0.1), jax.random.normal(jax.random.key(0), (3, 20, 12))

    def update(weights):
        rule = muon(recipe, {name: x.shape for name, x in weights.items()}, adamw(recipe))
        return rule.update(weights, rule.init(weights), weights, steps_done=0, lr=0.1)[0]

    alone = update({str(n): matrix for n, matrix in enumerate(stack)})
    assert error(update({"all": stack})["all"], np.stack([alone[x] for x in "012"])) < 1e-6


class Squared(layers.Linear):
    def __call__(self, x):
        return x @ (self.weight[...] * abs(self.weight[...])).T


def with_a_subclass():
    model = sharp_model(config(n_layers=1))
    model.layers[0].ffn.up = Squared(model.config, 48, 64, rngs=nnx.Rngs(0))
    model.layers[0].ffn.up.weight[...] *= 20
    return model


def test_lora_covers_a_subclass_of_linear_and_merges_exactly():
    options = {"batches": lambda _: IDS, "lora_rank": 2, "lr": 0.05, "warmup_steps": 0, "steps": 3}
    models = []
    train(
        model=with_a_subclass(), out="run", callbacks=[lambda x: models.append(x.model)], **options
    )
    assert "weights.layers.0.ffn.up.lora_a" in arrays_of("run")
    assert (
        error(
            models[1].layers[0].ffn.up.weight[...], with_a_subclass().layers[0].ffn.up.weight[...]
        )
        > 0.01
    )
    merged_loss = float(models[1].loss(IDS[:, :-1], IDS[:, 1:]))
    assert metrics("run")[2] == pytest.approx(merged_loss, rel=1e-5)


def test_a_stored_run_keeps_its_groups_and_its_adapters(monkeypatch):
    muons = {"model": assorted(), "optimizer": "muon", "schedule": "constant", "out": "muon"}
    loras = {"model": with_a_subclass(), "lora_rank": 2, "out": "lora"}
    with monkeypatch.context() as patch:  # As the release before chose them.
        matrices = {"layers.0.ffn.places": (32, 48)}
        patch.setattr("minillm_jax._train.setup.job.hidden_matrices", lambda *_: matrices)
        patch.setattr("minillm_jax._train.methods.lora.EVERY_ONE", ("q",))
        patch.setattr(
            "minillm_jax._train.methods.lora._chosen",
            lambda x, _, time: {"layers.0.attention.q": x.layers[0].attention.q},
        )
        for options in (muons, loras):
            train(batches=lambda _: IDS, steps=1, keep=1, **options)
    for options in (muons, loras):
        before = arrays_of(options["out"]).keys()
        train(batches=lambda _: IDS, steps=2, **options)
        assert arrays_of(options["out"]).keys() == before


@pytest.mark.parametrize(
    ("targets", "adapted"),
    [
        ("qkv_proj", {f"{n}.attention.{x}" for n in "01" for x in "qkv"}),
        ("model.layers.1.mlp.gate_up_proj", {"1.ffn.gate", "1.ffn.up"}),
        ("self_attn.o_proj", {"0.attention.out", "1.attention.out"}),
    ],
)
def test_lora_takes_pefts_names(targets, adapted):
    given = {"lora_rank": 2, "lora_targets": (targets,), "seq_len": 8}
    names = resolve(given, model=sharp_model()).model.skeleton.weights
    assert {x[len("layers.") : -len(".lora_a")] for x in names if x.endswith("_a")} == adapted


def test_lora_is_refused_on_a_presets_random_weights(corpus, minillm):
    assert (
        "--init" in minillm(f"train {TINY} --data corpus.txt --out run --lora-rank 2", code=2).err
    )


def test_metas_rope_factor_is_asked_for(minillm):
    pytest.importorskip("torch")
    from minillm_jax import RopeScaling

    bridge.save(sharp_model(config(rope_scaling=RopeScaling(kind="llama3", factor=8))), "m", "meta")
    assert "--rope-factor" in minillm("inspect m", code=2).err
    assert bridge.load("m", rope_factor=32).config.rope_scaling.factor == 32


@pytest.mark.parametrize("change", [{"norm_eps": 0.1}, {"windows": (4,)}, {"n_layers": 1}])
def test_a_config_that_the_layers_cannot_follow_is_refused(change):
    model = sharp_model()
    with pytest.raises(InputError, match=next(iter(change))):
        model.config = dataclasses.replace(model.config, **change)


class Whole(Decoder):
    def embed_tokens(self, tokens):
        assert tokens.shape[1] > 1, "one token is too few"
        return super().embed_tokens(tokens)


def test_the_trial_of_the_cache_gives_its_cause_and_runs_once(caplog, monkeypatch):
    generate(Whole(config(), rngs=nnx.Rngs(0)), IDS, 2)
    assert "test_settings.py, line" in caplog.text and "one token is too few" in caplog.text
    model, trials, usual = swapped(Counting), [], decoding._cached_trial
    monkeypatch.setattr(decoding, "_cached_trial", lambda *x: trials.append(1) or usual(*x))
    generate(model, IDS, 2), generate(model, IDS, 2)
    model.embed[...] *= 2
    generate(model, IDS, 2)
    assert len(trials) == 2
