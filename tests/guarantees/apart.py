"""A pytest plug-in that gives each argument, result and constant an allocation of its exact size.

A sanitizer only sees an access that leaves an allocation, and the pool rounds sizes up. The
arena stays one allocation, so an overrun from one of its buffers into the next is still hidden.
"""

from rlx.runtime.gpu import device


def pytest_configure():
    device.block_size = lambda nbytes: max(nbytes, 1)
