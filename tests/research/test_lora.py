"""LoRA against peft: training, writing an adapter and reading one."""

import json
from pathlib import Path

import numpy as np
import pytest
from flax import nnx

import bridge
from minillm_jax import InputError, train
from tests.bridge.families import member
from tests.pytorch import hugging_face, logits_of, loss_of, torch
from tests.support import assert_same_bits, error, metrics, random_tokens, sharp_model

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(2, 24)
PLAIN = {"lr": 0.01, "schedule": "constant", "warmup_steps": 0, "clip_norm": 0, "weight_decay": 0}


def batch(step):
    return random_tokens(4, 17, seed=step)


def in_peft(base, adapter, **more):
    module = transformers.AutoModelForCausalLM.from_pretrained(
        base, dtype="float32", attn_implementation="eager"
    )
    return peft.PeftModel.from_pretrained(module, adapter, **more)


def stored(folder):
    return json.loads(Path(folder, "checkpoint.json").read_text())["arrays"]


def test_training_takes_pefts_steps():
    hugging_face().save_pretrained("base")
    options = {"lora_rank": 4, "lora_alpha": 12, "save_at": 0, **PLAIN}
    model = train(model=bridge.load("base"), batches=batch, out="run", steps=4, **options)
    bridge.convert("run", "start", "peft", step=0)
    module = in_peft("base", "start", is_trainable=True)
    trainable = [x for x in module.parameters() if x.requires_grad]
    optimizer, losses = torch.optim.AdamW(trainable, 0.01, (0.9, 0.95), weight_decay=0), []
    for step in range(4):
        optimizer.zero_grad()
        (loss := loss_of(module, batch(step)[:, :-1], batch(step)[:, 1:])).backward()
        optimizer.step()
        losses.append(loss.item())
    assert len(trainable) == 2 * 7 * 2
    np.testing.assert_allclose(metrics("run"), losses, rtol=1e-5)
    assert error(model(TOKENS), logits_of(module, TOKENS)) < 1e-3
    assert error(model(TOKENS), bridge.load("run")(TOKENS)) < 1e-5


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [("gemma2", "q_proj,v_proj"), ("phi3", "q v up"), ("qwen2", "layers.1.ffn.down k")],
)
def test_a_bfloat16_base_is_stored_once_and_its_adapter_gives_our_logits(name, targets, minillm):
    member(name).bfloat16().save_pretrained("base")
    random_tokens(1, 2000).astype(np.uint16).tofile("train.bin")
    line = f"train --init base --data train.bin --lora-rank 2 --lora-targets {targets} --lr 0.05"
    line += " --seq-len 16 --batch-size 4 --schedule-steps 3 --save-at 2"
    minillm(f"{line} --out run --steps 2")
    minillm("train --out run --steps 3")
    assert {x["dtype"] for x in stored("run/base").values()} == {"bfloat16"}
    assert all(".lora_" in array for array in stored("run/checkpoints/3"))
    assert_same_bits(bridge.load("run/base").weights(), bridge.load("base").weights())

    minillm("convert run adapter --to peft")
    module = in_peft(peft.PeftConfig.from_pretrained("adapter").base_model_name_or_path, "adapter")
    expected = logits_of(module, TOKENS)
    assert error(bridge.load("base")(TOKENS), expected) > 1e-2
    minillm("convert run merged --to llama")
    for source in ("run", "merged", "adapter"):
        assert error(bridge.load(source)(TOKENS), expected) < 1e-5, source

    # What was trained, on the narrow base, is the function that was merged.
    rows = np.fromfile("train.bin", np.uint16)[None, :17].astype(np.int32)
    options = {"batches": lambda _: rows, "lora_rank": 2, "steps": 1, "precision": "float32"}
    train(model=bridge.load("base", dtype="bfloat16"), out="narrow", **options)
    wide = bridge.load("base").loss(rows[:, :-1], rows[:, 1:])
    assert metrics("narrow")[0] == pytest.approx(float(wide), rel=1e-5)


def adapted(folder="adapter", **options):
    hugging_face().save_pretrained("base")
    base = transformers.AutoModelForCausalLM.from_pretrained("base")
    module = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **options))
    for name, parameter in module.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    module.save_pretrained(folder, save_embedding_layers=False)
    return module.eval()


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1, "r": 3},
        {"rank_pattern": {"0.self_attn.q_proj": 2}, "alpha_pattern": {"v_proj": 3}},
        {"target_modules": ["k_proj", "lm_head"], "init_lora_weights": "gaussian"},
    ],
)
def test_an_adapter_from_peft_is_read(options):
    expected = logits_of(adapted(**options), TOKENS)
    assert error(bridge.load("adapter")(TOKENS), expected) < 1e-5
    Path("base").rename("moved")
    with pytest.raises(InputError, match="give --base"):
        bridge.load("adapter")
    bridge.convert("moved", "ours", "jax")
    assert error(bridge.load("adapter", base="ours")(TOKENS), expected) < 1e-5
    for file in Path("adapter").glob("adapter_*"):  # transformers applies one beside the weights.
        file.rename(Path("moved", file.name))
    Path("moved").rename("base")
    assert error(bridge.load("base")(TOKENS), expected) < 1e-5


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"lora_bias": True}, "lora_bias"),
    ],
)
def test_an_adapter_that_is_not_plain_lora_is_refused(options, cause):
    adapted(**options)
    with pytest.raises(InputError, match=cause):
        bridge.load("adapter")


def test_bad_settings_are_refused_by_name():
    for model, options, cause in [
        (sharp_model(), {"lora_rank": 2, "lora_targets": "qproj"}, "Did you mean 'q_proj'"),
        (sharp_model(), {"lora_alpha": 2}, "needs --lora-rank"),
        (sharp_model(), {"lora_rank": 10**6}, "past"),
        (nnx.Embed(300, 300, rngs=nnx.Rngs(0)), {"lora_rank": 2}, "has none"),
    ]:
        with pytest.raises(InputError, match=cause):
            train(model=model, batches=batch, out="run", steps=1, **options)
    bridge.save(sharp_model(), "mine/base")
    with pytest.raises(InputError, match="in the way of the run's base"):
        train(model=sharp_model(), batches=batch, out="mine", steps=1, lora_rank=2)
    with pytest.raises(InputError, match="Only a run with --lora-rank"):
        bridge.save(sharp_model(), "adapter", "peft")
