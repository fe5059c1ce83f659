"""Every setting of a run, declared once: its flag, TOML key, keyword, range, help and resume rule.

Each section of `TrainConfig` is one group in `minillm train --help`. The help of a field is the
comment above it or the string below it. Flags, files and `run.json` use the bare names.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import pydantic

from minillm_jax._base.errors import require, validated
from minillm_jax._base.types import Precision, Remat, TokenDtype
from minillm_jax._train.settings.architecture import Architecture
from minillm_jax._train.settings.declare import (
    Count,
    Fixed,
    Free,
    Natural,
    NonNegative,
    Placed,
    Positive,
    Unstored,
    names,
    on_resume,
)
from minillm_jax._train.settings.recipe import Recipe

Words = tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class RunConfig:
    """Where the run is, and how long it trains."""

    out: Unstored[str | None] = None
    """The run folder, on a disk or at gs://. A run that is there is resumed."""
    steps: Free[Count | None] = None
    """The run's total of optimizer steps: by default 1,000, or 200,000 for Pico's presets."""
    epochs: Unstored[Annotated[Positive, pydantic.Field(lt=1e9)] | None] = None
    """In place of --steps: as many steps as read this many times the data's sequences."""
    seed: Fixed[Annotated[Natural, pydantic.Field(lt=2**32)]] = 0
    """Decides the first weights, the order of the data and the dropout."""
    scale_schedule: Fixed[bool] = False
    """Stretch or shrink the whole schedule, warmup included, so that it ends with the run."""
    # RUN or RUN/checkpoints/STEP. Go on from there in --out, with its optimizer's state and its
    # settings. The data, the batch, the seed and the recipe may change. That run is only read.
    branch_from: Fixed[str | None] = None
    cooldown_from: Fixed[str | None] = None
    """As --branch-from, with a learning rate that falls to 0 from where it was."""
    # What would stop the run, and is meant: training on held-out files, losing most examples to
    # truncation, or resuming with a changed module or loss.
    allow: Unstored[tuple[Literal["held-out", "truncation", "changed-code"], ...]] = ()


@dataclass(frozen=True, kw_only=True)
class DataConfig:
    """What to train on, and how to read it."""

    # Text, JSON, CSV, Parquet or Arrow files, folders or patterns of them, hf://datasets/OWNER/NAME,
    # prepared stores, or the token files of nanoGPT, datatrove or Megatron.
    data: Free[Words] = ()
    data_weights: Fixed[tuple[NonNegative, ...]] = ()
    """Each --data source's share of the sequences, such as 3 1. By default, by their sizes."""
    validation_data: Free[Words] = ()
    """Sets to validate on, each with a loss of its own. No training data is then held out."""
    # The share at the end of each unprepared source that is held out. By default a folder's own
    # validation split, or else 0.02.
    validation_fraction: Fixed[float | None] = None
    # A tokenizer.json, its folder or a Hub id. By default the model's or the store's; with
    # neither, a byte-level BPE is trained.
    tokenizer: Free[str | None] = None
    text_column: Fixed[str | None] = None
    """The field that holds the text in a table, if it is not called text."""
    columns: Fixed[Words] = ()
    """The data's names for our fields, such as prompt=question completion=answer."""
    chat_template: Free[str | None] = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    token_dtype: Free[TokenDtype | None] = None
    """The width of the ids in a .bin file with no header, if they leave it open."""
    shuffle: Fixed[bool] = True
    """Read each epoch in a new order. --no-shuffle keeps the stored one."""
    separate_documents: Fixed[bool] = False
    """Keep the documents in a sequence of text, which EOS ends, from attending to each other."""

    def check(self) -> None:
        weights = self.data_weights
        require(
            not (self.data and weights) or len(weights) == len(self.data),
            f"There are {len(weights)} data_weights for {len(self.data)} sources of data; give "
            "one for each, and put a pattern in quotes to make it one source.",
        )
        require(not weights or any(weights), "data_weights are all 0; give one that is more.")


