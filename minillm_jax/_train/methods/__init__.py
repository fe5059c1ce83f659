"""LoRA and DPO. Each adds weights to a copy of the model, and the step knows neither."""
