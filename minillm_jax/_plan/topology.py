"""The hardware that a step can be compiled for, by name."""

from minillm_jax._base.errors import InputError
from minillm_jax._plan.cards import CARDS, Cards
from minillm_jax._plan.slices import SLICES, Slice

Topology = Slice | Cards


def parse_topology(text: str) -> Topology:
    name = text.strip().lower().replace("v5litepod", "v5e").replace("v7x", "tpu7x")
    if found := SLICES.get(name) or Cards.parse(name):
        return found
    alike = [one.name for one in SLICES.values() if one.generation == name.partition("-")[0]]
    choices = ", ".join(alike) or (
        "a TPU slice such as v4-8, v5e-8, v5p-16, v6e-32 or tpu7x-8, or a card and a number, "
        f"such as h100-8. The cards are {', '.join(CARDS)}"
    )
    raise InputError(f"There is no topology {text!r}; choose {choices}.")
