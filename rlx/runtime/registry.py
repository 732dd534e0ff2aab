"""Devices by name."""

from __future__ import annotations

import functools

from rlx.errors import DeviceError
from rlx.runtime.device import Device
from rlx.runtime.reference import ReferenceDevice


@functools.cache
def get_device(name: str | None = None, backend: str | None = None) -> Device:
    """The device called `name`, or the default one. Each is made once."""
    if name in (None, "reference"):
        return ReferenceDevice()
    raise DeviceError(f"There is no device {name!r}.")
