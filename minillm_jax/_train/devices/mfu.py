"""Model FLOP utilisation: a run's speed as a share of what its devices' peak rate would give."""

import jax

from minillm_jax._base.errors import log
from minillm_jax._base.hardware import stated_rates
from minillm_jax._model.sizes import flops_per_token
from minillm_jax._train.setup.job import Job


def tokens_at_peak(job: Job) -> float | None:
    """Tokens per second at 100% MFU. None where the peak or a token's cost is not known."""
    device, model = jax.devices()[0], job.model.decoder_config
    peak_tflops = job.config.monitoring.peak_tflops
    rates = stated_rates(device.device_kind)
    peak = peak_tflops * 1e12 if peak_tflops else rates and rates.flops
    if not (model and job.is_stock and not job.frozen):
        unknown = "a token's cost is known only for the stock decoder and loss, with nothing frozen"
    elif not peak:
        unknown = f"the peak rate of {device.device_kind} is not known; give --peak-tflops"
    else:
        return peak * jax.device_count() / flops_per_token(model, job.seq_len)
    if peak_tflops or device.platform != "cpu":
        log.warning("MFU is not logged, as %s.", unknown)
    return None
