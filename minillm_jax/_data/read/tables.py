"""The rows of a JSON, CSV, Parquet or Arrow file."""

import collections
import contextlib
import csv
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from minillm_jax._base.errors import InputError, log, require
from minillm_jax._data.read.fields import FIELDS
from minillm_jax._data.read.files import LONGEST_RECORD, DataFile, too_long
from minillm_jax._data.read.json_values import FILLED, Value, json_values, without_repeats
from minillm_jax._data.read.splits import split_in

ROWS_AT_ONCE = 256
NOT_LIKE_JSON = re.compile(r"\b(\w*binary\w*|timestamp|date\d+|time\d+|duration)\b(?!:)")
BYTES_AT_ONCE = 2**24


class Row(NamedTuple):
    where: str
    content: str | dict[str, Any]
    """A line of JSON stays unparsed, so that any core can parse it."""
    size: int
    has_every_field: bool = False
    """Arrow gives each object the fields of all the others, as nulls."""

    def fields(self) -> dict[str, Any]:
        if not isinstance(self.content, str):
            return self.content
        try:
            row = json.loads(self.content, object_pairs_hook=without_repeats)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", error)
            raise InputError(f"not a JSON object ({cause}); write one object a line.") from None
        require(isinstance(row, dict), "not a JSON object; write one object a line.")
        return row


def read_rows(file: DataFile) -> Iterator[Row]:
    if file.form == "json":
        return _json_rows(file)
    return _csv_rows(file) if file.form in ("csv", "tsv") else _arrow_rows(file)


def _json_rows(file: DataFile) -> Iterator[Row]:
    start = next(filter(None, map(FILLED.search, file.blocks())), None)
    if start and start[0] == "{":
        # Files that were joined keep their byte-order marks.
        numbered = ((at, line.removeprefix("\ufeff")) for at, line in file.lines())
        lines = ((at, line) for at, line in numbered if line.strip())
        first = list(itertools.islice(lines, 2))
        if len(first) == 2 and _are_json_lines(first[0][1].strip(), first[1][1]):
            for number, line in itertools.chain(first, lines):
                yield Row(f"{file.name}, line {number}", line, len(line))
            return
    yield from _json_document(file)


def _are_json_lines(first: str, second: str) -> bool:
    """Even if one of the two is damaged."""
    return first.endswith("}") or second.startswith('{"')


