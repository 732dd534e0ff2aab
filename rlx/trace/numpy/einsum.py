"""`einsum`, as views that take diagonals and a sequence of pairwise contractions."""

from __future__ import annotations

import collections
import itertools
import operator
import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rlx.trace.arrays import arranging, operations
from rlx.trace.arrays import dims as axes
from rlx.trace.arrays.dims import Dim
from rlx.trace.arrays.tracer import Tracer, result
from rlx.trace.numpy.products import check_out, contract, promoted, sum_along
from rlx.trace.numpy.registry import Array, implements, unsupported

#: A letter's label is its position here. The axes of an ellipsis have labels that count up to -1.
_LETTERS = string.ascii_uppercase + string.ascii_lowercase

Labels = list[int]


class _Term(NamedTuple):
    array: Tracer
    labels: Labels


def _from_text(text: str) -> list[Any]:
    symbols = text.replace(" ", "").replace("...", "\0")
    if invalid := set(symbols) - {"\0", *_LETTERS}:
        raise ValueError(f"invalid subscript {min(invalid)!r}: subscripts must be letters")
    return [... if symbol == "\0" else _LETTERS.index(symbol) for symbol in symbols]


def _from_list(items: Any) -> list[Any]:
    labels = [item if item is ... else operator.index(item) for item in items]
    if not all(label is ... or 0 <= label < len(_LETTERS) for label in labels):
        raise ValueError(f"subscript is not within the valid range [0, {len(_LETTERS)})")
    return labels


def _parse(arguments: Sequence[Any]) -> tuple[Sequence[Array], list[list[Any]], list[Any] | None]:
    """The operands, their subscripts and the output's, from either way of writing them."""
    if not isinstance(arguments[0], str):
        output = _from_list(arguments[-1]) if len(arguments) % 2 else None
        return arguments[:-1:2], [_from_list(items) for items in arguments[1::2]], output
    inputs, arrow, text = arguments[0].partition("->")
    subscripts = [_from_text(part) for part in inputs.split(",")]
    if len(subscripts) != len(arguments) - 1:
        raise ValueError(f"{len(arguments) - 1} operands were given for {arguments[0]!r}")
    return arguments[1:], subscripts, _from_text(text) if arrow else None


def _expanded(subscripts: list[Any], ndim: int) -> Labels:
    """One label for each of `ndim` axes."""
    extra = ndim - len(subscripts) + subscripts.count(...)
    if subscripts.count(...) > 1 or extra < 0 or (extra and ... not in subscripts):
        raise ValueError(f"the einstein sum subscripts do not match an array of {ndim} dimensions")
    return [label for item in subscripts for label in (range(-extra, 0) if item is ... else [item])]


def _output_labels(inputs: list[Labels], subscripts: list[Any] | None) -> Labels:
    counts = collections.Counter(label for labels in inputs for label in labels)
    if subscripts is None:
        return sorted(label for label, count in counts.items() if label < 0 or count == 1)
    named = len(subscripts) - subscripts.count(...)
    labels = _expanded(subscripts, named + sum(label < 0 for label in counts))
    if len(set(labels)) < len(labels) or not set(labels) <= set(counts):
        raise ValueError("each output subscript must appear once, and in some input")
    return labels


def _sizes(terms: list[_Term]) -> dict[int, Dim]:
    """The size of each label. It may broadcast between operands, but not within one."""
    sizes: dict[int, Dim] = {}
    for array, labels in terms:
        for label, dim in zip(labels, array.dims):
            axes.agree(dim, array.dims[labels.index(label)], "the axes of a diagonal differ")
            (sizes[label],) = axes.broadcast_dims((sizes.get(label, 1),), (dim,))
    return sizes


def _arranged(term: _Term, labels: Labels) -> Tracer:
    """A view with one axis for each of `labels`. Any other axis must have size one."""
    array, own = term
    steps = ([int(label == source) for label in labels] for source in own)
    dims = tuple(array.dims[own.index(label)] for label in labels)
    return array.viewed(array.map.mapped([0] * array.ndim, steps, dims))


def _simplified(term: _Term, sizes: dict[int, Dim]) -> _Term:
    """The term without repeated labels, and without axes that only broadcast."""
    pairs = zip(term.labels, term.array.dims)
    labels = list({label: 0 for label, dim in pairs if dim != 1 or sizes[label] == 1})
    return _Term(_arranged(term, labels), labels)