@dataclass(frozen=True, kw_only=True)
class ModelSource:
    """Which model to train."""

    # The model and its recipe: demo (if there is no --init), minillm-12m, minillm-124m, pico-tiny,
    # pico-small, pico-medium, pico-large, smollm2-135m or llama3-8b.
    preset: Fixed[str | None] = None
    init: Fixed[str | None] = None
    """Start at step 0 from this checkpoint's weights: a file, a folder or a Hub id."""
    module: Unstored[str | None] = None
    """FILE.py:NAME, your own NNX module, or a class or function that makes it."""
    special_tokens: Fixed[Words] = ()
    """Tokens to add to the model's tokenizer, with new rows in the embedding and the head."""

    def check(self) -> None:
        require(all(map(str.strip, self.special_tokens)), "special_tokens has an empty one.")
        require(not (self.preset and self.init), "Give --preset or --init, not both.")


@dataclass(frozen=True, kw_only=True)
class MethodConfig:
    """Which weights learn, and by which method."""

    freeze: Fixed[Words] = ()
    """Weights that do not learn, as patterns over their stored names, such as 'layers.0.*'."""
    lora_rank: Fixed[Count | None] = None
    """Freeze every weight, and learn changes of this rank to the projections."""
    lora_alpha: Fixed[Positive | None] = None
    """LoRA's changes are scaled by alpha / rank. By default twice the rank."""
    lora_targets: Fixed[Words] = ()
    """The projections that LoRA changes, such as q v, or q_proj v_proj. By default all."""
    # Tokens whose rows in the embedding and the head learn beside LoRA. By default the
    # --special-tokens, and those added tokens in the data that the model never learnt.
    trained_token_ids: Fixed[tuple[Natural, ...] | None] = None
    dpo_beta: Fixed[Positive | None] = None
    """How strongly DPO holds the model to its first weights. 0.1 for data with preferences."""


@dataclass(frozen=True, kw_only=True)
class BatchConfig:
    """The tokens of one optimizer step."""

    batch_size: Fixed[Count] = 16
    """Sequences per optimizer step, over all devices."""
    seq_len: Fixed[Count | None] = None
    """Tokens per sequence. The model's context by default, but at most 2,048 with --init."""


@dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """When to save and validate, and what to keep."""

    save_every: Free[Count] = 500
    """Steps between checkpoints. The last step is always saved."""
    save_at: Free[Words] = ()
    """Steps to save at and never prune, such as 0 10 100. log stands for 0, 1, 2, 4, 8 and on."""
    keep: Free[Count] = 3
    """How many of the newest checkpoints to keep, besides the best."""
    eval_every: Free[Natural] = 500
    """Steps between validation losses. 0 turns them off."""
    eval_sequences: Fixed[Count] = 128
    """The most validation sequences scored each time. Fixed, so that the losses compare."""

    def check(self) -> None:
        for step in self.save_at:
            is_known = re.fullmatch("log|[0-9]{1,18}", step)
            require(is_known, f"save_at has {step!r}; give steps such as 0 10 100, or log.")

    @functools.cached_property
    def named_steps(self) -> set[int]:
        return {int(step) for step in self.save_at if step != "log"}

    def keeps(self, step: int) -> bool:
        """Whether the checkpoint of this step is never pruned."""
        return step in self.named_steps or ("log" in self.save_at and step & (step - 1) == 0)


@dataclass(frozen=True, kw_only=True)
class MonitoringConfig:
    """What to record besides the loss."""

    sample_prompts: Free[Words] = ()
    """Texts to continue every --eval-every steps, into RUN/samples.jsonl."""
    sample_tokens: Free[Count] = 64
    """The most tokens to add to each sample prompt."""
    sample_chat: Free[bool] = False
    """Send each sample prompt as a user's message, through the chat template."""
    eval_tasks: Free[Words] = ()
    """lm-evaluation-harness's tasks, or files of them, to score every --eval-every steps."""
    eval_limit: Free[Count | None] = None
    """Score only so many examples of each task."""
    eval_fewshot: Free[Natural | None] = None
    """Solved examples to put before each. By default as the task says."""
    eval_chat: Free[bool] = False
    """Put the tasks to the model through its chat template."""
    wandb: Free[str | None] = None
    """PROJECT or ENTITY/PROJECT in Weights & Biases, to log the metrics and the samples to."""
    learning_dynamics: Free[bool] = False
    """With each checkpoint, save some layers' weights, activations and gradients, as Pico does."""
    dynamics_layers: Free[Words] = ("attention.v_proj", "attention.o_proj", "swiglu.w_2")
    """Record each layer whose name in Pico contains one of these."""
    dynamics_position: Free[int] = -1
    """The token of each sequence whose activations are saved. -1 is the last."""
    dynamics_batch_size: Free[Count] = 8
    """The saved gradient is the sum of the gradients of batches of this many sequences."""
    dynamics_sequences: Fixed[Count | None] = None
    """The validation sequences to record. By default enough for pico-analyze's PWCCA."""
    profile: Unstored[bool] = False
    """Write a JAX trace of a few steps to RUN/profile."""
    peak_tflops: Unstored[Positive | None] = None
    """One device's peak rate in TFLOP/s, for the MFU of a device that is not in our table."""


