"""Your own loss: cross-entropy, and a penalty that keeps the logits' normaliser near 1."""

import json
from pathlib import Path
from pydoc_data import topics

import jax
from jaxtyping import Array

from minillm_jax import Decoder, train
from minillm_jax.losses import Batch, log_probs, masked_mean


def z_loss(model: Decoder, batch: Batch) -> tuple[Array, dict[str, Array]]:
    logits = model(batch.tokens)
    cross_entropy = masked_mean(-log_probs(logits, batch.targets), batch.mask)
    z = masked_mean(jax.nn.logsumexp(logits, axis=-1) ** 2, batch.mask)
    return cross_entropy + 1e-2 * z, {"cross_entropy": cross_entropy, "z": z}


if __name__ == "__main__":
    # The text is the documentation that comes with Python.
    train(loss_fn=z_loss, data=topics.__file__, out="runs/z-loss", steps=60, batch_size=8)
    for line in Path("runs/z-loss/metrics.jsonl").read_text().splitlines()[9::10]:
        print(
            "step {step}  cross-entropy {cross_entropy:.2f}  z {z:.1f}".format(**json.loads(line))
        )
