"""TensorBoard's file format, as far as scalars need it. The libraries for it import PyTorch.

A file is a series of TFRecords, each of which holds one `Event` as a protocol buffer.
"""

import struct
import time
from collections.abc import Mapping

import numpy as np


def start(step: int) -> bytes:
    """What a file begins with. TensorBoard then drops what it has from `step` on."""
    version, session_start = _field(3, b"brain.Event:2"), _field(7, b"\x08\x01")
    return _event(0, version) + _event(step, session_start)


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    with np.errstate(over="ignore"):  # A number past float32's range is shown as infinite.
        numbers = {tag: np.array(x, "<f4").tobytes() for tag, x in values.items()}
    tagged = (_field(1, tag.encode()) + b"\x15" + number for tag, number in numbers.items())
    return _event(step, _field(5, b"".join(_field(1, one) for one in tagged)))


def _event(step: int, content: bytes) -> bytes:
    event = b"\x09" + struct.pack("<d", time.time()) + b"\x10" + _varint(step) + content
    return b"".join(part + _checksum(part) for part in (struct.pack("<Q", len(event)), event))


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and shifted as TFRecord asks."""
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
