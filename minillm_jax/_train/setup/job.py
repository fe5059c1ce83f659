"""Settles everything about a run: from the settings, the caller's code and what the run stored."""

import dataclasses
import functools
import secrets
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax

from minillm_jax import losses
from minillm_jax._base.errors import require
from minillm_jax._base.types import Shape
from minillm_jax._checkpoint.run_folder import RECORD, WEIGHTS, RunFolder
from minillm_jax._checkpoint.run_record import RunRecord
from minillm_jax._checkpoint.snapshot import AnySnapshot, Snapshot
from minillm_jax._data.batches.shuffle import SHUFFLE_VERSION
from minillm_jax._io.paths import exists, locate
from minillm_jax._model.structure import arguments_of, structure_of
from minillm_jax._ops.execution import Execution
from minillm_jax._train.methods.dpo import dpo_loss, with_reference
from minillm_jax._train.methods.lora import with_lora
from minillm_jax._train.methods.rows import through_trained_rows, with_trained_rows
from minillm_jax._train.objective import Objective, default_loss
from minillm_jax._train.optim.matrices import hidden_matrices
from minillm_jax._train.optim.optimizers import UNUSED_SETTINGS, Optimizer, OptimizerChoice, kind_of
from minillm_jax._train.own_batches import OwnBatches
from minillm_jax._train.settings.architecture import as_settings
from minillm_jax._train.settings.config import TrainConfig
from minillm_jax._train.settings.recipe import choose_recipe
from minillm_jax._train.setup.branch import OF_THE_TOKENS, OR_INIT, Origin
from minillm_jax._train.setup.choose_model import choose_model
from minillm_jax._train.setup.compiler_options import compiler_options
from minillm_jax._train.setup.resume import ELSEWHERE, STORED, require_same_parts, with_remembered
from minillm_jax._train.setup.special_tokens import with_special_tokens
from minillm_jax._train.setup.trusted import only_trusted
from minillm_jax._train.step import Step
from minillm_jax._train.trainee import Trainee


