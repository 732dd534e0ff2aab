"""`rlx.clear_caches`."""

import gc

from rlx import cache


def clear_caches() -> None:
    """Forget all compiled code, and give back the memory of every device's buffer pool.

    Arrays stay valid, and functions compile again when they are next called. The disk cache stays.
    """
    cache.clear_memory()
    # Executables refer to themselves, and what they hold goes back to a pool when they are freed.
    gc.collect()
    cache.clear_memory()
