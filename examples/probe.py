"""A callback that logs each block's activations while the model trains."""

from pydoc_data import topics

import jax.numpy as jnp
import numpy as np
from jax.scipy.special import entr

from minillm_jax import Event, activations, train

FIXED_BATCH = np.random.default_rng(0).integers(2048, size=(4, 64))


def probe(event: Event) -> None:
    if event.step % 20:
        return  # It has not asked for the model, so the devices do not wait.
    inside = activations(event.model, FIXED_BATCH)
    sizes = [jnp.sqrt(jnp.mean(hidden**2)) for hidden in inside.hidden_states[1:]]
    event.log({f"rms/{block}": size for block, size in enumerate(sizes)})
    for block, weights in enumerate(inside.attention_weights):
        event.log({f"attention_entropy/{block}": entr(weights).sum(-1).mean()})
    print(f"step {event.step}  loss {event.metrics['loss']:.2f}  rms", *(f"{x:.2f}" for x in sizes))


if __name__ == "__main__":
    train(callbacks=[probe], data=topics.__file__, out="runs/probe", steps=60, batch_size=8)