@dataclass(frozen=True, eq=False, kw_only=True)
class Job:
    """A run to be trained. The fields are what it is given, and the properties follow from them."""

    settings: Mapping[str, Any]
    """The settings that are given now, remembered by the run, or told by the model or the data."""
    base: Trainee
    """The model before LoRA or DPO adds to it."""
    given: Mapping[str, Any] = field(default_factory=dict)
    own_loss: losses.LossFn | None = None
    own_optimizer: OptimizerChoice = None
    own_batches: OwnBatches | None = None
    before: RunRecord | None = None
    """The record of the run to resume."""
    held: frozenset[str] = frozenset()
    """The names of the arrays in the checkpoint to resume from."""
    origin: Origin | None = None
    """What a branch starts from, until it has a checkpoint of its own. `before` is that run's."""

    @functools.cached_property
    def config(self) -> TrainConfig:
        values = dict(self.settings)
        if "lora_rank" in values:
            values.setdefault("lora_alpha", 2.0 * values["lora_rank"])
        if self.origin:
            values = self.origin.with_schedule(values, self.given)
        is_scaled_already = {"scale_schedule": False} if self.before and self.before.data else {}
        preset = None if self.before else values.get("preset")  # A stored run has its recipe.
        steps, recipe = choose_recipe(values | is_scaled_already, preset)
        return TrainConfig.of(values | vars(recipe) | {"steps": steps})

    @functools.cached_property
    def model(self) -> Trainee:
        method, model = self.config.method, self.base
        if method.lora_rank and method.lora_alpha:
            lora = method.lora_rank, method.lora_alpha, method.lora_targets
            model = with_lora(model, *lora, self.config.run.seed, self.seq_len, self.held)
            model = with_trained_rows(model, method.trained_token_ids or (), self.seq_len)
        else:
            require(not (method.lora_alpha or method.lora_targets), "LoRA needs --lora-rank.")
            require(not method.trained_token_ids, "trained_token_ids needs --lora-rank.")
        if not method.dpo_beta:
            return model
        require(not self.given.get("dropout"), "DPO trains without dropout; leave out --dropout.")
        return with_reference(model, model.frozen(method.freeze))

    @functools.cached_property
    def frozen(self) -> frozenset[str]:
        return self.model.frozen(self.config.method.freeze)

    @functools.cached_property
    def loss_fn(self) -> losses.LossFn:
        if beta := self.config.method.dpo_beta:
            own = self.loss_name
            require(not own, f"The run has its own loss, {own}, so it cannot train with DPO.")
            return dpo_loss(beta)
        function = self.own_loss or default_loss(self.base.module)
        return through_trained_rows(function) if self.config.method.trained_token_ids else function

    @functools.cached_property
    def optimizer(self) -> Optimizer:
        recipe = self.config.recipe
        matrices = self._muons_matrices() if recipe.optimizer == "muon" else {}
        return Optimizer.of(self.own_optimizer, recipe, matrices)

    def step(self, execution: Execution) -> Step:
        objective = Objective(self.model.skeleton, execution, self.loss_fn, self.frozen)
        options = compiler_options(execution, self.config.device, self.model.decoder_config)
        return Step(objective, self.optimizer, self.config.run.seed, options)

    @functools.cached_property
    def record(self) -> RunRecord:
        """What the run stores, but for the placement and the data's fingerprint."""
        before, model, kind = self.before, self.model, kind_of(self.own_optimizer)
        resumed = None if self.origin else before
        return RunRecord(
            model=model.config,
            module=model.differs,
            loss_fn=self.loss_name,
            optimizer=kind,
            settings=self._settings_to_store(kind or self.config.recipe.optimizer),
            shuffle=self.shuffle_version,
            id=(resumed and resumed.id) or secrets.token_hex(8),
            factory_config=model.factory_config or (before.factory_config if before else None),
            structure=structure_of(model.module) if model.differs else None,
            init=before.init if before else _found_at(self.config.model.init),
            first_val_loss=resumed.first_val_loss if resumed else None,
            has_saved=resumed is not None,
        )

    def with_settings(self, settings: Mapping[str, Any]) -> "Job":
        """Adds those that only the data can tell: a length in epochs, and DPO's defaults."""
        return dataclasses.replace(self, settings={**self.settings, **settings})

    def check(self) -> None:
        """Refuses what cannot be trained, or cannot continue the stored run."""
        if self.before:
            allows_changes = "changed-code" in self.config.run.allow
            remedy = OR_INIT if self.origin else ELSEWHERE
            require_same_parts(self.before, self.record, self.model.module, allows_changes, remedy)
        _ = self.loss_fn, self.frozen, self.optimizer  # Each raises for its own settings.

    @property
    def steps(self) -> int:
        assert self.config.run.steps
        return self.config.run.steps

    @property
    def seq_len(self) -> int:
        assert self.config.batch.seq_len
        return self.config.batch.seq_len

    @property
    def batch_shape(self) -> tuple[int, int]:
        return self.config.batch.batch_size, self.seq_len

    @property
    def trained_on(self) -> str | None:
        """The fingerprint of the data of a run under way, or of a branch that keeps its data."""
        has_new_data = self.origin and (self.own_batches or self.given.keys() & OF_THE_TOKENS)
        return self.before.data if self.before and not has_new_data else None

    @property
    def shuffle_version(self) -> Any:
        return self.before.shuffle if self.before and self.before.data else SHUFFLE_VERSION

    @property
    def loss_name(self) -> str | None:
        """The name of the caller's loss. None for one of ours."""
        function = self.own_loss or default_loss(self.base.module)
        if function is losses.cross_entropy:
            return None
        arguments = arguments_of(function)
        while isinstance(function, functools.partial):
            function = function.func
        return getattr(function, "__name__", type(function).__name__) + arguments

    @property
    def is_stock(self) -> bool:
        """Whether the module and the loss are both ours, unchanged."""
        return not (self.loss_name or self.model.differs or self.model.wrapped)

    def validates_at(self, step: int) -> bool:
        every = self.config.checkpoint.eval_every
        return every > 0 and (step % every == 0 or step == self.steps)

    def saves_at(self, step: int) -> bool:
        checkpoint = self.config.checkpoint
        if step == 0:
            return self.config.monitoring.learning_dynamics or checkpoint.keeps(0)
        return step % checkpoint.save_every == 0 or step == self.steps or checkpoint.keeps(step)

    def _muons_matrices(self) -> dict[str, Shape]:
        """A run under way keeps the groups that it has."""
        trainable = {n: x for n, x in self.model.skeleton.weights.items() if n not in self.frozen}
        matrices = hidden_matrices(self.model.trained, trainable, self.seq_len)
        if had := [name for name in trainable if f"momentum.{name}" in self.held]:
            matrices = {name: matrices.get(name, trainable[name].shape) for name in had}
        require(
            matrices, "No hidden matrix learns, so Muon has nothing to do; give --optimizer adamw."
        )
        return matrices

    def _settings_to_store(self, optimizer: str) -> dict[str, Any]:
        """All that `--out` alone needs in order to resume the run."""
        architecture = TrainConfig.of(as_settings(self.model.config)).architecture
        values = dataclasses.replace(self.config, architecture=architecture).flat()
        values |= dict.fromkeys(UNUSED_SETTINGS[optimizer])
        for name in ("data", "validation_data"):
            values[name] = [] if self.own_batches else [str(locate(path)) for path in values[name]]
        values["eval_tasks"] = list(map(_found_at, values["eval_tasks"]))
        return {name: values[name] for name in STORED}


