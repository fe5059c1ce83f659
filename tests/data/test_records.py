"""The forms of a record, and the rule that a field is used or named."""

import json

import pytest

from tests.data.words import CHATML, EOS, answer, call, save_byte_tokenizer, user

SYSTEM = {"role": "system", "content": "Be brief."}
TOOL = {"name": "look", "description": "Looks."}
PLAIN = {"messages": [SYSTEM, user("Add.\n\n1 2"), answer("3")]}
CALLING = {
    "messages": [user("a"), call({"x": 1}), {"role": "tool", "content": "b"}, answer("c")],
    "tools": [{"type": "function", "function": TOOL}],
}


def sharegpt(*pairs):
    return [{"from": speaker, "value": text, "weight": None} for speaker, text in pairs]


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


SAME = {
    "alpaca": (
        PLAIN,
        {"instruction": "Add.", "input": "1 2", "output": "3", "system": "Be brief."},
    ),
    "alpaca's history": (
        {"messages": [user("a"), answer("b"), user("c"), answer("d")]},
        {"instruction": "c", "input": "", "output": "d", "history": [["a", "b"]]},
    ),
    "sharegpt": (
        PLAIN,
        {
            "conversations": sharegpt(
                ("system", "Be brief."), ("human", "Add.\n\n1 2"), ("gpt", "3")
            )
        },
    ),
    "parts": (PLAIN, {"messages": [SYSTEM, user(parts("Add.\n\n", "1 2")), answer(parts("3"))]}),
    "system beside": (PLAIN, {"system": "Be brief.", "messages": PLAIN["messages"][1:], "id": 7}),
    "prompt repeated": (PLAIN, PLAIN | {"prompt": "Add.\n\n1 2", "prompt_id": "f", "tools": None}),
    "lists": (PLAIN, {"prompt": PLAIN["messages"][:2], "completion": PLAIN["messages"][2:]}),
    "strings of JSON": (
        CALLING,
        {
            "messages": [user("a"), call('{"x": 1}'), *CALLING["messages"][2:]],
            "tools": json.dumps(CALLING["tools"]),
        },
    ),
    "functions": (
        CALLING,
        {
            "functions": [TOOL],
            "messages": [
                user("a"),
                answer(None, function_call={"name": "look", "arguments": '{"x":1}'}),
                {"role": "function", "name": "look", "content": "b"},
                answer("c"),
            ],
        },
    ),
    "sharegpt's calls": (
        CALLING,
        {
            "tools": json.dumps(CALLING["tools"]),
            "conversations": sharegpt(
                *(("human", "a"), ("function_call", '{"name": "look", "arguments": {"x": 1}}')),
                *(("observation", "b"), ("gpt", "c")),
            ),
        },
    ),
}


@pytest.mark.parametrize("name", SAME)
def test_another_way_to_write_an_example_gives_the_same_and_no_notice(name, prepared):
    expected = prepared([SAME[name][0]]).store.fingerprint
    made = prepared([SAME[name][1]])
    assert (made.store.fingerprint, made.notices) == (expected, "")


def test_columns_take_other_names_and_choose_the_form(prepared):
    row = {"q": "Add.", "context": "1 2", "a": "3", "text": "Add. 1 2 3", "system": "Be brief."}
    made = prepared([row], "--columns instruction=q input=context output=a")
    assert made.text == prepared([PLAIN]).text and "'text' is not used" in made.notices
    assert "'context' is not used" in prepared([row], "--columns instruction=q output=a").notices
    turns = [{"by": "user", "said": "a"}, {"by": "bot", "said": "b"}]
    flag = "--columns messages=talk role=by content=said"
    assert prepared([{"talk": turns}], flag).learnt == "b<|im_end|>"
    assert "'typo', which no record" in prepared([{"talk": turns}], f"{flag} input=typo", code=2)
    assert "FIELD=COLUMN" in prepared([row], "--columns question=q", code=2)


def test_an_instruction_needs_no_template(prepared):
    save_byte_tokenizer()
    made = prepared([{"instruction": "Add.", "input": "1 2", "output": "3"}])
    assert made.text == f"### Instruction:\nAdd.\n\n1 2\n\n### Response:\n3{EOS}"
    assert made.learnt == f"3{EOS}" and "no chat template" in made.notices


@pytest.mark.parametrize("switch", [{"weight": 0}, {"weight": 0.0}, {"train": False}])
def test_an_answer_that_is_switched_off_is_only_context(switch, prepared):
    made = prepared([{"messages": [user("a"), answer("BAD", **switch), user("b"), answer("c")]}])
    assert (made.learnt, made.notices) == ("c<|im_end|>", "") and "BAD" in made.text


@pytest.mark.parametrize(
    "fields",
    [
        {"labels": [-100, -100, 7, 8]},
        {"completion_mask": [0, 0, 1, 1]},
        {"loss_mask": [0.0, 0.0, 1.0, 1.0]},
        {"assistant_masks": [False, True, True, True], "labels": [5, -100, 7, 8]},
    ],
)
def test_ids_are_learnt_where_their_labels_and_masks_say(fields, prepared):
    made = prepared([{"input_ids": [1, 2]}, {"input_ids": [5, 6, 7, 8], **fields}])
    mask = made.store.train.mask[:].tolist()
    assert (mask[1], mask[3:], made.notices) == (1, [0, 1, 1], "")