def _json_document(file: DataFile) -> Iterator[Row]:
    """An array of records, an object that holds one, or records with nothing around them."""
    values = json_values(file)
    first = list(itertools.islice(values, 2))
    if len(first) == 1 and not first[0].is_in_an_array:
        records, size = _records_in(first[0].content, file), first[0].size
        first = [Value(record, size // len(records), True) for record in records]
    for number, (record, size, _) in enumerate(itertools.chain(first, values), 1):
        where = f"{file.name}, record {number}"
        require(
            isinstance(record, dict),
            f'{where}: not a JSON object, such as {{"text": ...}} or {{"messages": [...]}}.',
        )
        yield Row(where, record, size)


def _records_in(value: Any, file: DataFile) -> list[Any]:
    require(
        not _is_by_column(value),
        f"{file.name} is a table by columns or by index; save one object for each record, as "
        'pandas does with to_json(orient="records").',
    )
    if not isinstance(value, dict) or value.keys() & set(FIELDS):
        return [value]
    lists = [name for name, x in value.items() if isinstance(x, list) and x and type(x[0]) is dict]
    require(
        not any(map(split_in, lists)) or lists == ["train"],
        f"{file.name} holds the splits {', '.join(lists)}; save each in a file of its own.",
    )
    is_wrapper = len(lists) == 1 and lists[0] in ("data", "rows", "records", "examples", "train")
    if is_wrapper and (beside := value.keys() - {*lists, "version", "meta", "metadata", "schema"}):
        raise InputError(
            f"{file.name} has {', '.join(sorted(beside))} beside its {lists[0]}, and no record "
            "would get that; save the array alone."
        )
    return value[lists[0]] if is_wrapper else [value]


def _is_by_column(value: Any) -> bool:
    def is_numbered(part: Any) -> bool:
        return isinstance(part, dict) and bool(part) and all(map(str.isdecimal, part))

    if not isinstance(value, dict) or not value:
        return False
    texts = [value[x] for x in ("text", "prompt", "instruction") if isinstance(value.get(x), list)]
    has_columns = any(x and isinstance(x[0], str) and x[0][:1] != "{" for x in texts)
    by_number = is_numbered(value) or all(map(is_numbered, value.values()))
    return has_columns or by_number or {"columns", "data"} <= value.keys()


def _csv_rows(file: DataFile) -> Iterator[Row]:
    header: list[str] = []
    for number, cells in _csv_lines(file):
        where = f"{file.name}, line {number}"
        if not header:
            header = [x.lower() if x.lower() in FIELDS else x for x in map(str.strip, cells)]
            twice = [
                name for name, times in collections.Counter(header).items() if name and times > 1
            ]
            require(not twice, f"{where}: the column {''.join(twice[:1])!r} is there twice.")
            continue
        require(
            len(cells) >= len(header) - header.count("") and not any(cells[len(header) :]),
            f"{where} has {len(cells)} cells, and the header {header!r:.200} has {len(header)}. "
            "The header must come first, and a cell that holds the separator needs quotes.",
        )
        if cells != header:  # Files that were joined keep their headers.
            yield Row(where, dict(zip(header, cells, strict=False)), sum(map(len, cells)))


def _csv_lines(file: DataFile) -> Iterator[tuple[int, list[str]]]:
    """Yields the lines that are not empty, with their numbers."""
    first = next((line for _, line in file.lines() if line.strip()), "")
    stated = re.fullmatch(r'"?sep=(.)"?\n', first)  # Excel's way to name the separator.
    usual = "\t" if file.form == "tsv" else ",;\t|"
    separator = stated[1] if stated else max(usual, key=re.sub(r'"[^"]*"', "", first).count)
    quoting: Any = (
        csv.QUOTE_NONE if separator == "\t" and not _is_quoted(file) else csv.QUOTE_MINIMAL
    )
    for number, cells in _csv_records(file, separator, quoting):
        if any(map(str.strip, cells)) and not (stated and number == 1):
            yield number, cells


class _UnpairedQuotes(InputError):
    pass


def _csv_records(file: DataFile, separator: str, quoting: Any) -> Iterator[tuple[int, list[str]]]:
    number, size = 1, 0

    def lines() -> Iterator[str]:
        nonlocal size
        for _, line in file.lines(newline=""):
            if (size := size + len(line)) > LONGEST_RECORD:
                raise InputError(too_long(f"{file.name}, line {number}"))
            yield line

    csv.field_size_limit(LONGEST_RECORD)
    reader = csv.reader(lines(), delimiter=separator, quoting=quoting, strict=True)
    try:
        for cells in reader:
            yield number, cells
            number, size = reader.line_num + 1, 0
    except csv.Error as error:
        raise _UnpairedQuotes(
            f"{file.name}, line {number}: the quotes do not pair up ({error}). Put a cell that "
            "starts with a quote in quotes, and double those inside it."
        ) from None


@functools.lru_cache(1024)
def _is_quoted(file: DataFile) -> bool:
    """Spreadsheets quote the cells of a TSV file, and many scripts do not."""
    try:
        records = _csv_records(file, "\t", csv.QUOTE_MINIMAL)
        spanning = sum("\t" in cell and "\n" in cell for _, cells in records for cell in cells)
    except _UnpairedQuotes:
        log.warning("The quotes in %s do not pair up, so they are read as text.", file.name)
        return False
    if spanning:
        log.warning(
            "In %s, %d quoted cells hold both tabs and line breaks. If its quotes are just text, "
            "rows have been merged; save it as JSON Lines.",
            file.name,
            spanning,
        )
    return True


def _arrow_rows(file: DataFile) -> Iterator[Row]:
    import pyarrow  # Slow to import.

    number = 0
    try:
        with contextlib.ExitStack() as stack:
            for batch in _arrow_batches(file, stack):
                # No field that we use is a picture or a time, and some cannot be converted.
                opaque = {
                    column.name: str(column.type)
                    for column in batch.schema
                    if column.name not in FIELDS and NOT_LIKE_JSON.search(str(column.type))
                }
                plain = batch.drop_columns(list(opaque))
                step = _rows_at_once(plain.nbytes, len(plain), file)
                for at in range(0, len(plain), step):
                    part = plain.slice(at, step)
                    size = part.nbytes // len(part)
                    for row in part.to_pylist(maps_as_pydicts="strict"):
                        number += 1
                        yield Row(f"{file.name}, row {number}", row | _unread(opaque), size, True)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError, KeyError) as error:
        raise InputError(
            f"{file.name} is not a whole {file.form.title()} file ({error}); copy it again."
        ) from None


def _rows_at_once(size: int, rows: int, file: DataFile) -> int:
    require(size <= LONGEST_RECORD * max(rows, 1), too_long(file.name))
    return min(max(BYTES_AT_ONCE * rows // max(size, 1), 1), ROWS_AT_ONCE)


def _unread(types: dict[str, str]) -> dict[str, Any]:
    return {name: {"type": kind} for name, kind in types.items()}


def _arrow_batches(file: DataFile, stack: contextlib.ExitStack) -> Iterator[Any]:
    import pyarrow.ipc
    import pyarrow.parquet

    with file.path.open("rb") as raw:
        start = raw.read(6)
    # `.parquet.gzip` is a name for a file that is compressed inside.
    source = stack.enter_context(file.path.open("rb") if start[:4] == b"PAR1" else file.open())
    if file.form == "parquet":
        table = pyarrow.parquet.ParquetFile(source, buffer_size=2**20, pre_buffer=False)
        groups = map(table.metadata.row_group, range(table.num_row_groups))
        steps = (_rows_at_once(x.total_byte_size, x.num_rows, file) for x in groups if x.num_rows)
        return table.iter_batches(min(steps, default=1))
    if start != b"ARROW1":
        return iter(pyarrow.ipc.open_stream(source))
    reader = pyarrow.ipc.open_file(source)
    return map(reader.get_batch, range(reader.num_record_batches))
