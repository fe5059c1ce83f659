"""lm-evaluation-harness on our models, against its own backend for transformers."""

import json
import random
from pathlib import Path

import jax
import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import Decoder, InputError, Tokenizer, evaluate_tasks, harness_model, score
from minillm_jax._inference import likelihood
from minillm_jax._inference.likelihood import Likelihoods, Query
from minillm_jax.losses import log_probs
from tests.data.words import CHATML, answer, save_byte_tokenizer, user
from tests.research.tasks import KINDS, write_tasks
from tests.support import (
    TINY,
    assert_same_bits,
    config,
    metrics,
    random_tokens,
    sharp_model,
    stored_state,
)

lm_eval = pytest.importorskip("lm_eval")


def saved(**changes):
    save_byte_tokenizer(bos="<s>", chat_template=CHATML)
    write_tasks()
    bridge.save(sharp_model(config(vocab_size=260, **changes)), "model", tokenizer="bytes")
    return bridge.load("model")


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_every_request_gets_the_answer_of_the_harnesss_own_backend(chat):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    model = saved(**{"n_experts": 4, "windows": (40,)} if chat else {})
    manager = TaskManager(include_path="tasks", include_defaults=False)
    options = {"apply_chat_template": chat, "num_fewshot": 2 * chat, "bootstrap_iters": 0}
    theirs, ours = (
        lm_eval.simple_evaluate(backend, tasks=list(KINDS), task_manager=manager, **options)
        for backend in (HFLM("model", dtype="float32", device="cpu"), harness_model(model))
    )
    for name in KINDS:
        found, expected = ([x["resps"] for x in one["samples"][name]] for one in (ours, theirs))
        if name == "free":
            assert found == expected and len(set(map(str, found))) > 1
        else:
            np.testing.assert_allclose(np.array(found, float), np.array(expected, float), rtol=1e-5)
    state = random.getstate()
    scores = evaluate_tasks(model, "./tasks", chat=chat, num_fewshot=2 * chat)
    assert random.getstate() == state and scores.keys() == KINDS.keys()
    for name, own in KINDS.items():
        for metric in (x["metric"] for x in own["metric_list"]):
            expected = theirs["results"][name][f"{metric},none"]
            assert scores[name][metric] == pytest.approx(expected, rel=1e-3)


class SeesItsLength(nnx.Module):
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, tokens):
        return self.inner(tokens) * (1 + tokens.shape[1] / 100)


class Doubled(Decoder):
    def unembed(self, hidden):
        return 2 * super().unembed(hidden)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["stock", "changed", "minds padding"])
def test_shared_beginnings_and_padding_change_no_score(kind):
    model = sharp_model(config(windows=(5, 0), context_len=450, n_layers=2))
    if kind != "stock":
        model = (
            SeesItsLength(model)
            if "pad" in kind
            else Doubled(model.config, weights=model.weights())
        )
    [row], [other] = random_tokens(1, 451).tolist(), random_tokens(1, 9, seed=1).tolist()
    sequences = [row[:12], row[:7] + other[:5], row[:12], row[:7], other[:7], [*row[:11], 3], row]
    found = Likelihoods(model, None, None)([Query(ids, 3) for ids in sequences])
    for ids, (chances, is_greedy) in zip(map(np.array, sequences), found, strict=True):
        logits = model(ids[None, :-1])
        np.testing.assert_allclose(chances, log_probs(logits, ids[None, 1:])[0, -3:], atol=2e-5)
        assert is_greedy.tolist() == (logits.argmax(-1)[0] == ids[1:])[-3:].tolist()


@pytest.mark.optimized
@pytest.mark.parametrize("vocab", [7, 256, 1000])
def test_scores_taken_in_blocks_are_the_plain_ones(vocab):
    logits = np.random.default_rng(0).normal(-200, 30, (2, 6, vocab)).astype(np.float32)
    logits[0, :2, [1, -1]] = 90  # Of two that tie, only the first is the likeliest.
    logits[0, 2:4, :-1] = -np.inf
    logits[0, 4, -2] = np.nan
    targets = np.stack([[1, vocab - 1, vocab - 1, 0, 0, vocab], logits[1].argmax(-1)])
    found, is_greedy = jax.jit(likelihood._of_logits)(logits, targets)
    np.testing.assert_allclose(found, log_probs(logits, targets), atol=1e-6, rtol=1e-6)
    assert np.isnan(found[0, 4:]).all() and found[0, 3] == -np.inf
    assert is_greedy.tolist() == (logits.argmax(-1) == targets).tolist()


