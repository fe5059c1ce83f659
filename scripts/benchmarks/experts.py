"""A mixture of experts: the real `train` loop against transformers' Mixtral."""

import functools
from typing import Any

from scripts.benchmarks import peers, training
from scripts.benchmarks.machine import machine
from scripts.benchmarks.race import OURS, Contender, Lap, race, report, timed

EXPERTS: dict[str, Any] = {"n_experts": 16, "experts_per_token": 2, "ffn_dim": 512}


def theirs(work: training.Work, implementation: str, compiled: bool, tuned: bool) -> Lap:
    """With SDPA, the balancing loss and a fused AdamW."""
    if tuned:
        peers.tune()
    import torch
    import transformers

    from bridge._layouts.hugging_face.families import MIXTRAL

    stated = MIXTRAL._config(work.config.replace(**EXPERTS), {})
    config = transformers.AutoConfig.for_model(**stated, output_router_logits=True, use_cache=False)
    device, make = peers.device(), transformers.AutoModelForCausalLM.from_config
    module = make(config, experts_implementation=implementation).to(device).train()
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    ids = torch.tensor(work.ids(), device=device).long()

    def loss_of(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16, enabled=work.precision != "float32"):
            return module(tokens, labels=tokens, shift_labels=targets).loss

    forward = torch.compile(loss_of) if compiled else loss_of

    def take() -> None:
        loss = forward(ids[:, :-1], ids[:, 1:].contiguous())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(module.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        loss.item()

    return timed(take, work.steps)


def compare(rounds: int) -> None:
    """transformers' third way, batched_mm, copies an expert for each token: 10 GB a layer here."""
    from minillm_jax._model.sizes import flops_per_token

    on_cpu = machine().platform == "cpu"
    work = training.Work("minillm-12m", 8, 256, "float32", steps=5)
    work = work if on_cpu else training.Work("minillm-124m", 32, 1024, "mixed", steps=20)
    contenders: dict[str, Contender] = {OURS: functools.partial(training.loop, work, **EXPERTS)}
    dense = EXPERTS["experts_per_token"] * EXPERTS["ffn_dim"]
    contenders[f"{OURS}, dense and of equal active size"] = functools.partial(
        training.loop, work, ffn_dim=dense
    )
    for implementation, compiled in (("grouped_mm", True), ("grouped_mm", False), ("eager", False)):
        name = f"transformers, {implementation}{', compiled' * compiled}"
        contenders[peers.tuned_name(name, on_cpu)] = functools.partial(
            theirs, work, implementation, compiled, on_cpu
        )
    flops = flops_per_token(work.config.replace(**EXPERTS), work.seq_len)
    ceiling = machine().flops["float32" if on_cpu else "bfloat16"] / flops
    results = race(contenders, work.tokens, rounds)
    report(f"Training 2 of 16 experts in {work}", results, ceiling, "of the matmul rate")
