import dataclasses
import importlib
import inspect
from collections.abc import Iterator, Sequence
from typing import Any, Literal, get_args, get_origin, get_type_hints

from minillm_jax._cli._common import parse
from minillm_jax._cli.main import COMMANDS

# The parser's own script offers no file names for a source or for --data. In this one, the shell
# offers them whenever there is nothing else.
BASH = """_minillm() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} words=
  case "$COMP_CWORD ${{COMP_WORDS[1]}} ${{COMP_WORDS[COMP_CWORD-1]}} $word" in
    {cases}
  esac
  COMPREPLY=($(compgen -W "$words" -- "$word"))
}}
complete -o default -F _minillm minillm"""
ZSH = "autoload -U +X bashcompinit && bashcompinit\n"


def command(shell: Literal["bash", "zsh"], /) -> None:
    """Print a script that makes your shell complete commands, flags and their values.

    Args:
        shell: Put `source <(minillm completion bash)` in ~/.bashrc, or the same with zsh in
            ~/.zshrc, after compinit.
    """
    cases = {"'1 '*": [*COMMANDS, "--help", "--version"]}
    for name in COMMANDS:
        flags = dict(_flags(importlib.import_module(f"minillm_jax._cli.{name}").command))
        cases |= {f"*' {name} {flag} '*": values for flag, values in flags.items() if values}
        cases[f"*' {name} '*' -'*"] = [*flags, "--help"]
    lines = (f"{pattern}) words='{' '.join(words)}' ;;" for pattern, words in cases.items())
    print(ZSH * (shell == "zsh") + BASH.format(cases="\n    ".join(lines)))


def _flags(function: Any) -> Iterator[tuple[str, list[str]]]:
    """Each flag, with the values that it is limited to."""
    types = get_type_hints(function)
    for name, parameter in inspect.signature(function).parameters.items():
        kinds, flag = (types[name], *get_args(types[name])), name.replace("_", "-")
        if dataclasses.is_dataclass(kinds[0]):
            yield from _flags(kinds[0])
        elif parameter.kind != parameter.POSITIONAL_ONLY:
            yield f"--{flag}", [x for k in kinds if get_origin(k) is Literal for x in get_args(k)]
            yield from [(f"--no-{flag}", [])] if bool in kinds else []


def main(arguments: Sequence[str]) -> None:
    parse(command, "completion", arguments)
