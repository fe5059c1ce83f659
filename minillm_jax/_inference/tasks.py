"""lm-evaluation-harness's tasks: loaded once, and scored on any model."""

import contextlib
import os
import random
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from flax import nnx

from minillm_jax._base.errors import (
    InputError,
    cause_of,
    import_extra,
    require,
    require_known,
    some_of,
)
from minillm_jax._base.types import Precision
from minillm_jax._inference.tokenizer import Tokenizer
from minillm_jax._io.paths import PathLike

Scores = dict[str, dict[str, float]]
SEED, FEWSHOT_SEED = 0, 1234  # The harness's own.
RESAMPLINGS = 1000  # For the standard error of a metric that is no mean.


def evaluate_tasks(
    model: nnx.Module,
    tasks: PathLike | Sequence[PathLike],
    *,
    limit: int | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    system: str | None = None,
    tokenizer: Tokenizer | None = None,
    precision: Precision | None = None,
    context_len: int | None = None,
) -> Scores:
    """Score a model with lm-evaluation-harness. Returns each task's metrics by their names.

    Args:
        model: Any NNX module from ids to logits.
        tasks: Names of the harness's tasks or groups, YAML files of your own, or folders of those.
        limit: Score only the first so many examples of each task.
        num_fewshot: Solved examples to put before each. By default as the task says.
        chat: Put the tasks to the model through its chat template.
        system: An instruction to put first.
        tokenizer: By default the model's own.
        precision: The precision of the forward pass.
        context_len: The most tokens to read at once. By default the model's context.
    """
    loaded = Tasks(tasks, limit, num_fewshot, chat, system)
    return loaded.score(
        harness_model(model, tokenizer, precision=precision, context_len=context_len)
    )


def harness_model(
    model: nnx.Module,
    tokenizer: Tokenizer | None = None,
    *,
    precision: Precision | None = None,
    context_len: int | None = None,
) -> Any:
    """The model as an `lm_eval.api.model.LM`, for the harness's own `simple_evaluate`."""
    _harness("api.model")
    from minillm_jax._inference.harness import HarnessModel

    return HarnessModel(model, tokenizer or Tokenizer(model), precision, context_len)


class Tasks:
    def __init__(
        self,
        names: PathLike | Sequence[PathLike],
        limit: int | None = None,
        num_fewshot: int | None = None,
        chat: bool = False,
        system: str | None = None,
    ) -> None:
        given = [names] if isinstance(names, str | os.PathLike) else names
        require(given, "Name at least one task.")
        require(limit is None or limit > 0, f"limit is {limit}; give 1 or more.")
        require((num_fewshot or 0) >= 0, f"num_fewshot is {num_fewshot}; give 0 or more.")
        with _as_in_the_harness():
            self._loaded = _load(list(dict.fromkeys(map(str, given))))
        for name, task in self._loaded["tasks"].items():
            require(
                not getattr(task, "UNSAFE_CODE", False),
                f"The task {name} runs the code that a model writes. For that, give "
                "minillm_jax.harness_model to the harness's simple_evaluate, in a sandbox.",
            )
            own = task.get_config("num_fewshot")  # A task that says 0 takes no examples.
            task.set_config(
                "num_fewshot", (own or 0) if own == 0 or num_fewshot is None else num_fewshot
            )
        self._options = {"limit": limit, "apply_chat_template": chat, "system_instruction": system}

    def score(self, harnessed: Any) -> Scores:
        for task in self._loaded["tasks"].values():
            task.set_fewshot_seed(FEWSHOT_SEED)
        with _as_in_the_harness():
            found = _harness("evaluator").evaluate(
                lm=harnessed,
                task_dict=self._loaded,
                bootstrap_iters=RESAMPLINGS,
                log_samples=False,
                fewshot_as_multiturn=True,
                **self._options,
            )
        scores = {
            task: {
                name.removesuffix(",none"): float(value)
                for name, value in metrics.items()
                if "," in name and not isinstance(value, str)
            }
            for task, metrics in found["results"].items()
        }
        return {task: metrics for task, metrics in scores.items() if metrics}


def as_metrics(scores: Scores) -> dict[str, float]:
    """Under the names that they have in a run's log, without their standard errors."""
    each = ((task, *metric) for task, metrics in scores.items() for metric in metrics.items())
    return {f"eval/{task}/{name}": value for task, name, value in each if "_stderr" not in name}


def _load(names: list[str]) -> Any:
    paths = {name: Path(name).expanduser() for name in names}
    paths = {name: x for name, x in paths.items() if "/" in name or x.suffix in (".yaml", ".yml")}
    for name, path in paths.items():
        require(path.exists(), f"There is no task at {name}; check the path.")
    try:
        return _from_the_harness(
            built_in=[name for name in names if name not in paths],
            folders=[path for path in paths.values() if path.is_dir()],
            files=[path for path in paths.values() if not path.is_dir()],
        )
    except InputError:
        raise
    except Exception as error:  # A task's file, its code and its data set can raise anything.
        cause = f"{type(error).__name__}: {cause_of(error)[:400]}"
        raise InputError(f"The tasks {', '.join(names)} cannot be loaded ({cause}).") from error


def _from_the_harness(built_in: list[str], folders: list[Path], files: list[Path]) -> Any:
    groups = {file: group for file in files if (group := _group_in(file))}
    beside = [file.parent for file in groups]  # The harness finds a group only by its name.
    manager = _harness("tasks").TaskManager(
        include_path=folders + beside,
        include_defaults=bool(built_in or beside),  # Listing the harness's own takes seconds.
    )
    for name in built_in:
        require(
            name in manager.all_tasks or not Path(name).is_dir(),
            f"The harness has no task {name}; for the folder, write {name}/.",
        )
    require_known(built_in, manager.all_tasks, "The harness", "task")
    outermost, tasks = _groups_and_tasks_in(folders)
    named = [*outermost, *built_in, *(groups.get(file, str(file)) for file in files)]
    found = manager.load(list(dict.fromkeys(named)))
    rest = manager.load([name for name in tasks if name not in found["tasks"]])
    return found | {"tasks": found["tasks"] | rest["tasks"]}


def _groups_and_tasks_in(folders: list[Path]) -> tuple[list[str], list[str]]:
    """The groups that no other group holds, and every task."""
    inside = _harness("tasks").TaskManager(include_path=folders, include_defaults=False)
    require(
        inside.all_subtasks or not folders, f"There is no task in {some_of([*map(str, folders)])}."
    )
    members = [x for name in inside.all_groups for x in inside.task_index[name].cfg["task"]]
    return [name for name in inside.all_groups if name not in members], inside.all_subtasks


def _group_in(file: Path) -> str | None:
    stated = _harness("tasks._yaml_loader").load_yaml(file, resolve_func=False)
    return stated.get("group") if isinstance(stated.get("task"), list) else None


@contextlib.contextmanager
def _as_in_the_harness() -> Iterator[None]:
    """With its seeds, and then the caller's again. It must not print among results, or fork JAX."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(SEED)
    np.random.seed(FEWSHOT_SEED)
    try:
        with (
            contextlib.redirect_stdout(sys.stderr),
            mock.patch.dict(os.environ, DISABLE_MULTIPROC="1"),
        ):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def _harness(module: str) -> Any:
    return import_extra(f"lm_eval.{module}", "eval", "Scoring tasks")
