"""Our own PyTorch modules, whose state dicts are those of mini-llm and Pico Decoder."""

from bridge.twins.minillm import GPT
from bridge.twins.pico import PicoDecoder

__all__ = ["GPT", "PicoDecoder"]
