"""A Cloud TPU slice, and the queued resource of the same name that makes it, through gcloud."""

import json
import re
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from minillm_jax._base.errors import InputError, require

RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
HOSTS_SCRIPT = "minillm-host.py"


class GcloudFailed(InputError):
    pass


class State(NamedTuple):
    name: str
    """As Google's API has it, such as ACTIVE or SUSPENDED, or else ABSENT."""
    by_user: bool = False
    reason: str = ""


@dataclass
class Slice:
    name: str
    zone: str
    is_new: bool = False
    """Whether this command has requested it, so that it holds nobody else's work."""

    def __post_init__(self) -> None:
        for value in (self.name, self.zone):
            require(
                re.fullmatch(r"[a-z][a-z0-9-]*", value),
                f"{value!r} cannot name a slice or a zone; give NAME and ZONE before the work.",
            )

    def state(self) -> State:
        try:
            found = self._call("queued-resources", "describe", self.name, "--format=json")
        except GcloudFailed as error:
            if "NOT_FOUND" in str(error):
                return State("ABSENT")
            raise
        state = json.loads(found)["state"]
        reason = state.get("failedData", {}).get("error", {}).get("message", "")
        return State(state["state"], state.get("stateInitiator") == "USER", reason)

    def create(self, flags: Sequence[str]) -> None:
        self._call("queued-resources", "create", self.name, f"--node-id={self.name}", *flags)
        self.is_new = True

    def delete(self, *, with_its_vms: bool) -> None:
        self._call("queued-resources", "delete", self.name, *["--force"] * with_its_vms)

    def send(self, *files: Path) -> None:
        self._call("tpu-vm", "scp", *map(str, files), f"{self.name}:", "--worker=all")

    def run(self, action: str, launch: str) -> str:
        """One of the actions of `host.py`, on every host."""
        absent = "echo minillm-status: restarted"  # A host that was repaired may have a new disk.
        present = f"python3 {HOSTS_SCRIPT} {action} {launch}"
        command = f"--command=if [ -f {HOSTS_SCRIPT} ]; then {present}; else {absent}; fi"
        keep_alive = "--ssh-flag=-oServerAliveInterval=30"  # Or it would wait on a VM that is gone.
        return self._call("tpu-vm", "ssh", self.name, command, keep_alive, "--worker=all")

    def _call(self, *words: str) -> str:
        require(shutil.which("gcloud"), "gcloud is not on the PATH; install Google Cloud's CLI.")
        done = subprocess.run(
            ["gcloud", "compute", "tpus", *words, f"--zone={self.zone}", "--quiet"],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
        )
        if done.returncode:
            said = "\n".join(list(dict.fromkeys(done.stderr.strip().splitlines()))[-20:])
            raise GcloudFailed(f"`gcloud compute tpus {words[0]} {words[1]}` failed:\n{said}")
        return done.stdout


def creation_flags(accelerator_type: str, spot: bool, others: Sequence[str]) -> list[str]:
    kind = accelerator_type.lower().replace("v5e-", "v5litepod-")
    flags = [f"--accelerator-type={kind}", *["--spot"] * spot, *others]
    if any(flag.startswith("--runtime-version") for flag in others):
        return flags
    runtime = RUNTIMES.get(kind.partition("-")[0])
    require(
        runtime,
        f"No TPU software version is known for {accelerator_type}; give a type of "
        f"{', '.join(RUNTIMES)}, or add --create-flag=--runtime-version=VERSION.",
    )
    return [*flags, f"--runtime-version={runtime}"]
