"""NumPy's and Python's random generators: where their state lies, and how to put it back.

Neither promises the layout of its objects in memory, so that is found by experiment. Native code
draws only from a class for which the experiment comes out as expected.
"""

from __future__ import annotations

import ctypes
import functools
import pickle
import random
import struct
from typing import Any

import numpy as np

#: Only these very classes. A subclass may draw in a way of its own.
CLASSES = (np.random.Generator, np.random.RandomState, random.Random)
#: A Mersenne Twister has 624 words and a position, of four bytes each.
_TWISTER_BYTES = 625 * 4
#: A `RandomState` has the address of its bits, then whether it has a spare Gaussian, and that one.
_SPARE = struct.Struct("i4xd")
_POINTER = ctypes.sizeof(ctypes.c_void_p)


def _find(thing: Any, pattern: bytes) -> int | None:
    found = ctypes.string_at(id(thing), type(thing).__basicsize__).find(pattern)
    return found if found > 0 else None


@functools.cache
def _offset(cls: type) -> int | None:
    """How far into a `RandomState` or a `random.Random` the state lies that samplers take."""
    if cls is random.Random:
        *words, position = (probe := random.Random(0)).getstate()[1]
        return _find(probe, struct.pack("i624I", position, *words))
    legacy = np.random.RandomState(0)
    legacy.standard_normal()
    spare = _find(legacy, _SPARE.pack(*legacy.get_state()[3:]))  # type: ignore[index]
    return spare and spare - _POINTER


def has_known_layout(cls: type) -> bool:
    return cls is np.random.Generator or _offset(cls) is not None


def address_of(generator: Any) -> int:
    """What native samplers take. No other generator has the same, unless it shares the state."""
    if type(generator) is np.random.Generator:
        return generator.bit_generator.ctypes.bit_generator.value
    cls: type = type(generator)
    return id(generator) + (_offset(cls) or 0)


def _bits_of(generator: Any) -> Any:
    return generator._bit_generator if type(generator) is not random.Random else None


def lock_of(generator: Any) -> Any:
    """None for Python's, which has only the interpreter's own."""
    return (bits := _bits_of(generator)) and bits.lock


def _memory(generator: Any) -> list[tuple[int, int]] | None:
    """All the state of a usual `RandomState`, which `get_state` takes 40 microseconds to copy."""
    bits, offset = _bits_of(generator), _offset(np.random.RandomState)
    if type(generator) is np.random.RandomState and type(bits) is np.random.MT19937 and offset:
        spare = id(generator) + offset + _POINTER
        return [(bits.ctypes.state_address, _TWISTER_BYTES), (spare, _SPARE.size)]
    return None


def state_of(generator: Any) -> Any:
    """Equal states give equal numbers."""
    if memory := _memory(generator):
        return [ctypes.string_at(*part) for part in memory]
    if type(generator) is random.Random:
        return generator.getstate()
    is_legacy = type(generator) is np.random.RandomState
    return pickle.dumps(generator.get_state(False) if is_legacy else generator.bit_generator.state)


def restore(generator: Any, state: Any) -> None:
    if memory := _memory(generator):
        with lock_of(generator):
            for (address, size), contents in zip(memory, state):
                ctypes.memmove(address, contents, size)
    elif type(generator) is random.Random:
        generator.setstate(state)
    elif type(generator) is np.random.RandomState:
        generator.set_state(pickle.loads(state))
    else:
        generator.bit_generator.state = pickle.loads(state)
