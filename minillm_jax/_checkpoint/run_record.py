"""`run.json`: what a run says of itself."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from minillm_jax._base.errors import require
from minillm_jax._base.versions import versions
from minillm_jax._model.config import ModelConfig

FORMAT_VERSION = 6


@dataclass(frozen=True, kw_only=True)
class Branch:
    """Where a run left the one that it was branched from, and what had been read by then."""

    step: int = 0
    place: int = 0
    """The sequences that had been read of the same mix, in the same order."""
    read: dict[str, tuple[int, int]] = dataclasses.field(default_factory=dict)
    """By a source's fingerprint, the number of its shuffle and the turns it had in other mixes."""
    batches: dict[int, tuple[int, int]] = dataclasses.field(default_factory=dict)
    """The batch size and length of the runs before it, by the step that each reached."""


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    format_version: int = FORMAT_VERSION
    """The format that it was read in."""
    model: ModelConfig | None
    """None for a module that has no config."""
    module: str | None = None
    """In words, how the module differs from the stock decoder. None if it is that."""
    loss_fn: str | None = None
    """The name of the caller's loss. None for cross-entropy."""
    optimizer: str | None = None
    """In words, the kind of optimizer that the caller gave. None for ours."""
    settings: dict[str, Any] | None = None
    """None for a model that came without optimizer state."""
    data: str | None = None
    """The fingerprint of the tokens trained on. None until training has begun here."""
    shuffle: Literal[1, 2] = 1
    """Which order of the data the run began with."""
    id: str | None = None
    """By which a tracker knows the run again after a resume."""
    structure: dict[str, str] | None = None
    """The classes and settings of a changed module's parts."""
    factory_config: ModelConfig | None = None
    """The config that the module's factory was given, if it made another of it."""
    init: str | None = None
    """Where `--init` was found, whatever the working folder."""
    branch: Branch | None = None
    first_val_loss: pydantic.FiniteFloat | None = None
    """The validation loss of the weights that a fine-tune began with."""
    has_saved: bool | None = None
    """None before format 5."""
    files: list[str] = dataclasses.field(default_factory=list)
    """The tokenizer's files that we wrote beside it."""
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    """The versions of minillm-jax and of the libraries under it that last wrote the run."""
    earlier_versions: dict[int, dict[str, str]] = dataclasses.field(default_factory=dict)
    """Other versions that trained it, by the step that they reached."""

    def __post_init__(self) -> None:
        require(self.model or self.module, "model is missing")


def with_earlier_versions(record: RunRecord, before: RunRecord | None, done: int) -> RunRecord:
    """Notes the versions that took the first `done` steps, if they are not today's."""
    earlier = dict(before.earlier_versions) if before else {}
    if before and before.versions not in ({}, versions()):
        earlier.setdefault(done, before.versions)
    return dataclasses.replace(record, earlier_versions=earlier)
