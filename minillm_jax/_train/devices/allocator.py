"""Keeps a CPU step's scratch memory between steps.

XLA allocates it anew for each step, and glibc gives a block of that size back to the kernel, so
each step would fault all its pages in again. That can take as long as the arithmetic.
"""

import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4


def allocate_on_this_thread() -> None:
    """Only the main thread's heap can hold a large block. No effect once JAX has started."""
    import jax

    jax.config.update("jax_cpu_enable_async_dispatch", False)


def keep_freed_memory() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**31 - 1)


def release_freed_memory() -> None:
    """Other work splits up the kept block, and the next step would hold a second one beside it."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
