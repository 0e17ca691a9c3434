"""A process-wide allocator setting, which only the command line and MONAI's runner apply."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def reuse_freed_memory() -> None:
    """Stop glibc from returning each step's tensors to the system, which makes the next step page-fault them in."""
    if platform.libc_ver()[0] == "glibc":
        for option, byte_count in ((_M_MMAP_THRESHOLD, 2**25), (_M_TRIM_THRESHOLD, 2**29)):
            ctypes.CDLL(None).mallopt(option, byte_count)
