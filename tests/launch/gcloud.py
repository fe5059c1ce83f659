"""Stands in for gcloud and for Google. Each host of the slice is a folder in $CLOUD.

It takes only the commands and flags of gcloud's reference, and follows the API's states. A file
`preempt` or `restart` in $CLOUD, which the work itself may write, makes Google do that.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

CLOUD = Path(os.environ["CLOUD"])
HOSTS = [CLOUD / f"host-{number}" for number in range(2)]
NEXT = {
    "WAITING_FOR_RESOURCES": "FAILED" if (CLOUD / "no-quota").exists() else "PROVISIONING",
    "PROVISIONING": "ACTIVE",
    "SUSPENDING": "SUSPENDED",
}


def parsed():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    commands = parser.add_subparsers(dest="verb")

    def command(verb, *flags, words=1):
        one = commands.add_parser(verb, allow_abbrev=False)
        one.add_argument("words", nargs=words)
        one.add_argument("--quiet", action="store_true")
        for flag in ("--zone!", *flags):
            kind = {"?": {"action": "store_true"}, "!": {"required": True}}.get(flag[-1], {})
            one.add_argument(flag.rstrip("?!"), **kind)

    required = ("--node-id!", "--accelerator-type!", "--runtime-version!")
    command("queued-resources create", *required, "--spot?", "--service-account")
    command("queued-resources describe", "--format")
    command("queued-resources delete", "--force?")
    command("tpu-vm scp", "--worker", words="+")
    command("tpu-vm ssh", "--worker", "--command!", "--ssh-flag")
    assert sys.argv[1:3] == ["compute", "tpus"]
    return parser.parse_args([" ".join(sys.argv[3:5]), *sys.argv[5:]])


def set_state(name, **more):
    (CLOUD / "state").write_text(json.dumps({"state": name} | more))


def end_the_work():
    for job in (host / "minillm-job" for host in HOSTS):
        if (job / "pid").exists() and not (job / "exit").exists():
            os.killpg(os.getpgid(int((job / "pid").read_text())), signal.SIGKILL)


def happened(event):
    found = (CLOUD / event).exists()
    (CLOUD / event).unlink(missing_ok=True)
    if found:
        end_the_work()
    return found


def on_a_host(number, command):
    own = {"PATH": f"{CLOUD}/bin:/usr/bin:/bin", "CLOUD": str(CLOUD), "HOME": str(HOSTS[number])}
    own |= {name: x for name, x in os.environ.items() if name.startswith(("JAX_", "XLA_"))}
    for name, value in json.loads(os.environ.get("ON_THE_HOSTS", "{}")).items():
        own[name] = str(value).replace("NUMBER", str(number))
    return subprocess.Popen(["bash", "-c", command], cwd=HOSTS[number], env=own)


def main():
    with (CLOUD / "calls").open("a") as calls:
        print(json.dumps(sys.argv[3:]), file=calls)
    flags = parsed()
    for event, by in (("preempt", "SERVICE"), ("delete-by-hand", "USER")):
        if happened(event):
            set_state("SUSPENDING", stateInitiator=by)
            for host in HOSTS:
                shutil.rmtree(host)
    if happened("restart"):
        for host in HOSTS:
            (host / "minillm-job/boot").write_text("another")
    state = json.loads((CLOUD / "state").read_text()) if (CLOUD / "state").exists() else None
    if flags.verb == "queued-resources create":
        assert state is None and flags.node_id == flags.words[0]
        return set_state("WAITING_FOR_RESOURCES")
    if state is None:
        return "ERROR: (gcloud.compute.tpus) NOT_FOUND: Resource was not found"
    if flags.verb == "queued-resources describe":
        if happened("hiccup"):
            return "ERROR: (gcloud.compute.tpus) UNAVAILABLE: Try again"
        if state["state"] in NEXT:
            failure = {"failedData": {"error": {"message": "Quota exceeded"}}}
            (CLOUD / "state").write_text(
                json.dumps(state | failure | {"state": NEXT[state["state"]]})
            )
        return print(json.dumps({"state": state}))
    if flags.verb == "queued-resources delete":
        assert flags.force or state["state"] in ("FAILED", "SUSPENDED")
        return (CLOUD / "state").unlink()
    if state["state"] != "ACTIVE":
        return "ERROR: (gcloud.compute.tpus.tpu-vm) NOT_FOUND: Resource was not found"
    assert flags.worker == "all"
    if flags.verb == "tpu-vm ssh":
        running = [on_a_host(number, flags.command) for number in range(len(HOSTS))]
        return max([process.wait() for process in running])
    for host in HOSTS:
        host.mkdir(exist_ok=True)
        for file in flags.words[:-1]:
            shutil.copy(file, host)
    return None


if __name__ == "__main__":
    sys.exit(main())
