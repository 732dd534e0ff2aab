"""Functions of the standard library that are written in C, as Python that can be traced."""

from __future__ import annotations

import collections
import copy as copying
import functools
import itertools
import math
import operator
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from rlx.trace.python.table_bodies import empty_like

__traced__ = True

#: Floats whose bits do not overlap are no more than this many.
_PARTIALS = 2100
#: The product of two numbers below this fits in 64 bits.
_SMALL_MODULUS = 3_000_000_000


def filter(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    for item in items:
        if item if function is None else function(item):
            yield item


def map(function: Any, items: Iterable[Any], /, *more: Iterable[Any]) -> Iterator[Any]:
    for item in zip(items, *more) if more else items:
        yield function(*item) if more else function(item)


def starmap(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    for item in items:
        yield function(*item)


def accumulate(iterable: Iterable[Any], func: Any = None, *, initial: Any = None) -> Iterator[Any]:
    total, has_begun = initial, initial is not None
    if has_begun:
        yield total
    for item in iterable:
        total = (func or operator.add)(total, item) if has_begun else item
        has_begun = True
        yield total


def chain_from_iterable(iterables: Iterable[Iterable[Any]], /) -> Iterator[Any]:
    for items in iterables:
        for item in items:  # noqa: UP028 (a loop can roll)
            yield item


def chain(*iterables: Iterable[Any]) -> Iterator[Any]:
    return chain_from_iterable(iterables)


def selections(name: str, items: list[Any], size: int, chosen: tuple[int, ...]) -> Iterator[Any]:
    """What the function of `itertools` with this name gives, of those that begin at `chosen`."""
    if len(chosen) == size:
        yield tuple([items[i] for i in chosen])
    else:
        is_ordered = chosen and name != "permutations"
        for i in range(chosen[-1] + (name == "combinations") if is_ordered else 0, len(items)):
            if name != "permutations" or i not in chosen:
                for found in selections(name, items, size, (*chosen, i)):  # noqa: UP028
                    yield found


def reduce(function: Any, items: Iterable[Any], /, *initial: Any) -> Any:
    items = list(items)
    if not initial and not items:
        raise TypeError("reduce() of empty iterable with no initial value")
    total = initial[0] if initial else items[0]
    for i in range(0 if initial else 1, len(items)):
        total = function(total, items[i])
    return total


def copy(x: Any) -> Any:
    return x.copy()


def deepcopy(x: Any) -> Any:
    """For a dict, a set, a list or a deque that holds no object twice."""
    if not isinstance(x, dict):
        items = [copying.deepcopy(item) for item in x]
        if isinstance(x, collections.deque):
            return type(x)(items, x.maxlen)
        return items if type(x) is list else type(x)(items)
    made = empty_like(x)
    for key, value in x.items():
        made[key] = copying.deepcopy(value)
    return made


def defaultdict(factory: Any, items: Any, /, **more: Any) -> Any:
    made: Any = collections.defaultdict(factory)
    made.update(items, **more)
    return made


def fromiter(iter: Iterable[Any], dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    base, each = np.dtype(dtype).base, np.dtype(dtype).shape
    if count < 0 and not each:
        if (x := np.array(list(iter), base)).ndim > 1:
            raise ValueError("setting an array element with a sequence.")
        return x
    if count < 0:
        count = len(iter := list(iter))
    x, filled = np.empty((count, *each), base), 0
    for item in iter if count else ():
        x[filled] = item
        filled += 1
        if filled == count:
            break
    if filled < count:
        raise ValueError(f"iterator too short: Expected {count} but had only {filled} items.")
    return x


def repeat_in_place(items: list[Any], times: int) -> list[Any]:
    once, copies = list(items), range(times)
    items.clear()
    for _ in copies:
        items.extend(once)
    return items


def joined(join: Any, parts: list[Any], /, *args: Any, **kwargs: Any) -> Any:
    """`np.concatenate` or one of its kin, for arrays that differ in length."""
    whole = join([parts[0]] if parts else [], *args, **kwargs)
    for i in range(1, len(parts)):
        whole = join([whole, parts[i]], *args, **kwargs)
    return whole


def combined_sets(update: str, first: set[Any] | None, others: list[Any]) -> set[Any]:
    """`first.union(*others)` or the like, by the method that does that in place."""
    if first is None and not (others and isinstance(others[0], set)):
        raise TypeError("this method of `set` needs a set as its first argument")
    whole = set(others[0] if first is None else first)
    for i in range(first is None, len(others)):
        getattr(whole, update)(others[i])
    return whole


def column(rows: list[Any], position: int) -> tuple[Any, ...]:
    return tuple([row[position] for row in rows])


def shortest(rows: list[Any]) -> int:
    return min(len(row) for row in rows)


def takewhile(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    for item in items:
        if not function(item):
            break
        yield item


def dropwhile(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    has_begun = False
    for item in items:
        has_begun = has_begun or not function(item)
        if has_begun:
            yield item


def filterfalse(function: Any, items: Iterable[Any], /) -> Iterator[Any]:
    for item in items:
        if not (item if function is None else function(item)):
            yield item


def compress(data: Iterable[Any], selectors: Iterable[Any]) -> Iterator[Any]:
    for item, is_kept in zip(data, selectors):
        if is_kept:
            yield item


def numbered(items: Iterable[Any], start: int = 0) -> Iterator[Any]:
    """`enumerate`, for a generator's loops."""
    position = operator.index(start)
    for item in items:
        yield position, item
        position += 1


def zipped(first: Iterable[Any], others: list[Any]) -> Iterator[Any]:
    """`zip`, for iterators over series that may be used again, or be one and the same."""
    for item in first:
        items = [item]
        for other in others:
            if not other.has_more():
                return
            items.append(other.take())
        yield tuple(items)


def first_items(iterator: Any, count: int) -> Iterator[Any]:
    """`itertools.islice`, for such an iterator."""
    if count < 0:
        raise ValueError("Stop argument for islice() must be None or a non-negative integer")
    for _ in range(count):
        if not iterator.has_more():
            return
        yield iterator.take()


def nsmallest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted(iterable, key=key)[: max(n, 0)]


def nlargest(n: int, iterable: Iterable[Any], key: Any = None) -> list[Any]:
    return sorted(iterable, key=key, reverse=True)[: max(n, 0)]


def sorted_order(keys: list[Any], order: Any, descending: bool) -> Any:
    """A stable merge sort of the positions in `order`, which needs only `<` of the keys."""
    count, width = len(order), 1
    while width < count:
        runs = order.copy()
        for start in range(0, count, 2 * width):
            middle, end = min(start + width, count), min(start + 2 * width, count)
            left, right = start, middle
            for place in range(start, end):
                takes_right = left == middle
                if left < middle and right < end:
                    first, second = (left, right) if descending else (right, left)
                    takes_right = bool(keys[runs[first]] < keys[runs[second]])
                order[place] = runs[right if takes_right else left]
                left, right = left + (not takes_right), right + takes_right
        width *= 2
    return order


def groupby(iterable: Iterable[Any], key: Any = None) -> Iterator[Any]:
    items = list(iterable)
    labels, start = items if key is None else [key(item) for item in items], 0
    for end in range(1, len(items) + 1):
        if end == len(items) or labels[end] != labels[start]:
            yield labels[start], itertools.islice(items[start:end], None)
            start = end


def splice(items: list[Any], key: slice, new: Iterable[Any]) -> None:
    """`items[key] = new`."""
    new = list(new)
    if key.step is None or key.step == 1:
        before = items[: 0 if key.start is None else key.start]
        whole = before + new + items[len(before) + len(items[key]) :]
        items.clear()
        items.extend(whole)
    elif len(places := np.arange(len(items))[key]) == len(new):
        for place, item in zip(places, new):
            items[place] = item
    else:
        raise ValueError("attempt to assign a sequence to an extended slice of another size")


def cut_out(items: list[Any], key: slice) -> None:
    """`del items[key]`."""
    if key.step is None:
        splice(items, key, ())
    else:
        stays = np.ones(len(items), bool)
        stays[key] = False
        splice(items, slice(None), [item for item, kept in zip(items, stays) if kept])


def index_within(items: list[Any], wanted: Any, start: int, stop: int | None = None) -> int:
    return len(items[:start]) + items[start:stop].index(wanted)


def _exact_sum(a: Any, b: Any) -> tuple[Any, Any]:
    """The rounded sum, and what rounding took from it."""
    total = a + b
    share = total - a
    return total, (a - (total - share)) + (b - share)


def fsum(items: Iterable[Any], /) -> float:
    """Shewchuk's method: the total so far is held exactly, as floats of rising size."""
    partials, count, unusual, above, below = np.zeros(_PARTIALS), 0, 0.0, False, False
    for item in items:
        x = np.float64(given := float(item))
        if not np.isfinite(x):
            unusual, above, below = unusual + given, above or given > 0, below or given < 0
            continue
        kept = 0
        for i in range(count):
            x, partials[kept] = _exact_sum(x, partials[i])
            kept += bool(partials[kept])
        if not np.isfinite(x):
            raise OverflowError("intermediate overflow in fsum")
        partials[kept], count = x, kept + 1
    if above and below:
        raise ValueError("-inf + inf in fsum")
    total = lost = np.float64(0)
    while count and not lost:
        count -= 1
        total, lost = _exact_sum(total, partials[count])
    # What seemed a tie is none, if more lies on the same side.
    if count and (lost < 0) == (partials[count - 1] < 0) and total + 2 * lost - total == 2 * lost:
        total += 2 * lost
    return unusual or float(total)


def _add_modulo(a: int, b: int, modulus: int) -> int:
    return a - (modulus - b) if a >= modulus - b else a + b


def _multiply_modulo(a: int, b: int, modulus: int) -> int:
    if modulus < _SMALL_MODULUS:
        return a * b % modulus
    product = 0
    while b:
        product = _add_modulo(product, a * (b & 1), modulus)
        a, b = _add_modulo(a, a, modulus), b >> 1
    return product


def pow(base: int, exp: int, mod: int) -> int:
    if mod == 0:
        raise ValueError("pow() 3rd argument cannot be 0")
    modulus = abs(mod)
    base, power = base % modulus, 1 % modulus
    if exp < 0:
        divisor, rest, inverse, other = base, modulus, 1, 0
        while rest:
            inverse, other = other, inverse - divisor // rest * other
            divisor, rest = rest, divisor % rest
        if divisor != 1:
            raise ValueError("base is not invertible for the given modulus")
        base, exp = inverse % modulus, -exp
    while exp:
        if exp & 1:
            power = _multiply_modulo(power, base, modulus)
        base, exp = _multiply_modulo(base, base, modulus), exp >> 1
    return power % mod


def _natural(n: Any) -> int:
    whole = operator.index(n)
    if whole < 0:
        raise ValueError("the argument must not be negative")
    return whole


def isqrt(n: int, /) -> int:
    n = _natural(n)
    root = int(math.sqrt(n))
    return root - (root * root > n)


def perm(n: int, k: int | None = None, /) -> int:
    n, k = _natural(n), _natural(n if k is None else k)
    return 0 if k > n else math.prod(range(n - k + 1, n + 1))


def factorial(n: int, /) -> int:
    return perm(n)


def comb(n: int, k: int, /) -> int:
    n, k, ways = _natural(n), _natural(k), 1
    for i in range(min(k, n - k)):
        common = math.gcd(ways, i + 1)
        ways = ways // common * ((n - i) // ((i + 1) // common))
    return 0 if k > n else ways


def dist(p: Any, q: Any, /) -> float:
    return math.hypot(*[float(a) - float(b) for a, b in zip(p, q, strict=True)])


def modf(x: float, /) -> tuple[float, float]:
    fraction, whole = np.modf(float(x))
    return float(fraction), float(whole)


def frexp(x: float, /) -> tuple[float, int]:
    fraction, exponent = np.frexp(float(x))
    return float(fraction), int(exponent)


def ldexp(x: float, i: int, /) -> float:
    scaled = np.ldexp(float(x), i)
    if np.isinf(scaled) and np.isfinite(x):
        raise OverflowError("math range error")
    return float(scaled)


def bit_length(n: int) -> int:
    """With no loop to run, the result follows from a call's sizes."""
    n, length = abs(n), 0
    for shift in 32, 16, 8, 4, 2, 1:
        step = shift * (n >> shift > 0)
        n, length = n >> step, length + step
    return length + (n > 0)


def bit_count(n: int) -> int:
    return int(np.bitwise_count(n))


def is_integer(x: float) -> bool:
    return bool(np.isfinite(x) and np.floor(x) == x)


def get_attributes(paths: tuple[str, ...], x: Any) -> Any:
    found = tuple(functools.reduce(getattr, path.split("."), x) for path in paths)
    return found if len(found) > 1 else found[0]


def call_method(name: str, args: tuple[Any, ...], kwargs: dict[str, Any], x: Any) -> Any:
    return getattr(x, name)(*args, **kwargs)


def shuffled_in_place(shuffle: Any, items: list[Any]) -> None:
    """Generators move a list's items as they would an array's, whatever those are."""
    order = np.arange(len(items))
    shuffle(order)
    items[:] = [items[order[i]] for i in range(len(items))]


def choice(randrange: Any, items: Any) -> Any:
    if not len(items):
        raise IndexError("Cannot choose from an empty sequence")
    return items[randrange(len(items))]


def picks(pick: Any, items: Any, *args: Any, **kwargs: Any) -> list[Any]:
    """`random.sample` or `random.choices`, by position."""
    return [items[i] for i in pick(range(len(items)), *args, **kwargs)]
