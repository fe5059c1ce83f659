"""XLA's CPU backend allocates a step's scratch memory anew each time, and glibc gives a block of
that size back to the kernel. Every step would then fault all its pages in again."""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX, M_ARENA_MAX = -1, -4, -8


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        for option, value in ((M_MMAP_MAX, 0), (M_TRIM_THRESHOLD, 2**31 - 1), (M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(option, value)
