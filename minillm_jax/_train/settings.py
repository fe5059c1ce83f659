"""Every setting, declared once: its flag, its TOML key, its keyword, its type and its help."""

import dataclasses
import math
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from minillm_jax._errors import InputError, require, require_known, validated
from minillm_jax._files import read_text
from minillm_jax._model.config import Precision, Remat
from minillm_jax._train.recipe import MuonScaling, OurOptimizer, Schedule

T = TypeVar("T")
TABLES = ("columns", "compiler_options")
"""Lists of NAME=VALUE, which may also be given as a table."""
WORDS = ("save_at", "lora_targets", "dynamics_layers")
"""Lists whose items may also stand between commas."""


@dataclass(frozen=True, kw_only=True)
class ShapeSettings:
    """Those that decide the compiled step, which `plan` takes too. None follows the model."""

    # The model and its recipe: demo (if there is no --init), minillm-12m, minillm-124m, pico-tiny,
    # pico-small, pico-medium, pico-large, smollm2-135m or llama3-8b.
    preset: str | None = None
    init: str | None = None
    """Start at step 0 from this checkpoint's weights: a file, a folder or a Hub id."""
    module: str | None = None
    """FILE.py:NAME, your own NNX module, or a class or function that makes it."""
    freeze: tuple[str, ...] = ()
    """Weights that do not learn, as patterns over their stored names, such as 'layers.0.*'."""
    optimizer: OurOptimizer | None = None
    """adamw by default. muon takes the hidden matrices, and brings its own rate and schedule."""
    lora_rank: int | None = None
    """Freeze every weight, and learn changes of this rank to the projections."""
    lora_alpha: float | None = None
    """LoRA's changes are scaled by alpha / rank. By default twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The projections that LoRA changes, such as q v, or q_proj v_proj. By default all."""
    dpo_beta: float | None = None
    """How strongly DPO holds the model to its first weights. 0.1 for data with preferences."""
    vocab_size: int | None = None
    """Rows of the embedding, and the size of a tokenizer trained for the run."""
    context_len: int | None = None
    """The longest sequence that the model takes."""
    d_model: int | None = None
    """The width of the residual stream."""
    n_layers: int | None = None
    """Transformer blocks."""
    n_heads: int | None = None
    """Query heads."""
    n_kv_heads: int | None = None
    """Key and value heads."""
    head_dim: int | None = None
    """The size of one head."""
    ffn_dim: int | None = None
    """The SwiGLU width."""
    tie_embeddings: bool | None = None
    """Use the embedding as the head."""
    norm_eps: float | None = None
    """RMSNorm's epsilon."""
    rope_theta: float | None = None
    """RoPE's base."""
    dropout: float | None = None
    """Dropout on attention probabilities and both residual branches."""
    batch_size: int = 16
    """Sequences per optimizer step, over all devices."""
    seq_len: int | None = None
    """Tokens per sequence. The model's context by default, but at most 2,048 with --init."""
    # mixed is PyTorch's autocast; bfloat16 also rounds the residual stream. By default float32 on
    # a CPU or a GPU older than the A100, and mixed elsewhere.
    precision: Precision | None = None
    mesh: str | None = None
    """How the devices share the work, such as data=2,fsdp=4,tensor=1. Chosen if not given."""
    microbatch_size: int | None = None
    """Sequences per device in one forward pass. Chosen if not given."""
    # What the backward pass computes again to save memory: nothing, all but the matmuls, or whole
    # layers. Chosen if not given.
    remat: Remat | None = None
    scan_layers: bool | None = None
    """Compile one layer and loop over it. On by default on a TPU."""
    attention: Literal["auto", "xla", "cudnn", "splash"] = "auto"
    """The attention kernel. auto takes the device's fused one, if that can serve the run."""
    attention_block: int = 0
    """Tokens in a block of splash or xla attention, a multiple of 128. 0 lets it choose."""
    fused_backward: bool = False
    """Splash's backward pass in one kernel, which takes more memory."""
    compiler_options: tuple[str, ...] = ()
    """XLA's options for the step, each as NAME=VALUE."""

    def __post_init__(self) -> None:
        _require_at_least(1, self, "batch_size", "seq_len", "microbatch_size", "lora_rank")
        for name in ("lora_alpha", "dpo_beta"):
            value = getattr(self, name)
            require(value is None or 0 < value < math.inf, f"{name} is {value}; give more than 0.")
        require(not (self.preset and self.init), "Give --preset or --init, not both.")
        require(
            self.attention_block in range(0, 2**14 + 1, 128),
            f"attention_block is {self.attention_block}; give a multiple of 128, up to 16,384.",
        )
        for option in self.compiler_options:
            require(re.fullmatch(r"\w+=.*", option), f"Write the option {option!r} as NAME=VALUE.")


