"""Whether two sets of weights are one model's."""

from minillm_jax._checkpoint.lazy_array import Lazy


def are_the_same(one: Lazy, other: Lazy) -> bool:
    """As far as the narrower dtype goes, and whether or not an equal head is tied."""
    one, other = ({"head": weights["embed"]} | weights for weights in (one, other))
    if {n: x.shape for n, x in one.items()} != {n: x.shape for n, x in other.items()}:
        return False
    for name in one:
        first, second = one[name].read(), other[name].read()
        pairs = ((first, second.astype(first.dtype)), (first.astype(second.dtype), second))
        if not any(a.tobytes() == b.tobytes() for a, b in pairs):
            return False
    return True
