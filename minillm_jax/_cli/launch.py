import functools
import importlib
import inspect
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import tyro

from minillm_jax._base.errors import CheckFailed, InputError, log, require, some_of
from minillm_jax._cli._common import flags_in, parse, typed
from minillm_jax._cli.train import Train, with_config_file
from minillm_jax._launch.archive import Work
from minillm_jax._launch.files import NAMING_FILES, Files
from minillm_jax._launch.gcloud import Slice, creation_flags
from minillm_jax._launch.supervise import launch

Repeated = Annotated[list[str], tyro.conf.UseAppendAction]
ON_A_SLICE = ("train", "eval", "generate")
SWITCHES = ("spot", "delete", "stop", "help")


def command(
    name: str,
    zone: str,
    work: tuple[str, ...] = (),
    /,
    *,
    send: Repeated,
    env: Repeated,
    requirements: str | None = None,
    accelerator_type: str | None = None,
    spot: bool = False,
    create_flag: Repeated,
    retries: int = 0,
    delete: bool = False,
    stop: bool = False,
) -> None:
    """Start training, or a script of your own, on every host of a Cloud TPU slice.

    Give these flags before the work. The files that the work names are sent with it.

    Args:
        name: The slice's name.
        zone: The slice's zone.
        work: The flags of train, or SCRIPT.py, eval or generate with its arguments.
        send: A further file or folder that the work needs.
        env: The name of a variable to pass on. HF_TOKEN always is, and WANDB_API_KEY with --wandb.
        requirements: A file of further packages to install.
        accelerator_type: Create the slice, such as a v5e-32, if there is none. That spends money.
        spot: Create it of Spot VMs, which cost less and can be preempted.
        create_flag: A further flag of `gcloud compute tpus queued-resources create`, after an =.
        retries: Follow the work, and after a preemption create the slice again, so many times.
        delete: Follow the work, and delete the slice and its disks when it finishes or fails.
        stop: End the work that is running, with a checkpoint, and start nothing.
    """
    slice_ = Slice(name, zone)
    require(bool(work) != stop, "After NAME and ZONE, give either the work or --stop.")
    if stop:
        slice_.run("stop", "any")
        log.info("Nothing is running on %s now. It costs money until it is deleted.", name)
        return
    require(retries >= 0, f"retries is {retries}; give 0 or more.")
    require(
        accelerator_type or not (retries or delete or spot or create_flag),
        "--retries, --delete, --spot and --create-flag are for a slice that this command creates; "
        "give --accelerator-type.",
    )
    creation = creation_flags(accelerator_type, spot, create_flag) if accelerator_type else None
    follows = bool(retries or delete)
    to_do = _work(work, send, env, requirements, follows)
    try:
        ending = launch(slice_, to_do, creation, retries, follows)
    except (CheckFailed, InputError) as error:
        # If the work never began, a slice that was there already may be busy with other work.
        is_ours = slice_.is_new or isinstance(error, CheckFailed)
        _leave(slice_, delete and is_ours, bool(creation))
        raise
    except KeyboardInterrupt:
        log.warning("The slice and its work go on. End the work with --stop.")
        _leave(slice_, False, bool(creation))
        raise
    tail = f"gcloud compute tpus tpu-vm ssh {name} --zone={zone} --command='tail -f train.log'"
    log.info(
        f"Started. To follow it:\n{tail}" if ending == "running" else f"The work has {ending}."
    )
    _leave(slice_, delete and ending == "finished", bool(creation))


def _leave(slice_: Slice, delete: bool, is_queued: bool) -> None:
    if delete and slice_.state().name != "ABSENT":
        slice_.delete(with_its_vms=True)
        log.info("%s is deleted.", slice_.name)
    elif is_queued and not delete:
        how = f"gcloud compute tpus queued-resources delete {slice_.name} --zone={slice_.zone}"
        log.warning("The slice costs money until it is deleted:\n%s --force", how)


def _work(
    words: Sequence[str], send: list[str], env: list[str], requirements: str | None, follows: bool
) -> Work:
    files, install, (first, *rest) = Files(), list[str](), words
    for name in env:
        require(name in os.environ, f"--env takes the name of a variable that is set, not {name}.")
    names = ["HF_TOKEN", *env]
    if first.endswith(".py"):
        script = files.add(first, must_be_here=True)
        line = ["python", "-m", "minillm_jax._launch.script", script, *files.of_script(rest)]
    elif first in ON_A_SLICE[1:]:
        line = ["minillm", first, *files.of_command(rest, _source_in(first, rest))]
    else:
        require(
            first == "train" or first.startswith("--"),
            f"{first} cannot run on a slice; give SCRIPT.py, or one of {', '.join(ON_A_SLICE)}.",
        )
        flags = rest if first == "train" else words
        given = with_config_file(typed(parse(Train, "train", flags), flags))
        require(given.get("out"), "Give --out, the folder for the run.")
        require(
            given["out"].startswith("gs://") or (Path(given["out"]).is_absolute() and not follows),
            f"A run in {given['out']} would be lost with the slice; give --out gs://BUCKET/RUN.",
        )
        line = ["minillm", "train", *files.of_command(flags), *_of_config(given, flags, files)]
        if given.get("wandb"):
            install, names = ["wandb"], [*names, "WANDB_API_KEY"]
    for path in send:
        files.add(path, must_be_here=True)
    if requirements:
        install += ["--requirement", f"{{folder}}/{files.add(requirements, must_be_here=True)}"]
    if files.named:
        log.info("Sending %s.", some_of(files.named, most=20))
    secrets = {name: os.environ[name] for name in names if name in os.environ}
    return Work(command=line, files=files.found, install=install, secrets=secrets)


def _source_in(name: str, arguments: Sequence[str]) -> str:
    """It also refuses a mistyped flag, before the slice is paid for."""
    real = importlib.import_module(f"minillm_jax._cli.{name}").command
    return parse(functools.wraps(real)(lambda source, **_: source), name, arguments)


def _of_config(given: Mapping[str, Any], flags: Sequence[str], files: Files) -> list[str]:
    """Takes the files that the settings file names. Returns flags for those that are respelt."""
    more = []
    for name, value in given.items():
        flag = f"--{name.replace('_', '-')}"
        if flag in NAMING_FILES and value and name not in flags_in(flags):
            paths = [value] if isinstance(value, str) else list(value)
            if (respelt := [files.of_flag(flag, path) for path in paths]) != paths:
                more += [flag, *respelt]
    return more


def main(arguments: Sequence[str]) -> None:
    """The work begins at the first word that is neither NAME, ZONE nor one of our flags."""
    own, at, names = {*inspect.signature(command).parameters, "help"}, 0, 0
    while at < len(arguments):
        word, flag = arguments[at], "".join(flags_in(arguments[at : at + 1]))
        if flag.removeprefix("no_") in own or word == "-h":
            at += 1 if flag.removeprefix("no_") in (*SWITCHES, "") or "=" in word else 2
        elif names < 2 and not flag:
            at, names = at + 1, names + 1
        else:
            break
    require(names == 2 or at >= len(arguments), "Give NAME and ZONE before the work.")
    work = arguments[at + (arguments[at : at + 1] == ["--"]) :]
    parse(command, "launch", [*arguments[:at], *["--"] * bool(work), *work])
