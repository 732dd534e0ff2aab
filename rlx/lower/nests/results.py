"""Getting the results of a block into given buffers, without copying where that can be helped."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping, Sequence

from rlx.lower.nests.block import Block, Cut, assign, read
from rlx.lower.nests.fusion import drop_unread, fuse
from rlx.lower.nests.merge import has_race
from rlx.lower.nests.plan import Nest, Step, rename, touched
from rlx.lower.nests.scalars import TRUE, Load
from rlx.lower.nests.shortening import shorten, with_zeros_as_masks
from rlx.lower.nests.spaces import Elements
from rlx.lower.nests.target import Target
from rlx.lower.nests.terms import Buffer, Term

#: For each destination, the buffer that holds what belongs there. All move at the same moment.
Moves = dict[Buffer, Buffer]


def finish(
    block: Block, arrays: Mapping[Buffer, Buffer], scalars: Mapping[Buffer, Term]
) -> tuple[list[Step], Moves]:
    """The fused steps of `block`, ending with `scalars` in their destinations.

    Most of `arrays` are computed straight into theirs. The others are returned, still to move.
    """
    changed = {home: x for home, x in scalars.items() if x is not read(home, ())}
    # Going by way of new buffers reads every old scalar before any is replaced.
    values = {block.term(x): [x] for x in block.graph.outputs if x.type.size == 1}
    staged = {home: block.copy(x, home.type._replace(shape=())) for home, x in changed.items()}
    for home, source in staged.items():
        block.add(assign(home, (), read(source, ())), *values.get(changed[home], ()))
    moves = {home: source for home, source in arrays.items() if home is not source}
    made = block.owned - block.given
    temporary = made - set(arrays.values())
    steps = drop_unread(fuse(block.steps, block.target), temporary)
    steps = with_zeros_as_masks(steps, temporary, granule := block.target.mask_granule)
    steps = shorten(steps, temporary, _ragged_results(block, made), granule)
    steps = _recycle(steps, temporary, block.target.min_recycled_bytes)
    return _redirect(steps, moves, made)


def _ragged_results(block: Block, made: set[Buffer]) -> list[Load]:
    """What exists of each result that has padding, and a new buffer to itself."""
    homes = [(x, block.home(x)) for x in block.graph.outputs]
    uses = Counter(home for _, home in homes)
    return [
        Load(home, Elements(x.shape).position, block.cuts[x].mask)
        for x, home in homes
        if x in block.cuts and home in made and uses[home] == 1 and home.length == x.type.size
    ]


def _spans(steps: Sequence[Step]) -> tuple[dict[Buffer, int], dict[Buffer, int]]:
    """The first and the last of `steps` that touches each buffer."""
    first: dict[Buffer, int] = {}
    last: dict[Buffer, int] = {}
    for time, step in enumerate(steps):
        for buffer in touched(step):
            first.setdefault(buffer, time)
            last[buffer] = time
    return first, last


def _recycle(steps: list[Step], temporary: set[Buffer], min_bytes: int) -> list[Step]:
    """Let pointwise work write a large array over one that it is the last to read."""
    first, last = _spans(steps)
    names: dict[Buffer, Buffer] = {}
    for time, step in enumerate(steps):
        if isinstance(step, Nest) and isinstance(step.space, Elements):
            large = [x for x in temporary & touched(step) if x.type.nbytes >= min_bytes]
            born = [x for x in large if first[x] == time]
            dying = [x for x in large if first[x] < last[x] == time and x not in step.writes]
            for new, old in itertools.product(born, dying):
                fits = (new.type.dtype, new.length) == (old.type.dtype, old.length)
                if fits and _overwrites(step, {new: old}):
                    names[new] = names.get(old, old)
                    break
    return rename(steps, names)


def _redirect(steps: list[Step], moves: Moves, made: set[Buffer]) -> tuple[list[Step], Moves]:
    """Write results straight to their destinations, where the old contents are dead by then."""
    first, last = _spans(steps)
    names: dict[Buffer, Buffer] = {}
    sources = set(moves.values())
    for home, source in moves.items():
        is_free = source in made and source not in names and home not in sources
        more = names | {source: home}
        if is_free and _can_follow(steps, first[source], last.get(home, -1), more):
            names = more
    left = {home: names.get(x, x) for home, x in moves.items() if names.get(x) is not home}
    return rename(steps, names), left


def in_cycles(steps: list[Step], moves: Moves, made: set[Buffer]) -> tuple[list[Step], Moves]:
    """Where arrays move along a chain, write the newest over the one that drops out of it."""
    first, last = _spans(steps)
    names: dict[Buffer, Buffer] = {}
    for freed, newest in chain_ends(moves).items():
        more = names | {newest: freed}
        if newest in made and _can_follow(steps, first[newest], last.get(freed, -1), more):
            names = more
    return rename(steps, names), {home: names.get(x, x) for home, x in moves.items()}


def chain_ends(moves: Moves) -> Moves:
    """For each array that is dropped, the one that enters at the other end of its chain."""
    sources, ends = set(moves.values()), {}
    for freed in (x for x in moves if x not in sources):
        end = freed
        while end in moves:
            end = moves[end]
        ends[freed] = end
    return ends


def _can_follow(steps: Sequence[Step], born: int, died: int, names: Moves) -> bool:
    """Whether an array that step `born` makes may lie where one lay until step `died`."""
    return died < born or (died == born and _overwrites(steps[born], names))


def _overwrites(step: Step, names: Mapping[Buffer, Buffer]) -> bool:
    """Whether `step` can write its results over the arrays that it reads."""
    (renamed,) = rename([step], names)
    return isinstance(renamed, Nest) and not has_race(renamed.stores)


def copies(moves: Moves, target: Target, cuts: Mapping[Buffer, Cut]) -> list[Step]:
    """Steps that make `moves`. A destination that has one of the `cuts` gets no padding."""

    def copy(home: Buffer, source: Buffer, cut: Cut | None) -> Nest:
        shape, mask = cut or Cut((source.type.size,), TRUE)
        return assign(home, shape, read(source, shape), mask=mask)

    saved = {source: Buffer(source.type) for source in moves.values() if source in moves}
    nests = [copy(spare, source, None) for source, spare in saved.items()]
    nests += [copy(home, saved.get(x, x), cuts.get(home)) for home, x in moves.items()]
    return drop_unread(fuse(nests, target), set(saved.values()))


def deliver(block: Block, homes: Sequence[Buffer]) -> tuple[Step, ...]:
    """The steps of `block`, ending with each output of its graph in its home."""
    steps, moves = finish(block, *gather_results(block, block.graph.outputs, homes))
    return *steps, *copies(moves, block.target, cuts_of(block, block.graph.outputs, homes))


def cuts_of(block: Block, values: Sequence, homes: Sequence[Buffer]) -> dict[Buffer, Cut]:
    return {home: block.cuts[x] for home, x in zip(homes, values) if x in block.cuts}


def gather_results(
    block: Block, values: Sequence, homes: Sequence[Buffer]
) -> tuple[Moves, dict[Buffer, Term]]:
    """The arrays among `values`, stored, and the scalars, as expressions, by their homes."""
    pairs = list(zip(homes, values, strict=True))
    arrays = {home: block.buffer(x) for home, x in pairs if x.type.size > 1}
    return arrays, {home: block.term(x) for home, x in pairs if x.type.size == 1}
