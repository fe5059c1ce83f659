"""Every setting of a run, declared once: its flag, TOML key, keyword, type and help.

Each class is one group in `minillm train --help`. The help of a field is the comment above it or
the string below it.
"""

from dataclasses import dataclass
from typing import Literal

from minillm_jax._data.token_width import TokenDtype
from minillm_jax._model.config import Precision, Remat
from minillm_jax._train.recipe import MuonScaling, OurOptimizer, Schedule


@dataclass(frozen=True, kw_only=True)
class RunFlags:
    """Where the run is, and how long it trains."""

    out: str | None = None
    """The run folder, on a disk or at gs://. A run that is there is resumed."""
    steps: int | None = None
    """The run's total of optimizer steps: by default 1,000, or 200,000 for Pico's presets."""
    epochs: float | None = None
    """In place of --steps: as many steps as read this many times the data's sequences."""
    seed: int = 0
    """Decides the first weights, the order of the data and the dropout."""
    # What would stop the run, and is meant: training on held-out files, losing most examples to
    # truncation, or resuming with a changed module or loss.
    allow: tuple[Literal["held-out", "truncation", "changed-code"], ...] = ()


@dataclass(frozen=True, kw_only=True)
class DataFlags:
    """What to train on, and how to read it."""

    # Text, JSON, CSV, Parquet or Arrow files, folders or patterns of them, hf://datasets/OWNER/NAME,
    # prepared stores, or the token files of nanoGPT, datatrove or Megatron.
    data: tuple[str, ...] = ()
    data_weights: tuple[float, ...] = ()
    """Each --data source's share of the sequences, such as 3 1. By default, by their sizes."""
    validation_data: tuple[str, ...] = ()
    """Sets to validate on, each with a loss of its own. No training data is then held out."""
    # The share at the end of each unprepared source that is held out. By default a folder's own
    # validation split, or else 0.02.
    validation_fraction: float | None = None
    # A tokenizer.json, its folder or a Hub id. By default the model's or the store's; with
    # neither, a byte-level BPE is trained.
    tokenizer: str | None = None
    text_column: str | None = None
    """The field that holds the text in a table, if it is not called text."""
    columns: tuple[str, ...] = ()
    """The data's names for our fields, such as prompt=question completion=answer."""
    chat_template: str | None = None
    """A Jinja file to use in place of the tokenizer's chat template."""
    token_dtype: TokenDtype | None = None
    """The width of the ids in a .bin file with no header, if they leave it open."""
    shuffle: bool = True
    """Read each epoch in a new order. --no-shuffle keeps the stored one."""


@dataclass(frozen=True, kw_only=True)
class ModelFlags:
    """Which model to train. A size that is left out follows the preset or the checkpoint."""

    # The model and its recipe: demo (if there is no --init), minillm-12m, minillm-124m, pico-tiny,
    # pico-small, pico-medium, pico-large, smollm2-135m or llama3-8b.
    preset: str | None = None
    init: str | None = None
    """Start at step 0 from this checkpoint's weights: a file, a folder or a Hub id."""
    module: str | None = None
    """FILE.py:NAME, your own NNX module, or a class or function that makes it."""
    vocab_size: int | None = None
    """Rows of the embedding, and the size of a tokenizer trained for the run."""
    context_len: int | None = None
    """The longest sequence that the model takes."""
    d_model: int | None = None
    """The hidden size."""
    n_layers: int | None = None
    """The number of transformer blocks."""
    n_heads: int | None = None
    """The number of query heads."""
    n_kv_heads: int | None = None
    """The number of key and value heads."""
    head_dim: int | None = None
    """The size of one head."""
    ffn_dim: int | None = None
    """The inner size of the SwiGLU feed-forward layer."""
    tie_embeddings: bool | None = None
    """Use the embedding matrix as the output head."""
    norm_eps: float | None = None
    """RMSNorm's epsilon."""
    rope_theta: float | None = None
    """RoPE's base."""
    dropout: float | None = None
    """Dropout on attention probabilities and both residual branches."""