@dataclass(frozen=True, kw_only=True)
class TrainSettings(ShapeSettings):
    # Text, JSON, CSV, Parquet or Arrow files, folders or patterns of them, hf://datasets/OWNER/NAME,
    # prepared stores, or the token files of nanoGPT, datatrove or Megatron.
    data: tuple[str, ...] = ()
    data_weights: tuple[float, ...] = ()
    """Each --data source's share of the sequences, such as 3 1. By default, by their sizes."""
    validation_data: tuple[str, ...] = ()
    """Sets to validate on, each with a loss of its own. No training data is then held out."""
    out: str | None = None
    """The run folder, on a disk or at gs://. A run that is there is resumed."""
    # A tokenizer.json, its folder or a Hub id. By default the model's or the store's; with
    # neither, a byte-level BPE is trained.
    tokenizer: str | None = None
    text_column: str | None = None
    """The field that holds the text in a table, if it is not called text."""
    columns: tuple[str, ...] = ()
    """The data's names for our fields, such as prompt=question completion=answer."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    # The share at the end of each unprepared source that is held out. By default a folder's own
    # validation split, or else 0.02.
    validation_fraction: float | None = None
    shuffle: bool = True
    """Read each epoch in a new order. --no-shuffle keeps the stored one."""
    epochs: float | None = None
    """In place of --steps: as many steps as read this many times the data's sequences."""
    steps: int | None = None
    """The run's total of optimizer steps: by default 1,000, or 200,000 for Pico's presets."""
    seed: int = 0
    """Decides the first weights, the order of the data and the dropout."""
    lr: float | None = None
    """The peak learning rate. This and the next settings follow the preset's recipe."""
    beta1: float | None = None
    """AdamW's decay of the mean."""
    beta2: float | None = None
    """AdamW's decay of the variance."""
    adam_eps: float | None = None
    """AdamW's epsilon."""
    weight_decay: float | None = None
    """AdamW's weight decay."""
    decay: Literal["matrices", "all"] | None = None
    """Which weights decay."""
    clip_norm: float | None = None
    """The largest gradient norm. 0 turns clipping off."""
    schedule: Schedule | None = None
    """How the learning rate falls after the warmup. wsd holds it, and cools down at the end."""
    warmup_steps: int | None = None
    """Steps over which the learning rate rises from 0."""
    schedule_steps: int | None = None
    """The step at which the learning rate stops falling. Fixed when the run is created."""
    final_lr_fraction: float | None = None
    """The share of the peak at which the learning rate ends."""
    cooldown_steps: int | None = None
    """With wsd, the last steps, in which the learning rate falls linearly."""
    scale_schedule: bool = False
    """Stretch or shrink the whole schedule, warmup included, so that it ends with the run."""
    cooldown_from: str | None = None
    """RUN/checkpoints/STEP. Go on from there in --out, and cool down. That run is only read."""
    muon_momentum: float | None = None
    """Muon's momentum."""
    muon_lr_scale: float | None = None
    """Muon's learning rate as a multiple of --lr, which is AdamW's."""
    muon_weight_decay: float | None = None
    """The weight decay of Muon's matrices."""
    muon_scaling: MuonScaling | None = None
    """How a matrix's shape scales its update, as in torch.optim.Muon's adjust_lr_fn."""
    save_every: int = 500
    """Steps between checkpoints. The last step is always saved."""
    save_at: tuple[str, ...] = ()
    """Steps to save at and never prune, such as 0 10 100. log stands for 0, 1, 2, 4, 8 and on."""
    keep: int = 3
    """How many of the newest checkpoints to keep, besides the best."""
    eval_every: int = 500
    """Steps between validation losses. 0 turns them off."""
    eval_sequences: int = 128
    """The most validation sequences scored each time."""
    sample_prompts: tuple[str, ...] = ()
    """Texts to continue every --eval-every steps, into RUN/samples.jsonl."""
    sample_tokens: int = 64
    """The most tokens to add to each."""
    sample_chat: bool = False
    """Send each as a user's message, through the chat template."""
    wandb: str | None = None
    """PROJECT or ENTITY/PROJECT in Weights & Biases, to log the metrics and the samples to."""
    learning_dynamics: bool = False
    """With each checkpoint, save some layers' weights, activations and gradients, as Pico does."""
    dynamics_layers: tuple[str, ...] = ("attention.v_proj", "attention.o_proj", "swiglu.w_2")
    """Those layers: each whose name in Pico contains one of these."""
    dynamics_position: int = -1
    """The token of each sequence whose activations are saved. -1 is the last."""
    dynamics_batch_size: int = 8
    """The saved gradient is the sum of the gradients of batches of this many sequences."""
    profile: bool = False
    """Write a JAX trace of a few steps to RUN/profile."""
    peak_tflops: float | None = None
    """One device's peak rate in TFLOP/s, for the MFU of a device that is not in our table."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits each time."""
    multihost: bool = False
    """Join the other hosts that JAX detects. Implied on a TPU slice and under srun."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where hosts cannot be detected."""
    num_processes: int | None = None
    """With --coordinator, how many processes there are."""
    process_id: int | None = None
    """With --coordinator, which of them this is, from 0."""

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_at_least(1, self, "steps", "save_every", "keep", "eval_sequences", "num_processes")
        _require_at_least(0, self, "seed", "eval_every", "process_id")
        _require_at_least(1, self, "sample_tokens", "dynamics_batch_size")
        for step in self.save_at:
            is_known = all(re.fullmatch("(log|[0-9]{1,18})?", x) for x in re.split("[, ]", step))
            require(is_known, f"save_at has {step!r}; give steps such as 0 10 100, or log.")
        require(self.seed < 2**32, f"seed is {self.seed}; choose one below 2**32.")
        require(0 < (1 if self.epochs is None else self.epochs) < 1e9, "epochs must be above 0.")
        peak = self.peak_tflops
        require(peak is None or 0 < peak < math.inf, f"peak_tflops is {peak}; give more than 0.")
        if weights := self.data_weights:
            require(
                not self.data or len(weights) == len(self.data),
                f"There are {len(weights)} data_weights for {len(self.data)} sources of data; give "
                "one for each, and put a pattern in quotes to make it one source.",
            )
            require(
                all(0 <= weight < math.inf for weight in weights) and any(weights),
                f"data_weights is {list(weights)}; give numbers of 0 or more, and not all 0.",
            )


