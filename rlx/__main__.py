"""`python -m rlx`: the versions in use, the devices found, and what each absent one lacks."""

import platform
from importlib import metadata

from rlx import cache
from rlx.errors import DeviceError
from rlx.runtime.registry import BACKENDS, devices, get_device

PACKAGES = ("rlx", "numpy", "ml_dtypes", "jax", "jaxlib", "triton", "cuda-bindings", "hip-python")


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _status(name: str | None) -> str:
    try:
        device = get_device(name)
    except DeviceError as error:
        return " ".join(f"absent. {error.what} {error.hint}".split())
    return "found" if name else device.name


def main() -> None:
    print(f"{'python':15}{platform.python_version()}, {platform.system()} {platform.machine()}")
    for package in PACKAGES:
        print(f"{package:15}{_version(package)}")
    print()
    for name in dict.fromkeys([*devices(), *BACKENDS]):
        print(f"{name:15}{_status(name)}")
    print(f"\n{'default':15}{_status(None)}")
    print(f"{'cache':15}{cache.folder()}")


if __name__ == "__main__":
    main()
