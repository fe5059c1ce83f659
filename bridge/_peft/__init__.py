"""LoRA adapters in the format of the peft library."""
