"""What runs on each host, in its home folder: `python3 minillm-host.py ACTION LAUNCH`.

The VM's own Python runs it, so it uses the standard library of Python 3.8 and nothing else. gcloud
repeats a command whose connection broke, so each action can be given twice.
"""

from __future__ import annotations

import fcntl
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from typing import Any

ARCHIVE, LOG = Path("minillm-launch.tar"), Path("train.log")
JOB, WORK, ENVIRONMENT = Path("minillm-job"), Path("minillm-work"), Path("minillm-env")
REPLACED = Path("minillm-replaced")
LOCK, BOOT = Path(".minillm-running"), Path("/proc/sys/kernel/random/boot_id")
STARTED = re.compile(rb"^Training .* parameters on", re.MULTILINE)


def install(launch: str) -> None:
    try:
        if _is_running():
            sys.exit(f"Work is running on {os.uname().nodename} already; end it with --stop.")
        if ARCHIVE.exists():
            _unpack(launch)
    finally:
        ARCHIVE.unlink(missing_ok=True)  # It has the tokens.
    pins, uv = JOB / "source/minillm_jax/_launch/requirements.txt", ["python3", "-m", "uv"]
    _or_exit("python3", "-m", "pip", "install", "--quiet", "--user", "--constraint", pins, "uv")
    if not ENVIRONMENT.exists():  # uv brings Python 3.13, since the VM's is older than JAX needs.
        _or_exit(*uv, "venv", "--python", "3.13", ENVIRONMENT)
    wanted = ["--requirement", pins, "jax[tpu]", *_job()["install"]]
    _or_exit(*uv, "pip", "install", "--quiet", "--python", ENVIRONMENT, *wanted)


def start(launch: str) -> None:
    """Returns once training has passed its checks, or the work has ended."""
    if not (JOB / "offset").exists():
        LOG.touch()
        (JOB / "offset").write_text(str(LOG.stat().st_size))
        (JOB / "boot").write_text(BOOT.read_text())
        with LOCK.open("w") as lock, LOG.open("ab") as log:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The watcher inherits it, and holds it to its end.
            subprocess.Popen(
                [sys.executable, __file__, "watch", launch],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
    while _is_running() and not STARTED.search(_logged()):
        time.sleep(0.5)
    status(launch)


def watch(launch: str) -> None:
    """Runs the work, and records how it ended."""
    job, home = _job(), Path.cwd()
    environment = {**os.environ, **json.loads((JOB / "secrets.json").read_text())}
    (JOB / "secrets.json").unlink()
    folders = [home / JOB / "bin", home / ENVIRONMENT / "bin", environment["PATH"]]
    environment.update(PATH=os.pathsep.join(map(str, folders)), PYTHONUNBUFFERED="1")
    environment.update(PYTHONPATH=str(home / JOB / "source"))
    (WORK / job["folder"]).mkdir(parents=True, exist_ok=True)
    work = subprocess.Popen(
        job["command"], cwd=WORK / job["folder"], env=environment, stdout=subprocess.PIPE
    )
    (JOB / "pid").write_text(str(work.pid))
    with (JOB / "stdout").open("wb", buffering=0) as results:
        for line in work.stdout or ():
            results.write(line)
            os.write(sys.stdout.fileno(), line)
    code = work.wait()
    (JOB / "exit").write_text(str(code if code >= 0 else 128 - code))


def status(launch: str) -> None:
    """One short line, so that those of different hosts do not run into each other."""
    print(f"minillm-status: {_status(launch)}")


def output(launch: str) -> None:
    """What work that succeeded has printed, or else the end of its log."""
    if _status(launch) == "0":
        sys.stdout.buffer.write((JOB / "stdout").read_bytes())
    else:
        sys.stdout.buffer.writelines(_logged().splitlines(keepends=True)[-20:])


def stop(launch: str) -> None:
    if _is_running():
        (JOB / "stopped").touch()
        os.kill(int((JOB / "pid").read_text()), signal.SIGTERM)
    while _is_running():
        time.sleep(0.5)


def _unpack(launch: str) -> None:
    """What the last launch sent goes. What the work has written stays, or is moved aside."""
    sent = json.loads((JOB / "sent.json").read_text()) if (JOB / "sent.json").exists() else {}
    for name, version in sent.items():
        if _version(Path(name)) == version:
            Path(name).unlink()
    shutil.rmtree(JOB, ignore_errors=True)
    with tarfile.open(ARCHIVE) as archive:
        files = [Path(name) for name in archive.getnames() if WORK in Path(name).parents]
    for file in filter(Path.exists, files):
        (REPLACED / launch / file).parent.mkdir(parents=True, exist_ok=True)
        file.rename(REPLACED / launch / file)
    subprocess.run(["tar", "-xpf", ARCHIVE], check=True)
    (JOB / "sent.json").write_text(json.dumps({str(file): _version(file) for file in files}))


def _version(file: Path) -> list[int] | None:
    return [file.stat().st_size, file.stat().st_mtime_ns] if file.is_file() else None


def _status(launch: str) -> str:
    """running, stopped, restarted or an exit code."""
    if not (JOB / "boot").exists():
        return "restarted"  # With a new disk.
    if _job()["launch"] != launch or (JOB / "stopped").exists():
        return "stopped"
    if _is_running():
        return "running"
    code = (JOB / "exit").read_text() if (JOB / "exit").exists() else ""
    if code != "0" and (JOB / "boot").read_text() != BOOT.read_text():
        return "restarted"
    return code or str(128 + signal.SIGKILL)


def _is_running() -> bool:
    with LOCK.open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _job() -> dict[str, Any]:
    return json.loads((JOB / "job.json").read_text())


def _logged() -> bytes:
    with LOG.open("rb") as log:
        log.seek(int((JOB / "offset").read_text()))
        return log.read()


def _or_exit(*command: Any) -> None:
    if subprocess.call(command):
        sys.exit(f"On {os.uname().nodename}, this failed: {' '.join(map(str, command))}")


if __name__ == "__main__":
    actions = {x.__name__: x for x in (install, start, watch, status, output, stop)}
    actions[sys.argv[1]](sys.argv[2])
