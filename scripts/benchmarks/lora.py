"""LoRA on SmolLM2-135M: the real `train` loop against peft's."""

import functools
from pathlib import Path
from typing import Any

from scripts.benchmarks import peers, training
from scripts.benchmarks.commands import SMOLLM2
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import Contender, Lap, our_versions, race, report, timed

RANK = 16


def theirs(work: training.Work, tuned: bool = False, compiled: bool = False) -> Lap:
    """With transformers' SDPA and a fused AdamW."""
    if tuned:
        peers.tune()
    import peft
    import torch
    import transformers

    device, is_wide = peers.device(), work.precision == "float32"
    dtype = "float32" if is_wide else "bfloat16"
    base = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=dtype)
    settings = peft.LoraConfig(r=RANK, lora_alpha=2 * RANK, target_modules="all-linear")
    module: Any = peft.get_peft_model(base, settings).to(device).train()
    trainable = [weight for weight in module.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(trainable, 2e-4, fused=True)
    ids = torch.tensor(work.ids(), device=device).long()

    def loss_of(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=not is_wide):
            logits = module(tokens, use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())

    forward = torch.compile(loss_of) if compiled else loss_of

    def take() -> None:
        loss = forward(ids[:, :-1], ids[:, 1:])
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trainable, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return timed(take, work.steps)


def compare(rounds: int, against: Path | None) -> None:
    from minillm_jax._model.sizes import flops_per_token

    on_cpu = machine().platform == "cpu"
    work = training.Work("smollm2-135m", 32, 1024, "mixed", steps=20)
    work = training.Work("smollm2-135m", 2, 256, "float32", steps=3) if on_cpu else work
    ours = functools.partial(training.loop, work, init=SMOLLM2, lora_rank=RANK)
    contenders: dict[str, Contender] = {
        **our_versions(ours, against, on_cpu),
        peers.tuned_name("peft, compiled", on_cpu): functools.partial(
            theirs, work, tuned=on_cpu, compiled=True
        ),
        peers.tuned_name("peft, eager", on_cpu): functools.partial(theirs, work, tuned=on_cpu),
    }
    if on_cpu:  # It takes less memory so.
        contenders["peft, eager, as installed"] = functools.partial(theirs, work)
    flops = flops_per_token(work.config, work.seq_len) * 2 / 3  # The base has no gradient.
    ceiling = machine().flops["float32" if on_cpu else "bfloat16"] / flops
    results = race(contenders, work.tokens, rounds)
    report(f"LoRA of rank {RANK} on {work}", results, ceiling, "of the matmul rate")
