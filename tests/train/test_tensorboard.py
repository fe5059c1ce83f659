import struct
from pathlib import Path

import numpy as np
import pytest

from minillm_jax._train.logs.tensorboard import Board

event_pb2 = pytest.importorskip("tensorboardX.proto.event_pb2")
record_writer = pytest.importorskip("tensorboardX.record_writer")


def events_in(data):
    while data:
        [length] = struct.unpack_from("<Q", data)
        for start, end in ((0, 8), (12, 12 + length)):
            checksum = record_writer.masked_crc32c(data[start:end])
            assert struct.unpack_from("<I", data, end) == (checksum,)
        yield event_pb2.Event.FromString(data[12 : 12 + length])
        data = data[16 + length :]


def test_another_library_reads_the_log():
    board, values = Board(Path(), 299), {"loss": 2.5, "größe/" + "x" * 200: 7, "huge": 1e300}
    board.write({"step": 300} | values)
    board.close()
    [file] = Path("tensorboard").glob("events.out.tfevents.*")
    version, start, row = events_in(file.read_bytes())
    assert version.file_version == "brain.Event:2"
    assert (start.step, start.session_log.status) == (300, event_pb2.SessionLog.START)
    assert row.step == 300 and row.wall_time > 1e9
    assert {x.tag: x.simple_value for x in row.summary.value} == values | {"huge": np.inf}
