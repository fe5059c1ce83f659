"""Sequences as the model will see them, for a person to read."""

import itertools
from collections.abc import Iterator, Sequence

from minillm_jax._base.errors import printable
from minillm_jax._data.batches.sequences import Stretch
from minillm_jax._data.text.tokenizer import Tokenizer

OPEN, CLOSE = (
    "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}",
    "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}",
)
LEGEND = f"what is learnt stands between {OPEN} and {CLOSE}"


def runs_of(stretch: Stretch, tokenizer: Tokenizer | None) -> Iterator[tuple[str, bool]]:
    """The text of each run of tokens, and whether it is learnt. The first token never is."""
    ids = stretch.ids.tolist()
    learnt = [False, *([True] * (len(ids) - 1) if stretch.mask is None else stretch.mask[1:] > 0)]
    start = 0
    for is_learnt, run in itertools.groupby(learnt):
        end = start + len(list(run))
        if tokenizer is None or max(ids) >= tokenizer.vocab_size:
            text = " ".join(map(str, ids[start:end])) + (" " if not is_learnt else "")
            text = (" " if start and not is_learnt else "") + text
        else:  # After the token before it, since a decoder may treat a start specially.
            before, whole, own = (
                tokenizer.decode(ids[first:last], special=True)
                for first, last in (
                    (max(start - 1, 0), start),
                    (max(start - 1, 0), end),
                    (start, end),
                )
            )
            text = whole[len(before) :] if whole.startswith(before) else own
        yield text, bool(is_learnt)
        start = end


def shown(
    stretches: Sequence[Stretch], tokenizer: Tokenizer | None, longest: int | None = None
) -> str:
    """A line for each example of a packed sequence. A run past `longest` loses its middle."""

    def marked(text: str, is_learnt: bool) -> str:
        if longest and len(text) > longest:
            text = f"{text[: longest // 2]} [...] {text[-(longest // 2) :]}"
        text = printable(text).replace(OPEN, ascii(OPEN)[1:-1]).replace(CLOSE, ascii(CLOSE)[1:-1])
        return OPEN + text + CLOSE if is_learnt else text

    return "\n".join("".join(itertools.starmap(marked, runs_of(x, tokenizer))) for x in stretches)