@dataclass(frozen=True, kw_only=True)
class MethodFlags:
    """Which weights learn, and by which method."""

    optimizer: OurOptimizer | None = None
    """adamw by default. muon takes the hidden matrices, and brings its own rate and schedule."""
    freeze: tuple[str, ...] = ()
    """Weights that do not learn, as patterns over their stored names, such as 'layers.0.*'."""
    lora_rank: int | None = None
    """Freeze every weight, and learn changes of this rank to the projections."""
    lora_alpha: float | None = None
    """LoRA's changes are scaled by alpha / rank. By default twice the rank."""
    lora_targets: tuple[str, ...] = ()
    """The projections that LoRA changes, such as q v, or q_proj v_proj. By default all."""
    dpo_beta: float | None = None
    """How strongly DPO holds the model to its first weights. 0.1 for data with preferences."""


@dataclass(frozen=True, kw_only=True)
class BatchFlags:
    """The tokens of one optimizer step."""

    batch_size: int = 16
    """Sequences per optimizer step, over all devices."""
    seq_len: int | None = None
    """Tokens per sequence. The model's context by default, but at most 2,048 with --init."""


@dataclass(frozen=True, kw_only=True)
class ScheduleFlags:
    """The learning rate over the run. What is left out follows the preset's recipe."""

    lr: float | None = None
    """The peak learning rate."""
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


@dataclass(frozen=True, kw_only=True)
class OptimizerFlags:
    """AdamW and Muon. What is left out follows the preset's recipe."""

    beta1: float | None = None
    """AdamW's decay rate for the first moment."""
    beta2: float | None = None
    """AdamW's decay rate for the second moment."""
    adam_eps: float | None = None
    """AdamW's epsilon."""
    weight_decay: float | None = None
    """AdamW's weight decay."""
    decay: Literal["matrices", "all"] | None = None
    """Which weights get weight decay. matrices includes the embedding, and leaves out the norms."""
    clip_norm: float | None = None
    """The largest gradient norm. 0 turns clipping off."""
    muon_momentum: float | None = None
    """Muon's momentum."""
    muon_lr_scale: float | None = None
    """Muon's learning rate as a multiple of --lr, which is AdamW's."""
    muon_weight_decay: float | None = None
    """The weight decay of Muon's matrices."""
    muon_scaling: MuonScaling | None = None
    """How a matrix's shape scales its update, as in torch.optim.Muon's adjust_lr_fn."""


@dataclass(frozen=True, kw_only=True)
class CheckpointFlags:
    """When to save and validate, and what to keep."""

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


@dataclass(frozen=True, kw_only=True)
class MonitoringFlags:
    """What to record besides the loss."""

    sample_prompts: tuple[str, ...] = ()
    """Texts to continue every --eval-every steps, into RUN/samples.jsonl."""
    sample_tokens: int = 64
    """The most tokens to add to each sample prompt."""
    sample_chat: bool = False
    """Send each sample prompt as a user's message, through the chat template."""
    wandb: str | None = None
    """PROJECT or ENTITY/PROJECT in Weights & Biases, to log the metrics and the samples to."""
    learning_dynamics: bool = False
    """With each checkpoint, save some layers' weights, activations and gradients, as Pico does."""
    dynamics_layers: tuple[str, ...] = ("attention.v_proj", "attention.o_proj", "swiglu.w_2")
    """Record each layer whose name in Pico contains one of these."""
    dynamics_position: int = -1
    """The token of each sequence whose activations are saved. -1 is the last."""
    dynamics_batch_size: int = 8
    """The saved gradient is the sum of the gradients of batches of this many sequences."""
    profile: bool = False
    """Write a JAX trace of a few steps to RUN/profile."""
    peak_tflops: float | None = None
    """One device's peak rate in TFLOP/s, for the MFU of a device that is not in our table."""


@dataclass(frozen=True, kw_only=True)
class DeviceFlags:
    """How the step is computed and spread over the devices."""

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
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits each time."""


@dataclass(frozen=True, kw_only=True)
class HostFlags:
    """Training on several machines."""

    multihost: bool = False
    """Join the other hosts that JAX detects. Implied on a TPU slice and under srun."""
    coordinator: str | None = None
    """HOST:PORT of process 0, where hosts cannot be detected."""
    num_processes: int | None = None
    """With --coordinator, how many processes there are."""
    process_id: int | None = None
    """With --coordinator, which of them this is, from 0."""
