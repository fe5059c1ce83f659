"""A store made by several jobs: each writes a whole store, and one more file lists them."""

import dataclasses
import hashlib
import re
import secrets
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

from etils import epath

from minillm_jax._base.errors import require, some_of, validated
from minillm_jax._data.report import Report
from minillm_jax._data.store.store import HEADER, Store, joined_splits, open_store, tokenizer_in
from minillm_jax._io.documents import read_versioned
from minillm_jax._io.paths import children, exists, is_local, kind_of, to_json, write_whole
from minillm_jax._io.transfer import require_complete

FORMAT_VERSION = 1
LIST = "shards.json"
MOST = 99_999
AT_ONCE = 32


@dataclass(frozen=True)
class Shard:
    number: int
    count: int

    @classmethod
    def parse(cls, text: str) -> "Shard":
        match = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", text)
        number, count = map(int, match.groups()) if match else (0, 0)
        require(
            number < count <= MOST,
            f"--shard is {text!r}; give NUMBER/COUNT, from 0/8 to 7/8 for eight, and at most "
            f"{MOST:,}.",
        )
        return cls(number, count)

    @property
    def name(self) -> str:
        return f"shard-{self.number:05}-of-{self.count:05}"

    def share_of(self, before: int, size: int, total: int) -> tuple[Fraction, Fraction]:
        """The part of a file that falls to it. Each has the same share of all the files' bytes."""
        start, end = (Fraction(at * total, self.count) for at in (self.number, self.number + 1))
        first, last = (min(max(x - before, Fraction(0)) / size, Fraction(1)) for x in (start, end))
        return first, last


@dataclass(frozen=True)
class ShardList:
    plan: str
    shards: list[str]


def read_list(folder: epath.Path) -> ShardList:
    return validated(ShardList, read_versioned(folder / LIST, FORMAT_VERSION), folder / LIST)


def require_free(folder: epath.Path, plan: str, force: bool) -> None:
    names = [name for name in children(folder) if not re.match(r"\.|shard-\d+-of-\d+$", name)]
    require(
        kind_of(folder) != "file" and (LIST in names or not names),
        f"{folder} is not a store of shards; choose another path.",
    )
    require(
        force or not names or read_list(folder).plan == plan,
        f"{folder} has shards of other files or settings; choose another path, or run every job "
        "again with --force.",
    )


def write_list(folder: epath.Path, plan: str, count: int) -> None:
    """Every job writes the same, so none has to be first or last."""
    wanted = ShardList(plan, [Shard(number, count).name for number in range(count)])
    if exists(folder / LIST) and read_list(folder) == wanted:
        return
    own = folder / (f".{secrets.token_hex(8)}.json" if is_local(folder) else LIST)
    write_whole(own, to_json({"format_version": FORMAT_VERSION, **dataclasses.asdict(wanted)}))
    if is_local(folder):
        Path(own).replace(folder / LIST)


def open_shards(folder: epath.Path) -> Store:
    listed = read_list(folder)

    def opened(name: str) -> Store | None:
        if not exists(folder / name / HEADER):
            return None
        require_complete(folder / name)
        store = open_store(folder / name, is_a_shard=True)
        return store if store.header and store.header.plan == listed.plan else None

    with ThreadPoolExecutor(AT_ONCE) as pool:
        found = dict(zip(listed.shards, pool.map(opened, listed.shards), strict=True))
    missing = [name for name, store in found.items() if store is None]
    require(
        not missing,
        f"{folder} lacks {len(missing)} of its {len(found)} shards, or has them from another "
        f"command: {some_of(missing)}. Run those jobs.",
    )
    stores = [store for store in found.values() if store]
    headers, report = [store.header for store in stores if store.header], Report()
    for header in headers:
        report.add(header.report)
    train = joined_splits([store.train for store in stores])
    require(train, f"The data in {folder} is empty: there is nothing in it to learn.")
    assert train is not None
    fingerprints = " ".join(store.fingerprint for store in stores).encode()
    whole = dataclasses.replace(
        headers[0],
        shortest=min(header.shortest for header in headers if header.entries),
        longest=max(header.longest for header in headers),
        report=report,
    )
    return Store(
        train,
        joined_splits([store.validation for store in stores if store.validation]),
        tokenizer_in(folder / listed.shards[0]),
        max(store.largest_id for store in stores),
        hashlib.sha256(fingerprints).hexdigest()[:32],
        whole,
    )
