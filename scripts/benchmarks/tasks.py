"""`minillm eval --tasks` against the harness's own backend, from a new process to the scores.

The tasks have the shapes of well-known ones, and are cut from Python's own manual.
"""

import json
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

from minillm_jax._base.errors import CheckFailed
from scripts.benchmarks import peers
from scripts.benchmarks.commands import SMOLLM2
from scripts.benchmarks.race import alone, table

WORDS = " ".join(topics[name] for name in sorted(topics)).split()
CONTEXT = 2048
CHOICE: dict[str, Any] = {
    "output_type": "multiple_choice",
    "doc_to_choice": "choices",
    "doc_to_target": "gold",
}
CHOICE |= {"metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}]}
TASKS: dict[str, tuple[int, int, int, tuple[int, ...], dict[str, Any]]] = {
    "4 endings, as in HellaSwag": (150, 35, 20, (8, 32), CHOICE),
    "4 short answers after 5 examples, as in ARC": (
        *(40, 20, 4, (1, 8)),
        CHOICE | {"num_fewshot": 5},
    ),
    "whole texts, as in WikiText": (
        *(10, 2500, 1, (1, 4)),
        {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "question"}
        | {"metric_list": [{"metric": "bits_per_byte"}]},
    ),
    "up to 64 new tokens": (
        *(128, 40, 8, (32, 128)),
        {"output_type": "generate_until", "doc_to_target": "{{choices[0]}}"}
        | {"generation_kwargs": {"until": ["\n\n"], "max_gen_toks": 64, "do_sample": False}}
        | {"metric_list": [{"metric": "chrf"}]},
    ),
}
"""The examples, the usual words of a question and a choice, the peer's batch sizes, the rest."""


def write_task(folder: Path, count: int, question: int, choice: int, own: dict[str, Any]) -> str:
    def words(start: int, usual: int, number: int) -> str:
        return " ".join(WORDS[start:][: max(usual * (4 + number % 9) // 8, 1)])

    rows = [
        {"question": words(n * (question + 50), question, n), "gold": n % 4}
        | {"choices": [words(9000 + 97 * n + 31 * at, choice, n + at) for at in range(4)]}
        for n in range(count)
    ]
    (data := folder / "rows.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    task: dict[str, Any] = {"task": "task", "dataset_path": "json", "doc_to_text": "question"}
    task |= {"test_split": "test", "fewshot_split": "test"}
    task |= {"dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder)}}
    (file := folder / "task.yaml").write_text(json.dumps(task | own))
    return str(file)


def ours(task: str, cache: str) -> tuple[float, dict[str, float]]:
    start = time.perf_counter()
    import jax

    import bridge
    from minillm_jax import evaluate_tasks

    jax.config.update("jax_compilation_cache_dir", cache)
    scores = evaluate_tasks(bridge.load(SMOLLM2), task, context_len=CONTEXT)["task"]
    return time.perf_counter() - start, scores


def theirs(task: str, batch_size: int) -> tuple[float, dict[str, float]]:
    start = time.perf_counter()
    peers.tune()
    from lm_eval.models.huggingface import HFLM

    from minillm_jax._inference.tasks import Tasks

    options = {"dtype": "float32", "device": peers.device(), "max_length": CONTEXT}
    scores = Tasks(task).score(HFLM(SMOLLM2, batch_size=batch_size, **options))["task"]
    return time.perf_counter() - start, scores


def compare() -> None:
    rows = []
    for name, (count, question, choice, batch_sizes, own) in TASKS.items():
        with tempfile.TemporaryDirectory() as folder:
            task = write_task(Path(folder), count, question, choice, own)
            (cold, found), (warm, _) = (alone(ours, task, f"{folder}/cache") for _ in range(2))
            peer = {size: alone(theirs, task, size) for size in batch_sizes}
        size = min(peer, key=lambda size: peer[size][0])
        seconds, expected = peer[size]
        error = max(abs(found[x] - value) for x, value in expected.items() if "stderr" not in x)
        if error > 1e-4:
            raise CheckFailed(f"The scores of {name} differ: {found}, and {expected}.")
        rows.append(
            [
                *(f"{name} ({count})", f"{cold:.0f} s", f"{warm:.0f} s"),
                *(f"{seconds:.0f} s (batches of {size})", f"{seconds / cold:.2f}x", f"{error:.0e}"),
            ]
        )
    header = ["task (examples)", "minillm-jax", "compiled before", "the `hf` backend", "our ratio"]
    table("Scoring SmolLM2-135M in float32", [*header, "scores differ by"], rows)
