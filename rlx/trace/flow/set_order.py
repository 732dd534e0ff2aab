"""The order in which CPython would give the items of a set to which they were added one by one.

The language leaves it open, but programs such as `for label in set(y)` are compared with its own.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from rlx import ir
from rlx.ir import Value, ops
from rlx.ir.types import INT64

_UINT64 = np.dtype(np.uint64)
#: A number's hash is its value modulo this prime.
_MODULUS = 2**61 - 1
#: The constants by which the hash of a tuple is mixed.
_PRIMES = 11400714785074694791, 14029467366897019727, 2870177450012600261
#: A set's first table has this many slots, and a search tries this many neighbours before it jumps.
_FIRST_SIZE, _NEIGHBOURS = 8, 9
#: A table is made for four times its items, or past this many for twice.
_MANY_ITEMS = 50_000


def _hash_of_number(word: Value, is_fraction: Value) -> Value:
    """The `word` is a whole number, or the bits of a float."""
    digits, shift = word & (2**52 - 1) | 2**52, ((word >> 52 & 2047) - 1075) % 61
    turned = (digits << shift) & _MODULUS | digits >> (61 - shift)
    size = ops.where(is_fraction, turned, ops.absolute(word) % _MODULUS)
    signed = ops.where(word < 0, -size, size)
    return ops.bitcast(ops.where(ops.equal(signed, -1), -2, signed), dtype=_UINT64)


def hash_of(pattern: Any, parts: Iterator[tuple[Value, Value]]) -> Value:
    """That of a key whose tuples nest as `pattern` does. A string's differs from run to run."""
    if not isinstance(pattern, tuple):
        return _hash_of_number(*next(parts))
    mixed: Value = ir.constant(_PRIMES[2], _UINT64)
    for inner in pattern:
        mixed = mixed + hash_of(inner, parts) * _PRIMES[1]
        mixed = (mixed << 31 | mixed >> 33) * _PRIMES[0]
    return mixed + (len(pattern) ^ _PRIMES[2] ^ 3527539)


def _get(array: Value, position: Value) -> Value:
    return ir.reshape_to(ir.slice_axis(array, 0, position, 1), ())


def _put(array: Value, position: Value, value: Value | int) -> Value:
    return ir.update_axis(array, ir.reshape_to(ir.index(value), (1,)), 0, position)


def _free_slot(slots: Value, size: Value, hashed: Value) -> Value:
    def step(_: Value, start: Value, tried: Value, noise: Value) -> Sequence[Value]:
        jumps = (tried >= _NEIGHBOURS) | (start + _NEIGHBOURS >= size)
        noise = ops.where(jumps, noise >> 5, noise)
        further = (start * 5 + 1 + ops.bitcast(noise, dtype=INT64)) & (size - 1)
        start, tried = ops.where(jumps, further, start), ops.where(jumps, 0, tried + 1)
        return ops.not_equal(_get(slots, start + tried), 0), start, tried, noise

    first = ops.bitcast(hashed, dtype=INT64) & (size - 1)
    is_taken = ops.not_equal(_get(slots, first), 0)
    start, tried, _ = ir.loop(step, [first, ir.index(0), hashed], go=is_taken, limit=size * 64)
    return start + tried


def reordered(rows: Value, count: Value, hashed: Callable[[Value], Value]) -> Value:
    """The first `count` of `rows`, none of which is zero, in the order of their slots."""

    def stage(_: Value, rows: Value, slots: Value, size: Value) -> Sequence[Value]:
        """Fill a table until it would grow, which adds its items anew in the order of its slots."""
        most = (3 * (size - 1) + 4) // 5

        def add(i: Value, slots: Value) -> Sequence[Value]:
            row = _get(rows, i)
            return [_put(slots, _free_slot(slots, size, hashed(row)), row)]

        def collect(i: Value, rows: Value, found: Value) -> Sequence[Value]:
            is_item = ops.not_equal(row := _get(slots, i), 0)
            kept = ops.where(is_item, row, _get(rows, found))
            return _put(rows, found, kept), found + ir.astype(is_item, INT64)

        (slots,) = ir.repeat(size, lambda i, slots: [_put(slots, i, 0)], [slots])
        (slots,) = ir.repeat(ops.minimum(count, most), add, [slots])
        rows, _ = ir.repeat(size, collect, [rows, ir.index(0)])
        # That is the least power of two above four times, or twice, three fifths of the size.
        return count >= most, rows, slots, size * ops.where(most > _MANY_ITEMS, ir.index(2), 4)

    slots = ir.unspecified(ir.Type(INT64, (8 * max(rows.shape[0], _FIRST_SIZE),)))
    return ir.loop(stage, [rows, slots, ir.index(_FIRST_SIZE)])[0]