@dataclass(frozen=True, kw_only=True)
class DeviceConfig:
    """How the step is computed and spread over the devices."""

    # mixed is PyTorch's autocast; bfloat16 also rounds the residual stream. By default float32 on
    # a CPU or a GPU older than the A100, and mixed elsewhere.
    precision: Fixed[Precision | None] = None
    mesh: Placed[str | None] = None
    """How the devices share the work, such as data=2,fsdp=4,tensor=1. Chosen if not given."""
    microbatch_size: Placed[Count | None] = None
    """Sequences per device in one forward pass. Chosen if not given."""
    # What the backward pass computes again to save memory: nothing, all but the matmuls, or whole
    # layers. Chosen if not given.
    remat: Placed[Remat | None] = None
    scan_layers: Placed[bool | None] = None
    """Compile one layer and loop over it. On by default on a TPU."""
    attention: Free[Literal["auto", "xla", "cudnn", "splash"]] = "auto"
    """The attention kernel. auto takes the device's fused one, if that can serve the run."""
    attention_block: Free[Annotated[Natural, pydantic.Field(le=2**14, multiple_of=128)]] = 0
    """Tokens in a block of splash or xla attention, a multiple of 128. 0 lets it choose."""
    fused_backward: Free[bool] = False
    """Splash's backward pass in one kernel, which takes more memory."""
    compiler_options: Free[Words] = ()
    """XLA's options for the step, each as NAME=VALUE."""
    deterministic: Free[bool] = False
    """On a GPU, use only kernels that give the same bits each time."""

    def check(self) -> None:
        for option in self.compiler_options:
            require(re.fullmatch(r"\w+=.*", option), f"Write the option {option!r} as NAME=VALUE.")


@dataclass(frozen=True, kw_only=True)
class HostConfig:
    """Running on several machines."""

    multihost: Unstored[bool] = False
    """Join the other hosts that JAX detects. Implied on a TPU slice and under srun."""
    coordinator: Unstored[str | None] = None
    """HOST:PORT of process 0, where hosts cannot be detected."""
    num_processes: Unstored[Count | None] = None
    """With --coordinator, how many processes there are."""
    process_id: Unstored[Natural | None] = None
    """With --coordinator, which of them this is, from 0."""


@dataclass(frozen=True, kw_only=True)
class TrainConfig:
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelSource = ModelSource()
    architecture: Architecture = Architecture()
    method: MethodConfig = MethodConfig()
    batch: BatchConfig = BatchConfig()
    recipe: Recipe = Recipe()
    checkpoint: CheckpointConfig = CheckpointConfig()
    monitoring: MonitoringConfig = MonitoringConfig()
    device: DeviceConfig = DeviceConfig()
    host: HostConfig = HostConfig()

    @classmethod
    def of(cls, settings: Mapping[str, Any], where: object = "Settings") -> "TrainConfig":
        """Puts each setting in its section, and checks its type and its range."""
        sections: dict[str, Any] = {}
        for section in dataclasses.fields(cls):
            own = {name: settings[name] for name in names(section.type) if name in settings}
            sections[section.name] = validated(section.type, own, where) if own else section.default  # type: ignore[arg-type]
        config = cls(**sections)
        for part in (config.data, config.model, config.checkpoint, config.device):
            part.check()
        return config

    def flat(self) -> dict[str, Any]:
        """Every setting under its bare name."""
        sections = dataclasses.asdict(self).values()
        return {name: value for section in sections for name, value in section.items()}


SETTINGS = {
    field.name: field
    for section in dataclasses.fields(TrainConfig)
    for field in dataclasses.fields(section.type)  # type: ignore[arg-type]
}
ON_RESUME = {name: on_resume(field) for name, field in SETTINGS.items()}
