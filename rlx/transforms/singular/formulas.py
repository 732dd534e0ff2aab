"""Giving pointwise formulas the derivatives of their series at singular points.

A kink becomes a `where` on one side's terms. A root, a pole or an overruled comparison is
*unsettled*, as is what follows from it, up to the first value whose series is regular. That value
gets the derivatives of its series at the point, and keeps its own everywhere else.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

from rlx import ir
from rlx.ir import Node, Scope, Value, ops
from rlx.ir.builder import current_scope
from rlx.ir.types import BOOL, kind
from rlx.transforms.common import held
from rlx.transforms.dependence import FLAT
from rlx.transforms.singular.decisions import Decision
from rlx.transforms.singular.expansion import (
    COMPARISONS,
    Expansion,
    Original,
    View,
    is_step,
    is_view,
    sign_source,
    viewed,
)
from rlx.transforms.singular.points import KINKS, Points, Site, is_length
from rlx.transforms.singular.series import ONE, UNKNOWN, ZERO, Exponent, Series, Term, constant
from rlx.transforms.singular.shadows import Shadow, bends, shadow_of

#: How many ops an unsettled value is followed through, and for how many sites at once. Each site
#: that a value is settled for may double its work.
_STEPS, _SITES = 32, 3
#: An infinite value that is not finite again after this many ops is taken to stay so.
_POLE_STEPS = 8
#: How deep in a product a factor is looked for.
_FACTORS = 6
#: A longer formula is not settled, as that takes several copies of it.
_MOST_OPS = 128
#: How many more powers a series may be worked out to, if a quotient has cancelled the first ones.
_EXTRA_POWERS = 4

Terms = dict[Fraction, Term]


class _Trail(NamedTuple):
    """What lies between a singular step and an unsettled value."""

    steps: int = 0
    #: A nonlinear op. Without one, an infinite slope is simply right.
    is_bent: bool = False
    #: An overruled comparison.
    has_jumped: bool = False
    #: The elements that have been settled already, for a point further back.
    done: Value = ir.FALSE
    #: The power of `t` in the root, whose infinite slope the chain rule passes on by itself.
    root: Exponent = 0


class Formulas:
    """The pointwise steps of a graph that is being rebuilt. Sites name the old graph's atoms."""

    def __init__(self, points: Points) -> None:
        self._points = points
        #: What each value of the old graph has become.
        self.new: dict[Value, Value] = {}
        self._unsettled: dict[Value, dict[Site, _Trail]] = {}
        self._originals: dict[Value, Original] = {}
        self._expansion = functools.cache(self._new_expansion)

    def is_unsettled(self, x: Value) -> bool:
        return bool(self._unsettled.get(x))

    def reaches(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Whether the formulas of the `inputs` can go on through the pointwise `node`."""
        trails = {site: x for y in inputs for site, x in self._unsettled.get(y, {}).items()}
        if not trails or is_view(node):
            return True
        if len(trails) > _SITES or any(trail.steps >= _STEPS for trail in trails.values()):
            return False
        if any(trail.has_jumped for trail in trails.values()):
            return True
        # A `scale` belongs to an earlier derivative, whose roots and poles have been settled.
        (x,) = ir.copy_node(node, inputs)
        return node.op is not ops.scale and all(self._series(y, x) != UNKNOWN for y in trails)

    def step(self, node: Node, x: Value, *, continues: bool) -> Value:
        """What stands for `x`, the copy of the result of `node`, which `continues` its formulas."""
        self.new[node.outputs[0]] = x
        sites = [self._renewed(y) for y in self._points.sites.get(node, ())]
        sites = [site for site in sites if site.point.atom in self.new]
        trails = self._trails(x) if continues else {}
        if sites and node.op in KINKS and is_step(node):
            out = self._take_side(x, sites)
            self._unsettled[out] = trails
            return out
        for site in sites:
            if node.op in COMPARISONS:
                trails[site] = _Trail(has_jumped=True)
            elif site not in trails and (trail := self._start(site, x)):
                trails[site] = trail
        out = self._pass_on(x, trails)
        if node in self._points.fixed and (out := _held(x)) is not x:
            self._originals[out] = Original(x, x.inputs)
            self._unsettled[out] = self._unsettled.get(x, {})
        return out

    def follow(self, x: Value) -> None:
        """Note a view that the old graph did not have."""
        self._unsettled[x] = self._trails(x)

    def leave(self, x: Value) -> tuple[Value, list[Shadow]]:
        """`x` for a reader outside its formula: settled as far as it can be, and its shadows."""
        out, shadows = x, []
        trails = self._unsettled.get(x, {}) if kind(x.dtype) == "f" else {}
        for site in _nearest_first(trails):
            trail, series = trails[site], self._series(site, x)
            if not series.is_bounded:
                continue
            if trail.is_bent or trail.has_jumped:
                out = self._settle(x, out, site, trails)
            is_shielded = trail.has_jumped and site.point.is_guarded
            if (steep := self._steep(site, series)) and not (is_shielded or self._is_flat(site)):
                places = self._places(site, trail) & ~_all_zero(steep, x)
                t = _power(ops.where(places, self._distance(site), 0), math.ceil(min(steep)))
                is_lost = steep.keys() != {trail.root} and not trail.has_jumped
                shadows.append(Shadow(shadow_of(t, self._points.order), is_lost))
        return out, shadows

    # Sites

    def _now(self, x: Value) -> Value:
        return self.new.get(x, x)

    def _renewed(self, site: Site) -> Site:
        views = (x._replace(indices=tuple(map(self._now, x.indices))) for x in site.views)
        return site._replace(views=tuple(views))

    def _atom(self, site: Site) -> Value:
        return viewed(self.new[site.point.atom], site.views)

    def _at(self, site: Site) -> Term:
        number, value = site.point.at
        return Term(number, value and viewed(self._now(value), site.views))

    def _distance(self, site: Site) -> Value:
        """How far the atom is from the point, on the point's side. This is the `t` of a series."""
        if site.point.is_length:
            parts = [viewed(self._now(x), site.views) for x in site.point.bases]
            a, b = parts if len(parts) == 2 else (ops.real(*parts), ops.imag(*parts))
            return a * a + b * b
        x, at = self._atom(site), self._at(site)
        x = x if at == ZERO else x - at.emit(x.dtype)
        return x if site.point.side > 0 else -x

    def _tie(self, site: Site) -> Value:
        x = self._atom(site)
        at = self._at(site).emit(x.dtype)
        can_be_undone = site.point.has_any_side and site.point.overrides
        tie = _is_level(x, at) if can_be_undone else ops.equal(held(x), held(at))
        if any(view.op is ops.gather for view in site.views):  # It reads zero outside its array.
            tie &= viewed(ir.full(ir.Type(BOOL, site.point.atom.shape), True), site.views)
        return tie

    def _places(self, site: Site, trail: _Trail) -> Value:
        return self._tie(site) if trail.done is ir.FALSE else self._tie(site) & ~trail.done

    def _is_flat(self, site: Site) -> bool:
        """Whether the atom's own slope, which is zero, makes a root of it harmless."""
        return bool(site.point.bases) and self._points.order == 1

    # Series

    def _new_expansion(self, site: Site, side: int, cap: Fraction, _: Scope) -> Expansion:
        """From one `side`, or at the point itself if that is 0. It serves one scope."""
        exponent = Fraction(1, 2) if site.point.is_length else Fraction(1)
        terms = constant(self._at(site)).terms | ({exponent: Term(side)} if side else {})
        return Expansion(
            {self.new[site.point.atom]: Series(terms)},
            cap,
            views=site.views,
            overrides=site.point.overrides and bool(side),
            originals=self._originals,
        )

    def _beside(self, site: Site, extra: int = 0) -> Expansion:
        cap = self._points.needed(site.point) + extra + Fraction(1, 2)
        return self._expansion(site, site.point.side, cap, current_scope())

    def _series(self, site: Site, x: Value) -> Series:
        for extra in range(_EXTRA_POWERS + 1):
            found = self._beside(site, extra).of(x)
            if found.order > self._points.needed(site.point) or found.lead < 0 < len(found.terms):
                break
        return found

    def _actual(self, site: Site, x: Value) -> Series:
        return self._expansion(site, 0, Fraction(1), current_scope()).of(x)

    def _steep(self, site: Site, series: Series) -> Terms:
        """The terms of which a derivative that is needed is infinite."""
        needed = self._points.needed(site.point)
        return {e: x for e, x in series.terms.items() if e.denominator > 1 and 0 < e < needed}

    # Trails

    def _start(self, site: Site, x: Value) -> _Trail | None:
        """The trail of the root or pole `x`, unless a `where` keeps its operand from the point."""
        root = self._beside(site).of(x).change().lead
        if is_length(x):
            return _Trail(root=root)
        operand = self._beside(site).of(x.inputs[x.op is ops.divide])
        ends = (ONE, Term(-1)) if x.op in (ops.arcsin, ops.arccos, ops.arccosh) else (ZERO,)
        if operand.constant not in ends or operand.is_constant:
            return None
        return _Trail(root=root) if operand.change().lead == 1 else _Trail(is_bent=True)

    def _trails(self, x: Value) -> dict[Site, _Trail]:
        """The sites for which the operands of `x` leave it unsettled."""
        node, found = node_of(x), dict[Site, _Trail]()
        if is_view(node):
            view = View.of(node)
            for site, trail in self._unsettled.get(node.inputs[0], {}).items():
                done = viewed(trail.done, (view,)) if trail.done.node else trail.done
                found[site._replace(views=(*site.views, view))] = trail._replace(done=done)
            return found
        for position, operand in enumerate(() if node.op in FLAT else node.inputs):
            for site, trail in self._unsettled.get(operand, {}).items():
                expansion, other = self._beside(site), found.get(site, _Trail())
                is_arm, discarded = node.op is ops.where and position, constant(Term(position - 1))
                if not (is_arm and expansion.of(node.inputs[0]) == discarded):
                    is_bent = bends(node, [*map(expansion.moves, node.inputs)])
                    found[site] = _Trail(
                        max(trail.steps + 1, other.steps),
                        trail.is_bent or other.is_bent or is_bent,
                        trail.has_jumped or other.has_jumped,
                        _either(trail.done, other.done),
                        trail.root if other.root in (0, trail.root) else math.inf,
                    )
        return found

    def _pass_on(self, x: Value, trails: dict[Site, _Trail]) -> Value:
        """Settle `x` for the sites at which it is regular, and note the others."""
        out, remaining = x, dict[Site, _Trail]()
        for site in _nearest_first(trails):
            trail, series = trails[site], self._series(site, x)
            if series == UNKNOWN or (not series.is_bounded and trail.steps > _POLE_STEPS):
                continue
            is_continuous = not trail.has_jumped or _same(series.constant, self._actual(site, x))
            if not (is_continuous and series.is_bounded) or self._steep(site, series):
                remaining[site] = trail
            elif kind(x.dtype) == "f":
                out = self._settle(x, out, site, trails)
                for nearer, rest in remaining.items() if out is not x else ():
                    if self._beside(site).moves(self._atom(nearer)):
                        remaining[nearer] = rest._replace(done=_either(rest.done, self._tie(site)))
        if remaining:
            self._unsettled[out] = remaining
        return out

    # Settling

    def _take_side(self, x: Value, sites: Sequence[Site]) -> Value:
        """The kink `x` as a choice between its operands, which the sites make at a tie."""
        # Adding to zero drops the sign of a zero, as `abs` does.
        a, b = x.inputs if x.op is not ops.absolute else (x.inputs[0] + 0, 0 - x.inputs[0])
        high, low = (b, a) if x.op is ops.minimum else (a, b)
        gap, at_tie = high - low, None
        for site in sites:
            if rise := self._beside(site).of(gap).change().terms:
                slope, decided = rise[min(rise)], self._tie(site)
                choice: Value = ir.TRUE if slope.number > 0 else ir.FALSE
                if slope.value:
                    number = held(slope.emit(x.dtype))
                    decided, choice = decided & ops.not_equal(number, 0), number > 0
                at_tie = choice if at_tie in (None, choice) else ops.where(decided, choice, at_tie)
        if x.op is ops.absolute:
            high, low = x.inputs[0], ir.zeros(x.type)
        if not all(site.point.has_any_side for site in sites):
            high, low = held(high), held(low)  # `directions` must not choose another side.
        mask = high > low if at_tie is ir.FALSE else high >= low
        if at_tie and at_tie.node:
            mask = ops.where(_is_level(high, low), at_tie, mask)
        out = ops.where(mask, a, b)
        if x.op is not ops.absolute and ir.uniform(a) is None:
            out = ops.where(ops.not_equal(held(a), held(a)), a, out)
        self._originals[out] = Original(x, (gap,))
        return out

    def _settle(self, x: Value, out: Value, site: Site, trails: dict[Site, _Trail]) -> Value:
        """`out`, which equals `x`, with the derivatives of its series at one site of `trails`."""
        series, trail = self._series(site, x), trails[site]
        needed, expansion, at = self._points.needed(site.point), self._beside(site), self._at(site)
        terms = {e: term for e, term in series.terms.items() if 0 < e <= needed}
        rest = min([series.order, *(e for e in series.terms if e > needed)])
        places, steep = self._places(site, trail), self._steep(site, series)
        vanishes = trail.has_jumped and self._vanishes(site, series.constant, x)
        # The square of a length is settled all the same, in case its derivative is saved and
        # differentiated later.
        if self._is_flat(site) and not vanishes and (steep or rest < math.inf):
            return out
        # Where a slope stays infinite, a guard, the chain rule or a shadow has the last word.
        if steep and (site.point.is_guarded or not trail.has_jumped):
            if not all(term.value for term in steep.values()):
                return out
            places &= _all_zero(steep, x)
            terms = {e: term for e, term in terms.items() if e not in steep}
        formula = expansion.formula(x)
        if trail.has_jumped or any(y.op is ops.scale for y in formula):
            # A condition or a zero may be there to discard this, so it counts only where finite.
            for coefficient in (term.value for term in terms.values() if term.value):
                places &= ops.absolute(held(coefficient)) < math.inf
            if rest <= needed or not all(math.isfinite(term.number) for term in terms.values()):
                return out
        if len(formula) > _MOST_OPS or not (terms or vanishes or formula & expansion.seeds.keys()):
            return out

        def hold(atom: Value) -> Value:
            return atom - (atom - at.emit(atom.dtype)) if at.value else held(atom)

        t = ir.astype(self._distance(site), x.dtype)
        if rest < math.inf or any(e.denominator > 1 for e in terms):
            t = ops.where(places, t, 0)  # Elsewhere these terms would be NaN.
        zeros = [ops.scale(term.emit(x.dtype), _power(t, e)) for e, term in terms.items()]
        if rest < math.inf:  # Derivatives that were not foreseen are NaN.
            zeros.append(ops.scale(_power(t, math.floor(min(rest, needed)) + 1), math.nan))
        if vanishes:
            zeros.append(series.constant.emit(x.dtype))
        moved = expansion.pinned(x, hold)
        if zeros:
            moved -= 0 - functools.reduce(operator.add, zeros)  # This keeps the sign of a zero.
        # An unguarded 0/0 has no derivative, and no term is zero at an infinite point.
        if at.value or vanishes or any(y.op is ops.divide for y in formula):
            places &= ops.equal(held(moved) - held(x), 0)
            moved = held(x) - (held(moved) - moved)
        result = ops.where(places, moved, out)
        atoms = map(self._atom, trails)
        self._originals[result] = Original(out, tuple(filter(expansion.moves, atoms)))
        return result

    def _vanishes(self, site: Site, term: Term, x: Value) -> bool:
        """Whether `term` is a multiple of a vector whose length is zero, and `x` is zero too."""
        bases = set(map(self._now, site.point.bases))

        def is_multiple(y: Value, depth: int = _FACTORS) -> bool:
            is_product = depth and y.op in (ops.multiply, ops.divide, ops.negative, ops.cast)
            factors = y.inputs[: 1 + (y.op is ops.multiply)] if is_product else ()
            return y in bases or any(is_multiple(z, depth - 1) for z in factors)

        return bool(term.value and is_multiple(term.value)) and self._actual(site, x) == Series({})


def node_of(x: Value) -> Node:
    assert x.node
    return x.node


def _held(test: Value) -> Value:
    """A comparison, hidden from `directions` and the next derivative unless it is `argmax`'s."""
    node = node_of(test)
    if test.op is ops.equal and Decision.of(node):
        return test
    operands = [*map(held, test.inputs)]
    if signed := sign_source(node):
        (operands[0],) = ir.copy_node(node_of(operands[0]), [held(signed)])
    return ir.copy_node(node, operands)[0]


def _is_level(a: Value, b: Value) -> Value:
    """`a == b`, in a form that `directions` can undo."""
    return (a <= b) & (b <= a)


def _nearest_first(trails: dict[Site, _Trail]) -> list[Site]:
    """A point further back moves more of the formula, so it is settled later and prevails."""
    return sorted(trails, key=lambda site: -site.point.position)


def _either(a: Value, b: Value) -> Value:
    return b if a is ir.FALSE else a if b is ir.FALSE else a | b


def _same(term: Term, series: Series) -> bool:
    number, value = series.constant
    return series.is_constant and term.value is value and math.isclose(term.number, number)


def _all_zero(terms: Terms, like: Value) -> Value:
    zeros = (ops.equal(held(term.emit(like.dtype)), 0) for term in terms.values())
    return functools.reduce(operator.and_, zeros)


def _power(t: Value, exponent: Fraction | int) -> Value:
    if exponent.denominator > 1:
        return ops.power(t, float(exponent))
    return functools.reduce(operator.mul, [t] * int(exponent))
