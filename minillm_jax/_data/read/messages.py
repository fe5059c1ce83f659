"""Messages in OpenAI's or ShareGPT's form, as the turns that chat templates take."""

import json
from typing import Any

from minillm_jax._base.errors import InputError, require
from minillm_jax._data.read.fields import OF_A_TURN, Columns, as_text, is_empty, structured
from minillm_jax._data.report import Report

Turn = dict[str, Any]

ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response"), "tool"),
}
SWITCHES = ("weight", "train", "training", "loss", "loss_mask")
"""The names under which a turn says whether it is to be learnt."""
REASONING = ("reasoning_content", "thinking", "reasoning")
TEXT_PARTS = ("text", "input_text", "output_text")
MEDIA = ("image", "image_url", "input_image", "audio", "input_audio", "video")
TOOLS = ("tool", "ipython")


def read_turns(
    value: Any, field: str, columns: Columns, where: str, report: Report
) -> tuple[list[Turn], list[bool]]:
    """The turns, and whether each is an answer to learn."""
    value = structured(value, field)
    listed = [structured(x, "a message") for x in value] if isinstance(value, list) else []
    require(
        listed and all(isinstance(message, dict) for message in listed),
        f'{field} must be a list such as [{{"role": "user", "content": "Hello"}}].',
    )
    turns, learnt = [], []
    for message in listed:
        present = {name: item for name, item in message.items() if item is not None}
        turn = _turn(columns.renamed(present, OF_A_TURN, report)[0])
        switches = {name: turn.pop(name) for name in SWITCHES if name in turn}
        for name, switch in switches.items():
            require(switch in (0, 1), f"a message's {name} is {switch!r:.40}; give 0 or 1.")
            if switch and turn["role"] != "assistant":
                report.note(
                    f"Only answers are learnt, though a {turn['role']} turn has {name} 1.", where
                )
        turns.append(turn)
        learnt.append(turn["role"] == "assistant" and all(switches.values()))
    return turns, learnt


def read_tools(value: Any, field: str) -> list[dict[str, Any]]:
    tools = structured(value, field)
    tools = [structured(x, field) for x in (tools if isinstance(tools, list) else [tools])]
    require(all(isinstance(tool, dict) for tool in tools), f"{field} must be a list of objects.")
    return tools


def text_of(turn: Turn) -> str:
    content = turn.get("content", "")
    if has_parts(turn):
        return "".join(part["text"] for part in content)
    return content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)


def has_parts(turn: Turn) -> bool:
    """A tool's result may also be any JSON value, which a template gets as it is."""
    content = turn.get("content")
    if not isinstance(content, list) or turn["role"] not in TOOLS:
        return isinstance(content, list)
    return any(isinstance(x, dict) and x.get("type") in (*TEXT_PARTS, *MEDIA) for x in content)


def functions_of(turn: Turn) -> list[dict[str, Any]]:
    """The name and the arguments of each call."""
    return [call.get("function") or call for call in turn.get("tool_calls", ())]


def _turn(turn: Turn) -> Turn:
    for ours, sharegpts in (("role", "from"), ("content", "value")):
        if ours not in turn and sharegpts in turn:
            turn[ours] = turn.pop(sharegpts)
    role = turn.get("role")
    if not isinstance(role, str) or role.lower() not in ROLES:
        raise InputError(
            f"the role {role!r:.40} is not one of {', '.join(ROLES)}. If a message keeps its role "
            "under another name, give --columns role=NAME."
        )
    turn["role"] = ROLES[role.lower()]
    if role == "function_call":
        turn["function_call"], turn["content"] = turn.get("content"), ""
    if "function_call" in turn and is_empty(turn.get("tool_calls")):
        called = read_tools(turn.pop("function_call"), "function_call")
        turn["tool_calls"] = [{"type": "function", "function": function} for function in called]
    if not is_empty(turn.get("tool_calls")):
        turn["tool_calls"] = read_tools(turn["tool_calls"], "tool_calls")
        require(
            all(isinstance(function, dict) for function in functions_of(turn)),
            "a tool call's function must be an object with its name and arguments.",
        )
    else:
        turn.pop("tool_calls", None)  # A template may ask only whether it is there.
    content = turn.get("content")
    if has_parts(turn):
        turn["content"] = list(map(_part, turn["content"]))
    elif content is not None and turn["role"] in TOOLS:
        as_text(text_of(turn), "a tool's result")
    elif content is not None or not turn.keys() & {"tool_calls", *REASONING}:
        as_text(content, "a message's content")
    # transformers gives templates the reasoning under both of the names that they use.
    if stated := [turn[name] for name in REASONING if name in turn]:
        turn = {"thinking": stated[0], **turn, "reasoning_content": stated[0]}
    return turn


def _part(part: Any) -> dict[str, str]:
    kind = part.get("type", "text") if isinstance(part, dict) else "text"
    require(kind in TEXT_PARTS, f"a message has a part of type {kind!r:.40}; only text is learnt.")
    if isinstance(part, dict):
        beside = [x for x in part if x not in ("type", "text") and not is_empty(part[x])]
        require(not beside, f"a part of a message has {beside!r:.80}, which would not be used.")
    text = part.get("text") if isinstance(part, dict) else part
    return {"type": "text", "text": as_text(text, "a part of a message")}
