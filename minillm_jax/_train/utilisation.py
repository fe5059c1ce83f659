"""Model FLOP utilisation: a run's speed as a share of what its devices' peak rate would give."""

import jax

from minillm_jax._errors import log
from minillm_jax._hardware import stated_rates
from minillm_jax._model.weights import flops_per_token
from minillm_jax._train.workload import Workload


def tokens_at_peak(work: Workload, peak_tflops: float | None) -> float | None:
    """A second, on all devices. None where the peak or a token's cost is not known."""
    device = jax.devices()[0]
    rates = stated_rates(device.device_kind)
    peak = peak_tflops * 1e12 if peak_tflops else rates and rates.flops
    if not (work.config and work.is_stock and not work.freeze):
        unknown = "a token's cost is known only for the stock decoder and loss, with nothing frozen"
    elif not peak:
        unknown = f"the peak rate of {device.device_kind} is not known; give --peak-tflops"
    else:
        return peak * jax.device_count() / flops_per_token(work.config, work.seq_len)
    if peak_tflops or device.platform != "cpu":
        log.warning("MFU is not logged, as %s.", unknown)
    return None
