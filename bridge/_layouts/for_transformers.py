"""What every folder for transformers has besides its model, and the keys that any config has."""

from typing import Any

import numpy as np

from bridge._layouts.layout import Layout
from bridge._layouts.tokenizer_class import as_we_tokenize
from minillm_jax._checkpoint.lazy_array import Lazy
from minillm_jax._checkpoint.snapshot import Snapshot
from minillm_jax._data.chat.answers import end_of_turn_ids
from minillm_jax._data.text.tokenizer import GENERATION_CONFIG, Sidecars, Tokenizer, sidecar_json
from minillm_jax._io.paths import to_json

OF_SAMPLING = (
    *("max_length", "min_length", "do_sample", "early_stopping", "num_beam*", "temperature"),
    *("top_k", "top_p", "typical_p", "*_penalty", "*no_repeat_ngram_size", "bad_words_ids"),
    *("num_return_sequences", "remove_invalid_values", "*suppress_tokens", "*_cutoff"),
)
HARMLESS = (
    *("architectures", "auto_map", "transformers_version", "*name_or_path", "_commit_hash"),
    *("dtype", "torch_dtype", "*_token_id", "*_token_ids", "tokenizer_class", "initializer_range"),
    *("use_cache", "cache_implementation", "*attn_implementation*", "_flash_attn_2_enabled"),
    *("gradient_checkpointing", "pretraining_tp", "chunk_size_feed_forward", "is_decoder"),
    *("output_attentions", "output_hidden_states", "output_scores", "return_dict*", "torchscript"),
    *("id2label", "label2id", "problem_type", "finetuning_task", "task_specific_params", "prefix"),
    *(
        "use_bfloat16",
        "tf_legacy_loss",
        "_from_model_config",
        "transformers.js_config",
        "unsloth_*",
    ),
    *OF_SAMPLING,
)
NEUTRAL = dict.fromkeys(("is_encoder_decoder", "add_cross_attention", "tie_encoder_decoder"), False)


class ForTransformers(Layout):
    def _folder_content(
        self, snapshot: Snapshot, tensors: Lazy
    ) -> tuple[Lazy, dict[str, Any], Sidecars]:
        tokenizer = Tokenizer.of_model(snapshot.sidecars, None)
        special, dtype = _special_ids(tokenizer), snapshot.weights["embed"].dtype.name
        config = special | self._config(snapshot.config, snapshot.sidecars)
        files = {GENERATION_CONFIG: to_json({key: config[key] for key in special})}
        files |= snapshot.sidecars
        if tokenizer:
            files |= _stopping_as_we_do(files, tokenizer, snapshot.config.vocab_size)
            files |= as_we_tokenize(tokenizer, str(config["model_type"]))
        return tensors, config | {"dtype": dtype, "torch_dtype": dtype}, files


def _stopping_as_we_do(files: Sidecars, tokenizer: Tokenizer, vocab_size: int) -> Sidecars:
    """transformers stops only at what the generation config lists, and not at the end of a turn."""
    ours = dict.fromkeys([*tokenizer.eos_ids, *end_of_turn_ids(tokenizer)])
    config = sidecar_json(files, GENERATION_CONFIG)
    stated = [id_ for id_ in np.ravel(config.get("eos_token_id", [])).tolist() if id_ is not None]
    more = [id_ for id_ in ours if id_ not in stated and id_ < vocab_size]
    return {GENERATION_CONFIG: to_json(config | {"eos_token_id": stated + more})} if more else {}


def _special_ids(tokenizer: Tokenizer | None) -> dict[str, int | None]:
    """Left out, transformers would stop at Llama's ids, which here are ordinary tokens."""
    bos, eos = (tokenizer.bos_ids, tokenizer.eos_ids) if tokenizer else ([], [])
    return {"bos_token_id": next(iter(bos), None), "eos_token_id": next(iter(eos), None)}