def test_score_compiles_nothing_for_a_length_near_one_that_it_has_seen():
    model, programs = sharp_model(), (likelihood._hidden, likelihood._of_places)
    score(model, range(20))
    before = [x._cache_size() for x in programs]
    assert [len(score(model, range(n)).log_probs) for n in (18, 25, 33)] == [17, 24, 32]
    assert [x._cache_size() for x in programs] == before


@pytest.mark.slow
def test_a_run_logs_what_eval_prints_and_trains_as_it_would_without(corpus, minillm):
    write_tasks()
    line = f"train --data corpus.txt {TINY} --context-len 64 --steps 4 --eval-every 2"
    minillm(f"{line} --out run --eval-tasks tasks/rolling.yaml --eval-limit 3")
    minillm(f"{line} --out plain")
    assert_same_bits(stored_state("run"), stored_state("plain"))
    found = json.loads(minillm("eval run --tasks tasks/rolling.yaml --limit 3 --json").out)
    first, last = metrics("run", "eval/rolling/bits_per_byte")
    assert first != last == pytest.approx(found["rolling"]["bits_per_byte"], rel=1e-6)
    assert "choice/acc_norm  0." in minillm("eval run --tasks tasks/choice.yaml").out
    table = minillm("compare run plain --tasks tasks/rolling.yaml --limit 3").out
    assert table.splitlines()[-1].split()[1:] == [f"{last:.4f}"] * 2

    group = {"group": "both", "task": ["choice", "last word"]}
    group["aggregate_metric_list"] = [{"metric": "acc"}]
    Path("tasks/both.yaml").write_text(json.dumps(group))
    Path("tasks/free.yaml").unlink()
    found = json.loads(minillm("eval run --tasks tasks/ --limit 3 --json").out)
    assert found.keys() == {"both", "choice", "last word", "rolling"}
    mean = (found["choice"]["acc"] + found["last word"]["acc"]) / 2
    assert found["both"]["acc"] == pytest.approx(mean)
    alone = json.loads(minillm("eval run --tasks tasks/both.yaml --limit 3 --json").out)
    assert alone["both"] == found["both"]

    # A task's file can run code, so someone else's run must not name one.
    record = (
        Path("plain/run.json").read_text().replace('"eval_tasks": []', '"eval_tasks": ["x.yaml"]')
    )
    Path("plain/run.json").write_text(record)
    assert "--eval-tasks x.yaml was never given" in minillm("train --out plain --steps 5").err
    assert "never given" not in minillm("train --out run --steps 5").err

    Path("broken.yaml").write_text(
        "task: broken\ndataset_path: json\ndataset_kwargs: {data_files: no}"
    )
    for flags, cause in {
        "--tasks missing.yaml": "no task at missing.yaml",
        "--tasks broken.yaml": "cannot be loaded",
        "--tasks tasks/choice.yaml --chat": "no chat template",
        "--tasks tasks/choice.yaml --data corpus.txt": "or --tasks",
        "--data corpus.txt --limit 3": "--limit needs --tasks",
    }.items():
        assert cause in minillm(f"eval run {flags}", code=2).err


def test_the_public_tokenizer_is_transformers():
    transformers = pytest.importorskip("transformers")
    ours, theirs = Tokenizer(saved()), transformers.AutoTokenizer.from_pretrained("model")
    assert ours.encode("héllo") == theirs.encode("héllo") == Tokenizer("bytes").encode("héllo")
    assert ours.decode(ours.encode("héllo")) == "héllo" and ours.stop_ids == [256, 258]
    turns = [user("Hi"), answer("Well, ")]
    for option in ("add_generation_prompt", "continue_final_message"):
        expected = theirs.apply_chat_template(turns, tokenize=False, **{option: True})
        assert ours.apply_chat_template(turns, **{option: True}) == expected
    with pytest.raises(InputError, match="no tokenizer"):
        Tokenizer(sharp_model())