def names(settings: type) -> list[str]:
    return [field.name for field in dataclasses.fields(settings)]


def piece(kind: type[T], values: Mapping[str, Any]) -> T:
    """One part's own settings, out of all of them."""
    return kind(**{name: values[name] for name in names(kind) if name in values})


def checked(given: Mapping[str, Any], where: object) -> dict[str, Any]:
    """The settings given, with their names, types and ranges checked."""
    require_known(given, names(TrainSettings), where)
    values = {name: value for name, value in given.items() if value is not None}
    for name in TABLES:
        if isinstance(values.get(name), Mapping):
            values[name] = [f"{key}={value}" for key, value in values[name].items()]
    for name in ("data", "validation_data", "freeze", "sample_prompts", *TABLES):
        if isinstance(values.get(name), str):
            values[name] = [values[name]]
    values = with_words_apart(values, where)
    for name, value in values.items():
        is_switch = TrainSettings.__dataclass_fields__[name].type in (bool, bool | None)
        require(is_switch or not isinstance(value, bool), f"{where}: {name} cannot be {value}.")
    settings = validated(TrainSettings, values, where)
    return {name: getattr(settings, name) for name in values}


def with_words_apart(given: Mapping[str, Any], where: object) -> dict[str, Any]:
    values = dict(given)
    for name in values.keys() & WORDS:
        items = values[name] if isinstance(values[name], list | tuple | range) else [values[name]]
        text = " ".join(map(str, items))
        require(  # Is 1,000 one step, or two?
            not re.search(r"[0-9],0[0-9]", text),
            f"{where}: {name} has {text!r:.60}; write each number without a comma in it.",
        )
        values[name] = tuple(text.replace(",", " ").split())
    return values


def read_toml(path: str) -> dict[str, Any]:
    try:
        table = tomllib.loads(read_text(path, "settings file"))
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    for key, value in table.items():
        is_flat = key.replace("-", "_") in TABLES or not isinstance(value, dict)
        require(is_flat, f"{path}: put the keys of [{key}] at the top level.")
    values = {key.replace("-", "_"): value for key, value in table.items()}
    require(len(values) == len(table), f"{path} has a key twice, with - and with _; keep one.")
    return checked(values, path)


def _require_at_least(least: int, settings: object, *fields: str) -> None:
    for name in fields:
        value = getattr(settings, name)
        require(value is None or value >= least, f"{name} is {value}; it must be {least} or more.")
