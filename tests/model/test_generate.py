import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from minillm_jax import Decoder, InputError, generate
from minillm_jax._inference import generate as generation
from minillm_jax._inference.generate import Sampler, stream
from minillm_jax._model.traits import execution_for
from tests.support import config, random_tokens, sharp_model

MODEL = sharp_model(config(context_len=40, tie_embeddings=False))


def greedy_without_a_cache(prompt, count):
    ids = list(prompt)
    for _ in range(count):
        window = ids[-40:]
        ids.append(int(MODEL([window + [0] * (40 - len(window))])[0, len(window) - 1].argmax()))
    return ids[len(prompt) :]


def test_unequal_prompts_continue_as_each_does_alone():
    prompts = [random_tokens(1, length, seed=length)[0] for length in (1, 7, 33)]
    new, finished = generate(MODEL, prompts, 15, top_k=1)
    assert new.tolist() == [greedy_without_a_cache(prompt, 15) for prompt in prompts]
    assert not finished.any()


def test_many_prompts_are_padded_less_and_continue_as_a_few_do():
    model = sharp_model(config(context_len=80))
    prompts = [random_tokens(1, 4 + n, seed=n)[0] for n in range(generation.MANY_ROWS)]
    assert generation.bucket(35, len(prompts)) == 48 < generation.bucket(35)
    many, few = (generate(model, x, 6, top_k=1)[0].tolist() for x in (prompts, prompts[1::10]))
    assert many[1::10] == few


def test_a_seed_decides_the_draws_however_they_are_streamed():
    prompts = random_tokens(2, 5)
    new, _ = generate(MODEL, prompts, 12, seed=3)
    pieces = [piece for piece, _ in stream(MODEL, prompts, 12, Sampler(), seed=3)]
    assert len(pieces) == 12
    np.testing.assert_array_equal(np.concatenate(pieces, 1), new)
    assert (generate(MODEL, prompts, 12, seed=4)[0] != new).any()


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"top_k": 2}, [0, 1, 2]),  # A tie is kept.
        ({"top_k": 1, "valid_vocab": 1}, [0]),
        ({"top_k": None, "top_p": 0.4}, [1]),
        ({"top_k": None, "top_p": 0.6}, [0, 1, 2]),
        ({"top_k": 99}, [0, 1, 2, 3]),
    ],
)
def test_which_tokens_can_be_drawn(options, kept):
    logits = Sampler(**options).restrict(jnp.log(jnp.array([[0.2, 0.5, 0.2, 0.1]])))
    assert np.flatnonzero(np.isfinite(logits)).tolist() == kept


def test_each_row_stops_at_whichever_eos_it_meets():
    prompts = random_tokens(2, 5)
    free = generate(MODEL, prompts, 12, top_k=1)[0].tolist()
    stops = [free[0][2], free[1][5]]
    ends = [min(at for at, token in enumerate(row) if token in stops) for row in free]
    new, finished = generate(MODEL, prompts, 12, top_k=1, eos_id=stops)
    assert finished.all() and ends[0] != ends[1]
    for row, alone, end in zip(new.tolist(), free, ends, strict=True):
        assert row == alone[:end] + [alone[end]] * (max(ends) - end + 1)


def test_prompts_of_similar_length_share_their_programs():
    generate(MODEL, random_tokens(1, 3), 10)
    functions = generation._prefill, generation.decode
    programs = [function._cache_size() for function in functions]
    for length in (4, 9, 16):
        generate(MODEL, random_tokens(1, length), length // 2 + 2, seed=length)
    assert [function._cache_size() for function in functions] == programs and all(programs)


def test_decoding_bfloat16_weights_makes_no_float32_copy_of_them():
    shape = config(vocab_size=4096, d_model=192, ffn_dim=1024)
    model = jax.tree.map(lambda weight: weight.astype("bfloat16"), sharp_model(shape))
    sampler, cache = Sampler(), model.new_cache(1, 16)
    arguments = nnx.flatten(model), cache, sampler.start(random_tokens(1, 3), 4096, 0), 8, sampler
    program = generation.decode.lower(*arguments, execution_for(model, None), 1).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4 * 192 * 1024


@pytest.mark.parametrize("rows", [1, 2])
def test_greedy_tokens_in_bfloat16_are_the_likeliest_but_for_rounding(rows):
    model, prompts = jax.tree.map(lambda x: x.astype("bfloat16"), MODEL), random_tokens(rows, 5)
    new, _ = generate(model, prompts, 12, top_k=1)
    logits = model(np.concatenate([prompts, new], 1), precision="float32")[:, 4:-1]
    assert (logits.max(-1) - np.take_along_axis(logits, new[..., None], -1)[..., 0]).max() < 0.1


def test_no_tokens_can_be_asked_for():
    assert generate(MODEL, [[1]], 0)[0].shape == (1, 0)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([[]], {}, "at least one token"),
        ([1, 2], {}, "pass \\[ids\\]"),
        ([[97]], {}, "outside the vocabulary"),
        ([[1]], {"eos_id": 97}, "EOS id 97"),
        ([[1]], {"top_p": 0}, "top_p"),
        ([[1]], {"max_new_tokens": -1}, "negative"),
        ([[1]], {"seed": 2**64}, "seed is"),
    ],
)
def test_bad_requests_are_refused(prompts, options, message):
    with pytest.raises(InputError, match=message):
        generate(MODEL, prompts, **options)


def test_nan_weights_give_an_error_and_not_tokens():
    broken = Decoder(MODEL.config, weights=MODEL.weights() | {"norm": jnp.full(48, jnp.nan)})
    with pytest.raises(InputError, match="not finite"):
        generate(broken, [[1]], 3)


@pytest.mark.optimized
def test_a_gpus_turns_of_several_tokens_give_the_same_tokens(monkeypatch):
    prompts = random_tokens(2, 19)
    free = generate(MODEL, prompts, 25, repetition_penalty=1.2)[0]  # It passes the context.
    cases = [{}, {"eos_id": [free[0, 2], free[1, 11]]}]
    expected = [generate(MODEL, prompts, 25, repetition_penalty=1.2, **x) for x in cases]
    assert expected[1][0].shape[1] <= 12
    monkeypatch.setitem(generation.TURNS, "cpu", generation.TURNS["gpu"])
    for case, wanted in zip(cases, expected, strict=True):
        np.testing.assert_equal(
            generate(MODEL, prompts, 25, repetition_penalty=1.2, **case), wanted
        )
    for size, widths in ((None, [1, 8, 8, 5, 1, 1, 1]), (10, [1, 10, 10, 1, 1, 1, 1])):
        sampler = Sampler(repetition_penalty=1.2)
        pieces = [x for x, _ in stream(MODEL, prompts, 25, sampler, chunk_size=size)]
        assert [x.shape[1] for x in pieces] == widths
        np.testing.assert_array_equal(np.concatenate(pieces, 1), free)
