"""`minillm translate`: how many models it ports, how soon, and how fast a port trains."""

import collections
import functools
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import warnings
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from scripts import outside
from scripts.benchmarks import training
from scripts.benchmarks.commands import minillm
from scripts.benchmarks.race import alone, race, table

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
REAL = (
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "google/vit-base-patch16-224",
    "microsoft/resnet-50",
    "openai/whisper-tiny",
)
SHAPES = ((5, 45), (1, 100))
"""At which each port is judged. The translator was given (2, 24)."""
SECONDS, CLOSE = 180, 1e-4


def families() -> None:
    """`TORCHAX` may name a checkout of torchax, in place of its release."""
    from scripts.tiny_models import kinds

    peer = os.environ.get("TORCHAX") or outside.packages("torchax")
    os.environ["XLA_FLAGS"] = "--xla_backend_optimization_level=0"  # Nothing is timed here.
    if version("jaxlib").startswith("0.10."):  # Its older emitters compile in half the time.
        os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
    starter = multiprocessing.get_context("forkserver")
    starter.set_forkserver_preload(
        ["bridge._translate.translate", "transformers.modeling_utils", "torch._dynamo"]
    )

    def judged(contender: Callable[..., Any], kind: str) -> tuple[str, str]:
        ours, theirs = starter.Pipe()
        starter.Process(target=_judge, args=(theirs, contender, kind)).start()
        theirs.close()
        try:
            outcome = ours.recv()
        except EOFError:
            outcome = "failed", f"no answer in {SECONDS} s"
        print(kind, *outcome, file=sys.stderr, flush=True)
        return outcome

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        ours = dict(zip(kinds(), pool.map(functools.partial(judged, _ours), kinds()), strict=True))
        built = [kind for kind, (verdict, _) in ours.items() if verdict != "not built"]
        theirs = [*pool.map(functools.partial(judged, functools.partial(_torchax, peer)), built)]
    verdicts = ("right", "refused", "wrong", "failed")
    rows = []
    for name, outcomes in (("`translate`", ours.values()), ("torchax", theirs)):
        counts = collections.Counter(verdict for verdict, _ in outcomes)
        rows.append(
            [
                name,
                f"{counts['right']} ({counts['right'] / len(built):.1%})",
                *(str(counts[x]) for x in verdicts[1:]),
            ]
        )
    table(
        f"{len(built)} of transformers' {len(ours)} causal classes could be built small",
        ["", *verdicts],
        rows,
    )
    for verdict in verdicts[1:]:
        if names := [kind for kind in built if ours[kind][0] == verdict]:
            print(f"\n{verdict.capitalize()} by `translate`: {', '.join(names)}.")


def _judge(pipe: Any, contender: Callable[..., Any], kind: str) -> None:
    import torch

    from minillm_jax import CheckFailed, InputError
    from scripts.tiny_models import VOCAB, tiny

    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    torch.set_num_threads(1)
    signal.alarm(SECONDS)
    try:
        module = tiny(kind)
    except Exception as error:
        pipe.send(("not built", str(error)[:200]))
        return
    try:
        with tempfile.TemporaryDirectory() as folder:
            port, errors = contender(module, torch.randint(VOCAB, (2, 24)), folder), []
            for ids in (torch.randint(VOCAB, shape) for shape in SHAPES):
                expected = module(ids, use_cache=False).logits.detach().numpy()
                errors.append(
                    np.linalg.norm(port(ids.numpy()) - expected) / np.linalg.norm(expected)
                )
        pipe.send(("right" if np.max(errors) < CLOSE else "wrong", f"{np.max(errors):.1e}"))
    except Exception as error:
        # The file's own check of its inputs raises a ValueError.
        is_refusal = isinstance(error, InputError | CheckFailed) or (
            type(error) is ValueError
            and contender is _ours
            and str(error).startswith(("Axis", "At these"))
        )
        pipe.send(("refused" if is_refusal else "failed", " ".join(str(error).split())[:300]))


def _ours(module: Any, ids: Any, folder: str) -> Callable[[np.ndarray], Any]:
    from flax import nnx

    import bridge

    return functools.partial(
        nnx.jit(lambda model, x: model(x)), bridge.translate(module, ids, out=f"{folder}/port")
    )


def _torchax(path: str, module: Any, *_: Any) -> Callable[[np.ndarray], Any]:
    sys.path.insert(0, path)
    import jax
    import torch
    import torchax

    class Logits(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = module

        def forward(self, ids: Any) -> Any:
            return self.model(ids, use_cache=False).logits

    def call(ids: np.ndarray) -> Any:
        state, function = torchax.extract_jax(Logits())
        return jax.jit(function)(state, (jax.numpy.asarray(ids),))

    if any("experts" in name for name, _ in module.named_modules()):
        module.set_experts_implementation("batched_mm")  # It has no grouped product.
    return call


def real() -> None:
    rows = []
    for name in REAL:
        alone(_download, name)
        with tempfile.TemporaryDirectory() as folder:
            cost = minillm("translate", name, "--out", f"{folder}/port")
            lines = len(Path(folder, "port/model.py").read_text(encoding="utf-8").splitlines())
        rows.append([name, str(lines), f"{cost.seconds:.0f} s", f"{cost.peak_bytes / 1e9:.1f} GB"])
    table(
        "`minillm translate`, the check included", ["model", "lines", "time", "peak memory"], rows
    )


def _download(name: str) -> None:
    from bridge._translate.pretrained import open_module

    open_module(name)


def speed(rounds: int) -> None:
    work = training.Work("smollm2-135m", 2, 512, "float32", steps=3)
    with tempfile.TemporaryDirectory() as folder:
        minillm("translate", SMOLLM2, "--out", port := f"{folder}/port")
        own = {"init": f"{port}/weights", "module": f"{port}/model.py:build"}
        contenders = {
            "translated": functools.partial(training.loop, work, **own),
            "the stock decoder": functools.partial(training.loop, work, init=SMOLLM2),
        }
        results = race(contenders, work.tokens, rounds)
    stock = np.median(results["the stock decoder"].rates)
    rows = [
        [
            name,
            f"{np.median(x.rates):.0f}",
            f"{np.median(x.rates) / stock:.2f}x",
            f"{x.peak_bytes / 1e9:.1f} GB",
        ]
        for name, x in results.items()
    ]
    table(f"Training {work}", ["", "tokens/s", "against the stock decoder", "peak memory"], rows)
