import argparse
import dataclasses
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path

from minillm_jax._base.errors import cause_of
from scripts.benchmarks import (
    bucket,
    commands,
    deadline,
    decoding,
    experts,
    first_token,
    lora,
    mapped,
    optimizers,
    tasks,
    training,
    translation,
)
from scripts.benchmarks.machine import machine
from scripts.benchmarks.record import record

SMALL = training.Work("minillm-12m", 8, 256, "float32", steps=6)
USUAL = {
    "cpu": "train-12m train-pico train-bfloat16 decode-135m decode-bfloat16 decode-135m-batch "
    "lora first-token loop-profile longer-output longer-input",
    "gpu": "train-124m decode-bfloat16",
    "tpu": "train-124m",
}


def benchmarks(
    originals: Path | None, rounds: int, against: Path | None
) -> dict[str, Callable[[], None]]:
    train = functools.partial(training.compare, originals=originals, rounds=rounds, against=against)
    decode = functools.partial(
        decoding.compare, originals=originals, rounds=rounds, against=against
    )
    return {
        "train-12m": lambda: train(SMALL),
        "train-pico": lambda: train(training.Work("pico-tiny", 1, 2048, "float32", steps=3)),
        "train-bfloat16": lambda: train(
            dataclasses.replace(SMALL, precision="mixed"),
            float32=functools.partial(training.loop, SMALL),
        ),
        "train-124m": lambda: train(
            training.Work("minillm-124m", 32 * machine().devices, 1024, "mixed", steps=30)
        ),
        "decode-135m": lambda: decode(decoding.Work("smollm2-135m", 1, 64)),
        "decode-135m-batch": lambda: decode(decoding.Work("smollm2-135m", 8, 64)),
        "decode-12m": lambda: decode(decoding.Work("minillm-12m", 1, 200)),
        "decode-bfloat16": lambda: decode(
            decoding.Work("smollm2-135m", 1, 64 if machine().platform == "cpu" else 256, "bfloat16")
        ),
        "first-token": lambda: first_token.compare(rounds),
        "loop": lambda: training.overhead(dataclasses.replace(SMALL, steps=30), 20, rounds),
        "loop-profile": lambda: training.profile_loop(dataclasses.replace(SMALL, steps=150), 20),
        "longer-output": lambda: decoding.growth(decoding.Work("smollm2-135m", 1, 50), rounds),
        "longer-input": lambda: training.growth(
            training.Work("minillm-12m", 1, 512, "float32", steps=3), rounds
        ),
        "lora": lambda: lora.compare(rounds, against),
        "experts": lambda: experts.compare(rounds),
        "tasks": tasks.compare,
        "muon": optimizers.compare,
        "convert": commands.convert,
        "prepare": commands.prepare,
        "bucket": lambda: bucket.compare(dataclasses.replace(SMALL, steps=24), rounds),
        "bucket-paced": lambda: bucket.compare(
            training.Work("minillm-12m", 32, 1024, "float32", steps=200), rounds, pause=0.073
        ),
        "parity": commands.parity,
        "ports": commands.ports,
        "mapped": mapped.compare,
        "translate-families": translation.families,
        "translate-real": translation.real,
        "translate-training": lambda: translation.speed(rounds),
        "tpu": commands.tpu,
        "gpu-compiler": commands.gpu_compiler,
    }


def main() -> None:
    known = list(benchmarks(None, 0, None))
    parser = argparse.ArgumentParser("scripts/benchmark", description="Prints Markdown tables.")
    parser.add_argument(
        "names", nargs="*", help=f"of {', '.join(known)}; by default, those for this device"
    )
    parser.add_argument("--originals", type=Path, help="the originals' folder, to race them too")
    parser.add_argument("--rounds", type=int, default=3, help="turns that each contender gets")
    parser.add_argument("--against", type=Path, help="a checkout of another commit, to race it too")
    parser.add_argument("--record", action="store_true", help="also put the tables in the docs")
    parser.add_argument("--minutes", type=float, help="stop then, and print what has been measured")
    flags = parser.parse_args()
    if flags.minutes is not None and not 0 < flags.minutes < 1e4:
        parser.error("--minutes must be above 0")
    if unknown := set(flags.names) - set(known):
        parser.error(f"there is no benchmark {unknown.pop()}")
    if flags.names in (["tpu"], ["gpu-compiler"]):  # They only compile, and must seek no device.
        os.environ["JAX_PLATFORMS"] = "cpu"
    run = record if flags.record else lambda _, benchmark: benchmark()
    known_here = benchmarks(flags.originals, flags.rounds, flags.against)
    deadline.begin(flags.minutes or 0)

    def succeeds(name: str, benchmark: Callable[[], None]) -> bool:
        try:
            if deadline.has_passed():
                raise TimeoutError("out of time")
            run(f"{machine().platform} {name}", benchmark)
        except Exception as error:  # The next one may still have figures to give.
            print(f"\n{name} is incomplete: {cause_of(error)[:300]}", flush=True)
            return False
        return True

    if not succeeds("machine", lambda: print(machine())):
        sys.exit(1)
    names = flags.names or USUAL[machine().platform].split()
    outcomes = [succeeds(name, known_here[name]) for name in names]
    sys.exit(not all(outcomes) or deadline.has_passed())


if __name__ == "__main__":
    main()
