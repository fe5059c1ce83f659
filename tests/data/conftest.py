from pathlib import Path
from typing import NamedTuple

import pytest

from minillm_jax._data.store.prepared import open_prepared
from minillm_jax._data.store.store import Store
from tests.data.words import CHATML, save_byte_tokenizer
from tests.support import write_lines


class Prepared(NamedTuple):
    store: Store
    out: str
    notices: str

    @property
    def text(self):
        return self.store.tokenizer.decode(self.store.train.tokens[:], special=True)

    @property
    def held_out(self):
        return self.store.tokenizer.decode(self.store.validation.tokens[:], special=True)

    @property
    def learnt(self):
        split = self.store.train
        return self.store.tokenizer.decode(split.tokens[:][split.mask[:] > 0], special=True)


@pytest.fixture
def prepared(minillm):
    """Prepares rows or files with the tokenizer in `bytes`. A refusal gives its message."""

    def call(data, flags="--validation-fraction 0", code=0):
        if not Path("bytes").exists():
            save_byte_tokenizer(chat_template=CHATML)
        source = data if isinstance(data, str) else write_lines("rows.jsonl", data)
        line = f"prepare {source} --out store --force --tokenizer bytes {flags}"
        _, out, err = minillm(line, code=code)
        notices = "\n".join(x for x in err.splitlines() if not x.startswith("Tokenising"))
        return notices if code else Prepared(open_prepared("store"), out, notices)

    return call
