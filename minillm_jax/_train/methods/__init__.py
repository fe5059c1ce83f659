"""LoRA, trained rows and DPO. Each adds weights to a copy of the model; the step knows none."""
