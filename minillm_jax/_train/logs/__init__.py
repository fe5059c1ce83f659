"""`metrics.jsonl`, the TensorBoard log and the plots."""
