"""Starts the work, and if asked follows it, and starts it again on a slice that was preempted."""

import re
import secrets
import shutil
import signal
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal

from minillm_jax._base.errors import CheckFailed, InputError, log
from minillm_jax._base.terminal import echo_text, tell
from minillm_jax._launch import host
from minillm_jax._launch.archive import Work, write_archive
from minillm_jax._launch.gcloud import HOSTS_SCRIPT, GcloudFailed, Slice, State

PAUSE = 30.0  # Seconds between two looks.
GRACE = 10  # Looks. Google ends the work, or the connection, before it says that it took the slice.
WAITING = ("CREATING", "ACCEPTED", "WAITING_FOR_RESOURCES", "PROVISIONING")

Ending = Literal["running", "finished", "stopped", "interrupted"]


def launch(
    slice_: Slice, work: Work, creation: Sequence[str] | None, retries: int, follows: bool
) -> Ending:
    """With `creation`, gcloud's flags for it, the slice is made whenever there is none."""
    name = secrets.token_hex(8)
    with tempfile.TemporaryDirectory() as scratch:
        # Written once, so that a file that is edited meanwhile cannot change the run.
        files = [Path(scratch, host.ARCHIVE), Path(scratch, HOSTS_SCRIPT)]
        write_archive(work, name, files[0])
        shutil.copyfile(host.__file__, files[1])
        for retry in range(retries + 1):
            if retry:
                log.warning("The slice was interrupted. This is retry %d of %d.", retry, retries)
            if creation:
                _bring_up(slice_, creation, is_patient=bool(retry))
            if (ending := _attempt(slice_, files, name, follows)) != "interrupted":
                return ending
    raise CheckFailed("The slice was interrupted, and no retry is left. The same command resumes.")


def _bring_up(slice_: Slice, creation: Sequence[str], is_patient: bool) -> None:
    has_asked, before = False, None
    # If the very first call fails, the cause is likelier a missing login than a passing fault.
    while (state := _tried(slice_.state, is_patient or bool(before))).name != "ACTIVE":
        if state.name != before:
            log.info("%s is %s.", slice_.name, state.name.lower().replace("_", " "))
        has_asked, before = has_asked or state.name in WAITING, state.name
        if state.name not in ("ABSENT", "FAILED", "SUSPENDED"):
            time.sleep(PAUSE)
        elif has_asked and state.name == "SUSPENDED" and not state.by_user:
            return  # It was preempted at once, which the attempt counts as one.
        elif has_asked:
            why = state.reason or "the request was withdrawn"
            raise InputError(f"Google did not provide {slice_.name}: {why}.")
        else:
            if state.name != "ABSENT":
                slice_.delete(with_its_vms=False)
            slice_.create(creation)
            has_asked = True


def _tried(ask: Callable[[], State], is_patient: bool) -> State:
    for _ in range(GRACE * is_patient):
        try:
            return ask()
        except GcloudFailed as error:
            log.warning("%s", error)
            time.sleep(PAUSE)
    return ask()


def _attempt(slice_: Slice, files: Sequence[Path], launch: str, follows: bool) -> Ending:
    try:
        log.info("Installing on every host of %s.", slice_.name)
        slice_.send(*files)
        slice_.run("install", launch)
        hosts = _statuses(slice_.run("start", launch))
    except GcloudFailed as error:
        if not follows:
            raise
        log.warning("%s\nWaiting to see whether the slice is being preempted.", error)
        for _ in range(GRACE):
            if ending := _ending_of_the_slice(slice_):
                return ending
            time.sleep(PAUSE)
        raise InputError(f"The work could not be started on {slice_.name}.") from None
    if follows and hosts == {"running"}:
        log.info("Started. Keep this command running; it follows the work to its end.")
    grace = GRACE
    while follows and ("running" in hosts or (grace and _may_be_preempted(hosts))):
        grace -= "running" not in hosts
        time.sleep(PAUSE)
        if ending := _ending_of_the_slice(slice_):
            return ending
        hosts = _asked(slice_, launch) or hosts
    return _ending_of_the_work(slice_, launch, hosts)


def _may_be_preempted(hosts: set[str]) -> bool:
    return str(128 + signal.SIGTERM) in hosts and not hosts & {"restarted", "stopped"}


def _ending_of_the_slice(slice_: Slice) -> Ending | None:
    """None while it is there, or while this machine cannot tell."""
    try:
        state = slice_.state()
    except GcloudFailed as error:
        log.warning("%s", error)
        return None
    if state.name == "ACTIVE":
        return None
    # Whoever deleted it would not want to pay for another.
    return "stopped" if state.by_user or state.name in ("ABSENT", "DELETING") else "interrupted"


def _ending_of_the_work(slice_: Slice, launch: str, hosts: set[str]) -> Ending:
    if "stopped" in hosts:
        return "stopped"
    if "restarted" in hosts:
        return "interrupted"
    if "running" in hosts and hosts <= {"running", "0"}:
        return "running"
    try:
        printed = slice_.run("output", launch)
    except GcloudFailed as error:
        log.warning("%s", error)
        printed = ""
    if hosts == {"0"}:
        echo_text(printed)
        return "finished"
    tell("\n".join(dict.fromkeys(printed.splitlines())))  # Most lines come from every host.
    codes = ", ".join(sorted(hosts - {"running", "0"}))
    raise CheckFailed(f"The work ended with exit code {codes}. Each host's log is ~/{host.LOG}.")


def _asked(slice_: Slice, launch: str) -> set[str]:
    """Nothing, if a host cannot be reached."""
    try:
        return _statuses(slice_.run("status", launch))
    except GcloudFailed as error:
        log.warning("%s", error)
        return set()


def _statuses(printed: str) -> set[str]:
    return set(re.findall(r"minillm-status: (\w+)", printed))