@pytest.mark.parametrize(
    ("row", "named"),
    [
        ({"text": "a", "weight": 2}, "'weight'"),
        ({"text": "a", "split": "test"}, "'split'"),
        ({"text": "a", "instruction": "b", "output": "c"}, "'instruction'"),
        ({"text": None}, "null"),
        ({"input_ids": [1, 2], "position_ids": [0, 1]}, "'position_ids'"),
        ({"input_ids": [1, 2], "token_weights": [0, 1]}, "'token_weights'"),
        ({"prompt": "a", "completion": "b", "system": "c"}, "'system'"),
        ({"prompt": "a", "completion": ""}, "no answer to learn"),
        (PLAIN | {"system": "Another."}, "'system'"),
        (PLAIN | {"passage": "Background."}, "'passage'"),
        (PLAIN | {"documents": [{"text": "Background."}]}, "record's documents"),
        (PLAIN | {"chat_template_kwargs": {"think": True}}, "record's think"),
        ({"messages": [user("a", weight=1), answer("b")]}, "user turn has weight 1"),
        ({"messages": [user("a", name="Kim"), answer("b")]}, "message's 'name'"),
        ({"messages": [user("a"), answer("b", learn=False)]}, "message's 'learn'"),
        ({"messages": [user("a"), answer("b", reasoning="Why.")]}, "reasoning"),
    ],
)
def test_a_field_that_is_not_used_is_named(row, named, prepared):
    first = {"text": "a"} if row == {"text": None} else row
    assert named in prepared([first, row]).notices


def test_a_field_that_only_describes_is_listed_without_a_notice(prepared):
    made = prepared([{"text": "a", "url": "b", "dump": "c", "language_score": 1, "split": "train"}])
    assert not made.notices and "url, dump, language_score" in made.out


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": [user("a"), answer("b", weight=0.5)]}, "weight is 0.5"),
        ({"messages": [user([{"type": "image_url"}]), answer("b")]}, "'image_url'"),
        ({"messages": [user("a"), call("{x")]}, "not JSON"),
        ({"input_ids": [1, 2], "loss_mask": [1, 0.5]}, "0 and 1"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "has 1 values"),
        ({"input_ids": [1, 2, 3], "labels": [2, 3, -100]}, "not shifted"),
        ({"input_ids": [2**70]}, "whole numbers"),
        ({"prompt": "a", "chosen": "b"}, "'prompt', 'chosen'"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused(row, cause, prepared):
    assert cause in prepared([row], code=2)


@pytest.mark.parametrize(
    ("template", "turn", "named"),
    [
        (CHATML.replace("in messages", "in messages if m.role != 'system'"), answer("c"), "system"),
        (CHATML.replace("m.content", "m.content[:20]"), answer("word " * 9), "assistant"),
        (
            CHATML.replace("m.content", "m.content.split('k>')[-1]"),
            answer("<think>Why</think>c"),
            "think",
        ),
        (CHATML.replace("m.tool_calls or ", ""), call({"x": "y"}), "a tool call"),
        (CHATML.replace("tools or ", ""), answer("c"), "record's tools"),
    ],
)
def test_what_the_template_leaves_out_is_named(template, turn, named, prepared):
    row = {"messages": [SYSTEM, user("a"), turn], "tools": CALLING["tools"]}
    assert not prepared([row]).notices
    save_byte_tokenizer(chat_template=template)
    [notice] = prepared([row]).notices.splitlines()
    assert "leaves out" in notice and named in notice


def test_bos_and_eos_are_never_doubled(prepared):
    save_byte_tokenizer(
        bos="<s>", chat_template="{{ bos_token }}" + CHATML.replace("<|im_start|>", "")
    )
    assert prepared([{"text": f"<s>a{EOS}"}, {"text": "b"}]).text == f"<s>a{EOS}<s>b{EOS}"
    made = prepared([{"prompt": "<s>a", "completion": f"b{EOS}"}])
    assert (made.text, made.learnt) == (f"<s>ab{EOS}", f"b{EOS}")
    made = prepared([{"messages": [user("a"), answer("b<|im_end|>")]}])
    assert made.learnt == "b<|im_end|>" and made.text.count("<s>") == 1 and "twice" in made.notices


def test_inspect_shows_what_is_learnt_and_what_is_cut(prepared, minillm):
    rows = [{"messages": [user("\x1b[2J⟦"), answer("b" * size)]} for size in (1, 99, 1)]
    prepared(rows)
    out = minillm("inspect --data rows.jsonl --tokenizer bytes --seq-len 40").out
    assert "user\\n\\x1b[2J\\u27e6<|im_end|>\\n<|im_start|>assistant\\n⟦b<|im_end|>⟧\\n" in out
    facts = json.loads(minillm("inspect --data store --seq-len 40 --json").out)
    assert (facts["records"], facts["truncated"], facts["sequences"]) == (3, 1, 3)
    assert facts["record_tokens"] == {"least": 29, "mean": 62, "most": 127}
    assert facts["tokens cut off"] == 127 - 41
    assert facts["shown"][0][0]["runs"][-1] == {"text": "b" * 15, "learnt": True}
    err = minillm("train --data store --out run --n-layers 1 --seq-len 40 --steps 1").err
    assert "assistant\\n⟦bbb" in err
