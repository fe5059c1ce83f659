"""Chat templates, rendered as transformers renders them."""

import atexit
import contextlib
import functools
import pickle
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import Any

from minillm_jax._base.errors import InputError, require
from minillm_jax._base.workers import start_process
from minillm_jax._data.text.tokenizer import Tokenizer

Messages = Sequence[Mapping[str, Any]]

_ONE_AT_A_TIME = threading.Lock()


class TemplateFailed(InputError):
    """On these messages. It may take others."""


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, with_tools: bool = False) -> None:
        named, self.tokenizer, where = tokenizer.chat_templates, tokenizer, tokenizer.where
        require(named, f"The tokenizer of {where} has no chat template; give --chat-template.")
        name = "tool_use" if with_tools and "tool_use" in named else "default"
        require(
            name in named,
            f"The chat templates of {where} ({', '.join(named)}) have no default; give one with "
            "--chat-template.",
        )
        self.source, self._name = named[name], f"The chat template from {where}"

    def render(self, messages: Messages, variables: Mapping[str, Any], prompt: bool = False) -> str:
        """With `prompt`, the text ends where the assistant is about to speak."""
        return "".join(self.rounds(messages, variables, prompt))

    def rounds(
        self, messages: Messages, variables: Mapping[str, Any], prompt: bool = False
    ) -> list[str]:
        """The text, cut before each round of an outermost loop, and after each such loop."""
        known = {"tools": None, "documents": None, **self.tokenizer.named_tokens, **variables}
        known |= {"messages": messages, "add_generation_prompt": prompt}
        outcome, result = _in_the_sandbox(self.source, known)
        if outcome == "failed":
            raise TemplateFailed(f"{self._name} fails on these messages ({result}).")
        require(outcome == "rendered", f"{self._name} {result}; give another with --chat-template.")
        return result


def _in_the_sandbox(source: str, variables: Mapping[str, Any]) -> tuple[str, Any]:
    try:
        request = pickle.dumps((source, variables))
    except RecursionError:
        raise InputError("The messages are nested too deeply for a chat template.") from None
    with _ONE_AT_A_TIME:
        process = _sandbox()
        assert process.stdin and process.stdout
        try:
            pickle.dump(request, process.stdin)
            process.stdin.flush()
            return pickle.load(process.stdout)
        except BaseException as error:  # Its answer would be taken for that of the next request.
            _sandbox.cache_clear()
            _end(process)
            if isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                return "refused", "is past the limit on its time"
            raise


@functools.cache
def _sandbox() -> subprocess.Popen[bytes]:
    atexit.register(_end, process := start_process("minillm_jax._data.chat.sandbox"))
    return process


def _end(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(BrokenPipeError), process:
        process.kill()