def resolve(
    given: Mapping[str, Any],
    run_dir: RunFolder | None = None,
    *,
    origin: Origin | None = None,
    model: Any = None,
    open_init: Callable[[], AnySnapshot | None] = lambda: None,
    loss_fn: losses.LossFn | None = None,
    optimizer: OptimizerChoice = None,
    batches: OwnBatches | None = None,
) -> Job:
    """`run_dir` is the run to resume, if there is one. `open_init` is called only for a new run."""
    run_dir = origin.run if origin else run_dir
    before, kind = run_dir.record() if run_dir else None, kind_of(optimizer)
    require(not {"steps", "epochs"} <= given.keys(), "Give --steps or --epochs, not both.")
    require(
        not (given.get("validation_data") and given.get("validation_fraction")),
        "With --validation-data nothing is held out, so leave out --validation-fraction.",
    )
    require(not (loss_fn and "dpo_beta" in given), "Give a loss_fn or dpo_beta, but not both.")
    if kind:
        _require_reaches(given, kind)
    source: AnySnapshot | None
    if run_dir and before:
        settings = only_trusted(
            origin.inherited(given)
            if origin
            else with_remembered(given, before, jax.device_count(), run_dir.path / RECORD),
            given,
        )
        source = Snapshot(
            before.model,
            {},
            run_dir.sidecars(),
            differs=before.module,
            factory_config=before.factory_config,
        )
    else:
        settings, source = dict(given), open_init()
    where = str(run_dir.path if run_dir else given.get("init"))
    base, preset = choose_model(settings, model, source, where)
    base = with_special_tokens(base, settings.get("special_tokens", ()), given.get("tokenizer"))
    if not kind:
        _require_reaches(given, settings.get("optimizer", "adamw"))
    if run_dir and (origin.settings if origin else settings).keys() & {"lora_rank", "dpo_beta"}:
        base = dataclasses.replace(base, stored=run_dir.base().lazy(WEIGHTS))  # For their dtypes.
    if preset:
        settings["preset"] = preset
    if batches and not {"batch_size", "seq_len"} <= settings.keys():
        rows, time = batches.first_shape()
        settings = {"batch_size": rows, "seq_len": time} | settings
    settings = base.within_reach(settings)
    settings["seq_len"] = base.sequence_length(settings.get("seq_len"), whole_context=bool(preset))
    job = Job(
        settings=settings,
        base=base,
        given=given,
        own_loss=loss_fn,
        own_optimizer=optimizer,
        own_batches=batches,
        before=before,
        held=frozenset(run_dir.array_names() if run_dir else ()),
        origin=origin,
    )
    job.check()
    return job


def _require_reaches(given: Mapping[str, Any], optimizer: str) -> None:
    unused = " and ".join(name for name in UNUSED_SETTINGS[optimizer] if name in given)
    require(
        not unused or optimizer != "adamw",
        f"{unused} requires --optimizer muon, and this run's optimizer is adamw.",
    )
    require(
        not unused,
        f"The optimizer is {optimizer}, so {unused} cannot reach it. Set that in the optimizer "
        "itself; optimizer=lambda schedule: optax.sgd(schedule) takes our schedule.",
    )


def _found_at(init: str | None) -> str | None:
    return str(locate(init)) if init and exists(locate(init)) else init
