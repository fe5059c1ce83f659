"""`generate`, compiled as users compile it, against a sampler in NumPy."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

from minillm_jax import Decoder, generate
from tests.support import config, random_tokens, sharp_model

pytestmark = pytest.mark.optimized

VOCAB, ROWS, STEPS = 300, 256, 3
SHAPE = config(vocab_size=VOCAB, n_layers=1, tie_embeddings=False)
ROUNDING = 2e-5  # Between the logits of a whole pass and those of one step.


class Shifted(Decoder):
    """Its logits end in a multiplication and an addition, which may or may not be fused."""

    def unembed(self, hidden):
        return super().unembed(hidden) * 1.7 + jnp.linspace(-1, 1, VOCAB)


def model_of(kind):
    changes = {"divided": {"logit_divisor": 0.3}, "capped": {"logit_cap": 3.0}}.get(kind, {})
    weights = sharp_model(SHAPE).weights()
    made = Shifted if kind == "shifted" else Decoder
    return made(dataclasses.replace(SHAPE, **changes), weights=weights)


def probabilities(logits, history, slack, *, temperature, top_k, top_p, min_p, **more):
    """Of one row's next token. `slack` admits tokens that miss a limit by mere rounding."""
    logits, penalty = logits.astype(np.float64), more["repetition_penalty"] or 1
    seen = np.unique(history)
    logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
    logits, temperature = logits[: more["valid_vocab"]], max(temperature, 1e-5)
    ranked = np.sort(logits)[::-1][: top_k or None]
    lowest = ranked[-1]
    if top_p:
        reached = special.softmax(ranked / temperature).cumsum()
        lowest = ranked[min(np.searchsorted(reached, top_p + slack), len(ranked) - 1)]
    if min_p:
        lowest = max(lowest, ranked[0] + temperature * np.log(min_p))
    kept = np.where(logits >= lowest - slack, logits, -np.inf)
    return np.pad(special.softmax(kept / temperature), (0, VOCAB - len(logits)))


CHOICES = {
    "temperature": [0, 0.3, 0.7, 1.0, 2.5],
    "top_k": [None, 1, 2, 5, 50, 1000],
    "top_p": [None, None, 1e-9, 0.5, 0.9],
    "min_p": [None, None, 0.05, 0.5, 1.0],
    "repetition_penalty": [None, 0.7, 1.3],
    "valid_vocab": [None, 40, 257],
    "eos_id": [None, tuple(range(0, VOCAB, 5))],
}
PLAIN = dict.fromkeys(CHOICES) | {"temperature": 1.0}
KINDS = ("stock", "divided", "capped", "shifted")


def random_case(seed):
    random = np.random.default_rng(seed)
    options = {name: values[random.integers(len(values))] for name, values in CHOICES.items()}
    return KINDS[seed % len(KINDS)], options


CASES = [
    ("stock", PLAIN | {"top_k": 1, "temperature": 0.7}),
    ("stock", PLAIN | {"top_k": 1, "temperature": 0}),
    ("divided", PLAIN | {"top_k": 1}),
    ("divided", PLAIN | {"top_k": 2, "temperature": 0.7}),
    ("shifted", PLAIN | {"min_p": 1.0, "temperature": 0.7}),
    ("shifted", PLAIN | {"top_p": 0.6, "temperature": 0.7}),
    ("capped", PLAIN | {"min_p": 0.3, "repetition_penalty": 1.3}),
    *(pytest.param(*random_case(seed), marks=pytest.mark.slow) for seed in range(12)),
]


@pytest.mark.parametrize(("kind", "options"), CASES)
def test_tokens_are_drawn_as_often_as_numpy_says(kind, options):
    model, prompts = model_of(kind), random_tokens(ROWS, 5, VOCAB)
    new, finished = generate(model, prompts, STEPS, seed=1, **options)
    ids, stops = np.concatenate([prompts, new], axis=1), options["eos_id"] or ()
    logits, random, quantiles = np.asarray(model(ids)), np.random.default_rng(0), []
    for row, tokens in enumerate(ids):
        for at in range(5, len(tokens)):
            token = tokens[at]
            if at > 5 and tokens[at - 1] in stops:
                assert token == tokens[at - 1]
                continue
            odds = probabilities(logits[row, at - 1], tokens[:at], ROUNDING, **options)
            assert odds[token] > 1e-9, (row, at)
            # Where the draw falls among the tokens, the likeliest first, is uniform if it is fair.
            quantiles.append(odds[odds > odds[token]].sum() + random.random() * odds[token])
    assert stats.kstest(quantiles, "uniform").pvalue > 1e-3
    np.testing.assert_array_equal(finished, np.isin(new[:, -1], stops))


def test_tokens_that_tie_for_the_last_place_are_all_kept():
    weights = model_of("divided").weights()
    twins = np.repeat(np.asarray(weights["head"])[: VOCAB // 2], 2, axis=0)
    model = Decoder(model_of("divided").config, weights=weights | {"head": twins})
    prompts = random_tokens(ROWS, 5, VOCAB)
    new, _ = generate(model, prompts, 1, temperature=0.7, top_k=1)
    np.testing.assert_array_equal(new[:, 0] // 2, np.asarray(model(prompts))[:, -1].argmax(-1) // 2)
    assert 0.35 < (new % 2).mean() < 0.65
