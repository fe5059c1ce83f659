"""Chat templates in the shapes of several families, written for these tests.

`START` and `END` stand around what is to be learnt. The test takes them out of the template that
the product gets, and has transformers render them to see where the answers are.
"""

START, END = "\ue010", "\ue011"
SPECIAL = ("<t>", "</t>", "<eom>", "<call>", "<ret>", "<u>", "<a>")

CALLS = (
    "{% for c in m.tool_calls or [] %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
TOOLS = "{% if tools %}Tools: {{ tools | tojson(indent=1) }}{% endif %}"
IS_ANSWER = "{% if m.role == 'assistant' %}"
PROMPT = "{% if add_generation_prompt %}<t>assistant\n{% endif %}"


def joined(*lines):
    marked = "".join(lines).replace("«", START).replace("»", END)
    return marked.replace("\n", "{{ '\\n' }}")  # Jinja would trim one that follows a block.


TEMPLATES = {
    "headers": joined(
        TOOLS + "{% for m in messages %}<t>{{ m.role }}\n",
        IS_ANSWER + "«{{ m.content }}" + CALLS + "</t>»{% else %}{{ m.content }}</t>{% endif %}\n",
        "{% endfor %}" + PROMPT,
    ),
    "brackets, with the system message in the last question": joined(
        "{{ bos_token }}{% set ns = namespace(last=0) %}",
        "{% for m in messages %}{% if m.role == 'user' %}{% set ns.last = loop.index %}{% endif %}",
        "{% endfor %}{% for m in messages %}{% if m.role == 'user' %}",
        "{% if loop.index == ns.last %}" + TOOLS + "{% endif %}[INST] ",
        "{% if loop.index == ns.last and messages[0].role == 'system' %}{{ messages[0].content }}",
        "{% endif %}{{ m.content }} [/INST]{% elif m.role == 'tool' %}[RESULT]{{ m.content }}",
        "{% elif m.role == 'assistant' %}«{{ m.content | trim }}" + CALLS + "{{ eos_token }}»",
        "{% endif %}{% endfor %}",
    ),
    "a sliced list, and another ending for calls": joined(
        "{{ bos_token }}" + TOOLS + "{% if messages[0].role == 'system' %}",
        "<t>system\n\n{{ messages[0].content | trim }}</t>{% set messages = messages[1:] %}",
        "{% endif %}{% for m in messages %}<t>{{ m.role }}\n\n{% if m.tool_calls %}",
        "«{{ m.content }}" + CALLS + "<eom>»{% elif m.role == 'assistant' %}",
        "«{{ m.content | trim }}</t>»{% else %}{{ m.content | tojson }}</t>{% endif %}{% endfor %}",
        "{% if add_generation_prompt %}<t>assistant\n\n{% endif %}",
    ),
    "reasoning in the last turn only, and results in groups": joined(
        TOOLS + "{% for m in messages %}" + IS_ANSWER + "<t>assistant\n«{% if loop.last %}",
        "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}" + CALLS,
        "</t>»\n{% elif m.role == 'tool' %}{% if loop.previtem.role != 'tool' %}<t>user{% endif %}",
        "\n{{ m.content }}{% if loop.last or loop.nextitem.role != 'tool' %}</t>\n{% endif %}",
        "{% else %}<t>{{ m.role }}\n{{ m.content }}</t>\n{% endif %}{% endfor %}" + PROMPT,
    ),
    "the header in the turn before, and calls that are counted": joined(
        TOOLS + "{% set ns = namespace(calls=0) %}{% for m in messages %}" + IS_ANSWER,
        "«{{ m.content }}{% if m.tool_calls %}{% set ns.calls = ns.calls + 1 %}#{{ ns.calls }}",
        CALLS + "{% endif %}{{ eos_token }}»{% else %}<u>{{ m.content }}",
        "{% if m.role == 'user' %}<a>{% endif %}{% endif %}{% endfor %}",
    ),
    "an EOS after the last turn": joined(
        TOOLS + "{% for m in messages %}<t>{{ m.role }}\n" + IS_ANSWER + "«{{ m.content }}" + CALLS,
        "</t>»{% else %}{{ m.content }}</t>{% endif %}\n{% endfor %}",
        "{% if add_generation_prompt %}<t>assistant\n{% else %}{{ eos_token }}{% endif %}",
    ),
    "channels, and a result that needs its call": joined(
        TOOLS + "{% set ns = namespace(name=none) %}{% for m in messages %}{% if m.tool_calls %}",
        "{% set ns.name = m.tool_calls[0].function.name %}<t>assistant« to={{ ns.name }}:",
        "{{ m.content }}" + CALLS + "<call>»{% elif m.role == 'assistant' %}<t>assistant«",
        "{% if m.thinking %} analysis:{{ m.thinking }}</t><t>assistant{% endif %}",
        " final:{{ m.content }}{{ '<ret>' if loop.last else '</t>' }}»{% elif m.role == 'tool' %}",
        "{% if not ns.name %}{{ raise_exception('No call.') }}{% endif %}",
        "<t>{{ ns.name }}:{{ m.content }}</t>{% else %}<t>{{ m.role }}:{{ m.content }}</t>",
        "{% endif %}{% endfor %}{% if add_generation_prompt %}<t>assistant{% endif %}",
    ),
    "a loop over numbers, with a macro": joined(
        "{% macro said(m) %}{{ m.content }}" + CALLS + "{% endmacro %}" + TOOLS,
        "{% for i in range(messages | length) %}{% set m = messages[i] %}",
        "Round {{ i }}, {{ m.role | upper }}: " + IS_ANSWER + "«{{ said(m) }}{{ eos_token }}»",
        "{% else %}{{ said(m) }}{% endif %}\n{% endfor %}",
    ),
    "each turn closed by the next": joined(
        TOOLS + "{% for m in messages %}{% if not loop.first %}</t>",
        "{% if loop.previtem.role == 'assistant' %}»{% endif %}\n{% endif %}<t>{{ m.role }}\n",
        IS_ANSWER + "«{% endif %}{{ m.content }}" + CALLS + "{% endfor %}</t>",
        "{% if messages[-1].role == 'assistant' %}»{% endif %}\n" + PROMPT,
    ),
    "results inside the turn that called": joined(
        TOOLS + "{% for m in messages %}{% if m.tool_calls %}<t>assistant\n«" + CALLS + "<ret>»",
        "{% set ns = namespace(go=true) %}{% for r in messages[loop.index:] %}",
        "{% if ns.go and r.role == 'tool' %}<u>{{ r.content }}<u>{% else %}{% set ns.go = false %}",
        "{% endif %}{% endfor %}{% elif m.role == 'assistant' %}<t>assistant\n«{{ m.content }}",
        "</t>»{% elif m.role != 'tool' %}<t>{{ m.role }}\n{{ m.content }}</t>{% endif %}",
        "{% endfor %}" + PROMPT,
    ),
    "two tokens that close a turn": joined(
        TOOLS + "{% for m in messages %}<t>{{ m.role }}\n" + IS_ANSWER + "«{{ m.content }}" + CALLS,
        "</t>{{ eos_token }}»{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}",
        PROMPT,
    ),
    "all in one string": joined(
        "{% set all %}" + TOOLS + "{% for m in messages %}<t>{{ m.role }}\n" + IS_ANSWER,
        "«{{ m.content }}" + CALLS + "</t>»{% else %}{{ m.content }}</t>{% endif %}\n{% endfor %}",
        "{% endset %}{{ all }}" + PROMPT,
    ),
}
