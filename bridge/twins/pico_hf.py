"""Pico Decoder as a transformers model. Every Pico export carries this file."""

from typing import Any

from torch import Tensor
from transformers import DynamicCache, GenerationMixin, PretrainedConfig, PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import CausalLMOutputWithPast

from .pico import PicoDecoder


class PicoDecoderHFConfig(PretrainedConfig):
    model_type = "pico_decoder"
    attribute_map = {  # noqa: RUF012
        "hidden_size": "d_model",
        "num_hidden_layers": "n_layers",
        "num_attention_heads": "attention_n_heads",
        "max_position_embeddings": "max_seq_len",
    }


class PicoDecoderHF(PreTrainedModel, GenerationMixin):
    config_class = PicoDecoderHFConfig
    base_model_prefix = "pico_decoder"
    _no_split_modules = ["_Layer"]  # noqa: RUF012

    def __init__(self, config: PicoDecoderHFConfig) -> None:
        super().__init__(config)
        self.pico_decoder = PicoDecoder(config)
        self.post_init()

    def get_input_embeddings(self) -> Any:
        return self.pico_decoder.embedding_proj

    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        cache: DynamicCache | None = None,
        use_cache: bool | None = None,
        labels: Tensor | None = None,
        past_key_values: DynamicCache | None = None,  # `cache` in early releases of transformers 5.
        **_: Any,
    ) -> CausalLMOutputWithPast:
        cache = past_key_values if cache is None else cache
        cache = DynamicCache() if use_cache and cache is None else cache
        past = None
        if cache is not None and cache.get_seq_length():  # transformers puts heads before time.
            past = [
                (layer.keys.transpose(1, 2), layer.values.transpose(1, 2)) for layer in cache.layers
            ]
        logits, present = self.pico_decoder(input_ids, past, cache is not None, attention_mask)
        if cache is not None:
            for index, pair in enumerate(present):
                cache.update(*(x[:, -input_ids.shape[1] :].transpose(1, 2) for x in pair), index)
        loss = None if labels is None else ForCausalLMLoss(logits, labels, self.config.vocab_size)
        return CausalLMOutputWithPast(loss, logits, cache)
