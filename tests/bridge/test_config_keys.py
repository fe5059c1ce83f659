"""A checkpoint either computes here what it does in transformers, or is refused."""

import contextlib
import json
from pathlib import Path

import pytest

import bridge
from bridge._layouts.hugging_face.families import FAMILIES
from minillm_jax import InputError
from tests.bridge.families import ONE_OF_EACH, edit_config, member
from tests.pytorch import logits_of, sharpen, torch
from tests.support import error, random_tokens

transformers = pytest.importorskip("transformers")

TOKENS = random_tokens(1, 60)
KINDS = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TINY = {"vocab_size": 97, "hidden_size": 48, "intermediate_size": 64, "num_hidden_layers": 2}
TINY |= {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 8, "sliding_window": 16}
TINY |= {"max_position_embeddings": 64, "pad_token_id": None}


def tiny(kind):
    """Without weights. Where a class cannot be made small, at its usual size."""
    usual = transformers.AutoConfig.for_model(kind)
    sizes = TINY | {"moe_intermediate_size": 8} if kind in FAMILIES else TINY
    for changes in ({key: x for key, x in sizes.items() if hasattr(usual, key)}, {}):
        with contextlib.suppress(Exception), torch.device("meta"):
            config = transformers.AutoConfig.for_model(kind, **changes)
            return transformers.AutoModelForCausalLM.from_config(config)
    return None


def saved_with_weights(blank, folder):
    if blank is not None and blank.num_parameters() < 2e7:
        with contextlib.suppress(Exception):  # Some classes refuse to save their own tiny config.
            module = transformers.AutoModelForCausalLM.from_config(blank.config)
            sharpen(module, 0)
            module.save_pretrained(folder)
            return True
    return False


def matches_or_is_refused(folder):
    try:
        model = bridge.load(folder)
    except InputError:
        return False
    module = transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    tokens = TOKENS[:, : model.config.context_len] % model.config.vocab_size
    assert error(model(tokens), logits_of(module, tokens)) < 1e-5
    return True


@pytest.mark.slow
@pytest.mark.parametrize("part", range(4))
def test_every_causal_class_matches_or_is_refused(part):
    loaded = set()
    for kind in KINDS[part::4]:
        try:
            blank = tiny(kind)
        except Exception:  # It has no default config, so only its name can be tried.
            blank = None
        if not saved_with_weights(blank, kind):
            member("llama").save_pretrained(kind)
            stated = blank.config.to_dict() if blank else {"model_type": kind}
            Path(kind, "config.json").write_text(json.dumps(stated, default=str))
        if matches_or_is_refused(kind):
            loaded.add(kind)
    assert loaded == FAMILIES.keys() & set(KINDS[part::4])


def changed(value):
    if isinstance(value, bool):
        return [not value]
    if isinstance(value, int | float):
        return [value * 2 or 1, None]
    if isinstance(value, list):
        return [value[::-1], None]
    return [8] if value is None else [None]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["llama", "mistral", *ONE_OF_EACH, "qwen3 moe"])
def test_with_any_key_changed_a_family_matches_or_is_refused(name):
    member(name).save_pretrained("model")
    file, outcomes = Path("model/config.json"), set()
    stated = json.loads(file.read_text())
    edits = [stated | {key: other} for key, value in stated.items() for other in changed(value)]
    edits += [{k: x for k, x in stated.items() if k != key} for key in stated]
    for edit in edits:
        file.write_text(json.dumps(edit))
        try:
            module, loading = transformers.AutoModelForCausalLM.from_pretrained(
                "model", attn_implementation="eager", output_loading_info=True
            )
            assert not loading["missing_keys"]  # It would make those weights up.
            expected = logits_of(module, TOKENS)
        except Exception:  # Then it has no function to differ from.
            continue
        with contextlib.suppress(InputError):
            difference = {
                key: edit.get(key, "left out")
                for key, _ in stated.items()
                if edit.get(key, ...) != _
            }
            assert error(bridge.load("model")(TOKENS), expected) < 1e-5, difference
            outcomes.add(str(difference))
    assert len(outcomes) > 10


def test_an_unknown_key_is_refused_by_name_with_a_way_on(minillm):
    member("llama").save_pretrained("model")
    edit_config("model", scale_depth=1.4, unused=None)
    refusal = minillm("convert model out --to jax", code=2).err
    assert "scale_depth 1.4" in refusal and "--ignore-keys scale_depth" in refusal
    minillm("convert model out --to llama --ignore-keys scale_depth")
    assert "scale_depth" not in Path("out/config.json").read_text()
    assert matches_or_is_refused("out")


def test_the_context_at_the_top_of_a_config_wins_as_in_transformers_5(caplog):
    member("llama3").save_pretrained("model")
    edit_config("model", original_max_position_embeddings=16)
    assert matches_or_is_refused("model") and "transformers 4 takes the 64" in caplog.text