def _summed(term: _Term, needed: set[int]) -> _Term:
    along = [axis for axis, label in enumerate(term.labels) if label not in needed]
    kept = [label for label in term.labels if label in needed]
    return _Term(sum_along(term.array, along), kept) if along else term


def _multiplied(a: _Term, b: _Term, needed: set[int]) -> _Term:
    a, b = _summed(a, needed | {*b.labels}), _summed(b, needed | {*a.labels})
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label in b.labels and label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    left, right = _arranged(a, batch + rows + inner), _arranged(b, batch + inner + columns)
    return _Term(contract(left, right, len(inner), len(batch)), batch + rows + columns)


def _path(terms: list[_Term], output: Labels, sizes: dict[int, Dim]) -> list[Sequence[int]]:
    """Which terms each step takes out of the list. Their product goes at its end."""
    if len(terms) <= 2:
        return [range(len(terms))]
    from opt_einsum.paths import auto

    bounds = {label: max(axes.bound(dim), 1) for label, dim in sizes.items()}
    return auto([frozenset(term.labels) for term in terms], frozenset(output), bounds)  # type: ignore[arg-type, return-value]


def _contracted(terms: list[_Term], output: Labels, sizes: dict[int, Dim]) -> Tracer:
    for step in _path(terms, output, sizes):
        product, *factors = [terms[position] for position in sorted(step)]
        terms = [term for position, term in enumerate(terms) if position not in step]
        while factors:
            factor = factors.pop(0)
            needed = set(output).union(*(term.labels for term in terms + factors))
            product = _multiplied(product, factor, needed)
        terms.append(product)
    return _arranged(_summed(terms[0], set(output)), output)


def chained(factors: Sequence[Tracer]) -> Tracer:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    labels = [[i, i + 1] for i in range(len(factors))]
    labels[0], labels[-1] = labels[0][-factors[0].ndim :], labels[-1][: factors[-1].ndim]
    for a, b in itertools.pairwise(factors):
        axes.agree(a.dims[-1], b.dims[0], "the shapes of the matrices are not aligned")
    terms = list(map(_Term, factors, labels))
    product = _contracted(terms, _output_labels(labels, None), _sizes(terms))
    return result(product.value, product.dims)


@implements(np.einsum, exact_order=True)
def einsum(
    *arguments: Any,
    out: Array = None,
    dtype: Any = None,
    order: str = "K",
    casting: str = "safe",
    optimize: Any = False,
) -> Tracer:
    """The order of contraction is always optimised, as sums may be reordered."""
    operands, subscripts, wanted = _parse(arguments)
    tracers = list(map(operations.asarray, operands))
    terms = [_Term(x, _expanded(labels, x.ndim)) for x, labels in zip(tracers, subscripts)]
    output, sizes = _output_labels([term.labels for term in terms], wanted), _sizes(terms)
    if len(terms) == 1 and len(output) == len(sizes) and out is None:
        if optimize and (dtype is not None or order != "K"):
            raise unsupported(
                "`numpy.einsum` of one operand with `optimize` and `dtype` or `order`"
            )
        view = _arranged(terms[0], output)  # NumPy then ignores the other options.
        return view if output else view[()]
    if dtype is None and out is not None:
        dtype = promoted(*tracers, out)[0].dtype
    tracers = promoted(*tracers, dtype=dtype, casting=casting)
    dtype = tracers[0].dtype
    terms = [_simplified(term._replace(array=x), sizes) for term, x in zip(terms, tracers)]
    # Partial products, and sums over one operand alone, must not round or overflow as halves.
    if len(terms) > 2 or (set(terms[0].labels) ^ set(terms[-1].labels)) - set(output):
        terms = [term._replace(array=operations.widened(term.array)) for term in terms]
    found = _contracted(terms, output, sizes)
    found = result(operations.convert(found, dtype), found.dims, "C" if found.ndim < 2 else None)
    return check_out(out, arranging.copy(found, order) if order in "CF" and output else found)


@implements(np.einsum_path)
def einsum_path(*arguments: Any, optimize: Any = "greedy") -> Any:
    def stand_in(x: Any) -> Any:
        if not isinstance(x, Tracer):
            return x
        return np.broadcast_to(0.0, operations.static(x, "numpy.einsum_path").shape)

    return np.einsum_path(*map(stand_in, arguments), optimize=optimize)
