"""Texts on which two ways of running one tokenizer part, if they part at all."""

PROBES = (
    "In 2024 there were 100 rooms, and 3.14159  7   86400.",
    " Hello world! It's I'LL we've (don't) --- a_b x=1;",
    "  two\n\n\tlines \r\n   and trailing space  ",
    "def f(x):\n    return x**2  # 0x1F\n\n\n",
    "café cafe\u0301 \ufb01ne \uff21\uff11 Ünï 你好 привет ١٢٣ 🙂\u00a0\u2003end",
    "1",
)
ORDINARY = (
    "The quick brown fox, 12 years old in 2024, didn't pay $1500 (or 37.5%) for it.",
    'A list:\n\n- one item;\n- another one.\n\n"Is it?" she said. self.value = f(x_1)[0]\n',
    "Title\n=====\n\nIt is so.  For example:\n\n   if a:\n       b()\n\n* the end\n  of it",
)
"""The texts that nearly every document is like."""
