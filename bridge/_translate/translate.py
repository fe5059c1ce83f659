"""`translate`: drafts the port, proves it, and only then writes it."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

import jax
import numpy as np
import torch
from torch import nn

from bridge._compare.sides.drawn import drawn_ids
from bridge._compare.sides.inputs import Inputs
from bridge._compare.sides.torch_side import Original, steady
from bridge._files.tensors import on_host
from bridge._match import file
from bridge._match.names import is_listed
from bridge._translate import folder
from bridge._translate.check import LONGEST, Check, load_port
from bridge._translate.draft import Draft
from bridge._translate.examples import LENGTHS, Example
from bridge._translate.graph import Refusal
from bridge._translate.pretrained import config_files, example_inputs, tokenizer_files
from bridge._translate.record.loan import Mode, parts_that_train
from bridge._translate.shapes.domain import LARGEST, Branch
from bridge._translate.shapes.replay import Shapes
from minillm_jax._base.errors import InputError, import_extra, log, require, some_of
from minillm_jax._base.user_code import failing_as
from minillm_jax._checkpoint.run_folder import RunFolder
from minillm_jax._checkpoint.sidecars import with_sidecars
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._io.destination import Destination
from minillm_jax._io.paths import PathLike, locate, require_place_for_a_run
from minillm_jax._io.staging import staged

LONG = 200
"""Operations in one function."""


def translate(
    module: nn.Module,
    inputs: Any = None,
    *,
    out: PathLike,
    tokenizer: PathLike | None = None,
    seed: int = 0,
    force: bool = False,
) -> Any:
    """Write the module's Flax port into the folder `out`, and return it, loaded and checked.

    `inputs` are an example: an array, a tuple of arrays or a dict of keywords. A model of
    transformers, or one that takes only ids, needs none. The port is in the module's mode, and in
    float32. `tokenizer` names the one to store with the weights, if it is not the module's own.

    Raises `InputError` for what has no translation, and `CheckFailed` if the port differs.
    """
    import_extra("ruff", "torch", "Translating")
    require(seed >= 0, "seed cannot be negative.")
    original, destination = Original(module), destination_for(out, force)
    require(original.dtype != torch.float64, "JAX would round float64 weights; use module.float().")
    require(original.weights, "The PyTorch module has no weights.")
    destination.require_free()
    require_place_for_a_run(destination.path / folder.WEIGHTS)
    module, is_training = original.module, original.module.training
    sidecars = tokenizer_files(module, tokenizer)
    with failing_as("The module's train() failed"):
        training = parts_that_train(module)
    with steady(module), original.in_float32():
        for part in module.modules():  # Its own eval() may change weights.
            part.training = False
        inputs = example_inputs(module, seed) if inputs is None else inputs
        drawn = inputs is None and drawn_ids(Original(module), np.random.default_rng(seed))
        draft, passed = proved(
            example := Example(module, drawn or Inputs.of(inputs), training), seed
        )
        mapping, text = draft.mapping(), draft.source.text
        port = load_port(text, Path(destination.path, folder.CODE).absolute(), mapping, module)
        with staged(destination) as target:
            target.mkdir(exist_ok=True)
            folder.write_code(target, text, draft.tables)
            (target / folder.MAPPING).write_text(file.to_toml(mapping), encoding="utf-8")
            snapshot = Snapshot.of(port := with_sidecars(port, sidecars))
            RunFolder(locate(target / folder.WEIGHTS)).write_snapshot(snapshot)
            _facts(module, example, mapping).save(target)
            for name, contents in config_files(module).items():
                (target / folder.WEIGHTS / name).write_bytes(contents)
    _tell(draft, passed, mapping)
    port.train() if is_training and not draft.graph.untrainable else port.eval()
    return port


def destination_for(out: PathLike, force: bool, reads: Sequence[PathLike] = ()) -> Destination:
    return Destination(locate(out), folder.TRANSLATION, force, reads)


def proved(example: Example, seed: int = 0) -> tuple[Draft, list[Shapes]]:
    """A draft that has passed, and the sizes at which it did."""
    for draft in _drafts(example):
        kept: set[Branch] = set()
        while draft.domain.holds_at(example.shapes, kept):
            (check := Check(draft, example, kept, seed)).run()
            if check.kept == kept and example.shapes in check.passed:
                return draft, check.passed
            kept = check.kept
            draft = Draft.of(example, draft.domain.traced, draft.mode, kept)
    raise InputError("The module takes another way each time that it is called.")


def _drafts(example: Example) -> Iterator[Draft]:
    """The best first. One that holds for every size, in short functions, ends the search."""
    flawed, errors = list[tuple[Any, Draft]](), list[InputError]()
    unusual = [*dict.fromkeys(map(example.unusual, LENGTHS))]
    for sizes, mode in itertools.product((unusual, [example.shapes]), get_args(Mode)):
        for shapes in sizes:
            try:
                draft = Draft.of(example, shapes, mode)
            except InputError as error:
                errors.append(error)
                break
            pins, is_long = draft.domain.restrictions, draft.longest_function > LONG
            if pins or is_long:
                flawed.append(((pins, draft.longest_function), draft))
            else:
                yield draft
            if not pins:
                break
    yield from (one for _, one in sorted(flawed, key=lambda one: one[0]))
    if errors:
        raise next((x for x in errors if isinstance(x, Refusal)), errors[-1])


def _facts(module: nn.Module, example: Example, mapping: file.Contents) -> folder.OriginalFacts:
    state = {k: x for k, x in Original(module).state.items() if k not in mapping.tied}
    left = mapping.unused + mapping.buffers
    rest = {
        k: on_host(x) for k, x in state.items() if not x.is_floating_point() or is_listed(k, left)
    }
    inputs = example.at(example.shapes)
    outputs = jax.tree.leaves(Original(example.as_the_port_is_called())(inputs))
    shapes = {name: tuple(x.shape) for name, x in state.items() if name not in rest}
    return folder.OriginalFacts(
        shapes, rest, inputs.arrays, folder.sample_of([*map(on_host, outputs)])
    )


def _tell(draft: Draft, passed: list[Shapes], mapping: file.Contents) -> None:
    sizes = "; ".join(", ".join(str(list(shape)) for shape in shapes) for shapes in passed)
    log.info(
        "Parity holds on its own weights and on random ones, at %s, with gradients at the first.",
        sizes,
    )
    log.info("The file checks its inputs: %s", " ".join(x for _, x in draft.graph.conditions))
    for guard in {x.place: x for x in draft.graph.nodes if x.op == "guard"}.values():
        level = logging.WARNING if guard in draft.domain.pinned else logging.INFO
        log.log(
            level, "The port holds only for some sizes, and refuses others: see %s.", guard.where
        )
    if where := draft.graph.untrainable:
        log.warning(
            "The port refuses to train, since in train() mode PyTorch does more in %s.", where
        )
    if mapping.unused:
        log.info("The port leaves out what these inputs never reach: %s.", some_of(mapping.unused))
    if long := [x for x in draft.windows if LONGEST < x + 3 < LARGEST]:
        log.info("No input was long enough to run past position %d.", min(long))
