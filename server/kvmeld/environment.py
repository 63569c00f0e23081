"""Settings that PyTorch's libraries read from the environment of a process that computes."""

import os

# oneDNN keeps a kernel for each size of batch, and would grow by 600 MB before dropping any.
_KERNEL_CACHES = dict.fromkeys(("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"), "128")


def bound_kernel_caches() -> None:
    """For this process, before it first multiplies, and for those that it starts."""
    os.environ.update(_KERNEL_CACHES | dict(os.environ))
