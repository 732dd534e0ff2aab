"""A proof that a schedule's buffers do not spoil each other, which ignores the planner's lifetimes.

It follows every path through the steps, and tracks which buffers still have their bytes. The first
step to use a buffer makes it. Each later use, be it a read or a write, needs it intact.
"""

import dataclasses

from rlx.lower.gpu.schedule import Branch, Loop, Schedule, Slot
from rlx.lower.nests import arena
from rlx.lower.nests.arena import ALIGNMENT


class Offset(int):
    """An offset in the arena that tells, by its identity, whose it is."""

    def __reduce__(self):
        return int, (int(self),)


def check_every_schedule(monkeypatch):
    """From now on, making a schedule whose arena is unsound raises an AssertionError."""
    place, make = arena.place, Schedule.__init__

    def labelled(lifetimes):
        offsets, total = place(lifetimes)
        return {buffer: Offset(offset) for buffer, offset in offsets.items()}, total

    def checked(self, *args, **kwargs):
        make(self, *args, **kwargs)
        _Proof(self.arena_bytes).follow(self.steps, frozenset(), frozenset())

    monkeypatch.setattr(arena, "place", labelled)
    monkeypatch.setattr(Schedule, "__init__", checked)


def _slots(step):
    """The planned slots that a step uses itself, rather than through the steps inside it."""
    for field in dataclasses.fields(step):
        found = getattr(step, field.name)
        for slot in found if isinstance(found, tuple) else [found]:
            if isinstance(slot, Slot) and isinstance(slot.place, Offset):
                yield slot


class _Proof:
    def __init__(self, arena_bytes):
        self.arena_bytes, self.spans = arena_bytes, {}

    def overlap(self, a, b):
        (start, end), (other_start, other_end) = self.spans[a], self.spans[b]
        return max(start, other_start) < min(end, other_end)

    def use(self, step, made, intact):
        used = set()
        for slot in _slots(step):
            name, end = id(slot.place), slot.place + slot.type.nbytes
            assert slot.place % ALIGNMENT == 0 and 0 <= slot.place <= end <= self.arena_bytes, slot
            assert name in intact or name not in made, f"{slot} has been overwritten"
            self.spans[name] = slot.place, max(end, self.spans.get(name, (0, 0))[1])
            used.add(name)
        assert not any(a < b and self.overlap(a, b) for a in used for b in used), (
            f"A step uses two buffers that overlap, among {list(_slots(step))}"
        )
        return made | used, used | {a for a in intact if not any(self.overlap(a, b) for b in used)}

    def follow(self, steps, made, intact):
        """The buffers made on some path through `steps`, and those left intact on every path."""
        for step in steps:
            made, intact = self.use(step, made, intact)
            if isinstance(step, Branch):
                arms = [self.follow(arm, made, intact) for arm in (step.then, step.otherwise)]
                made, intact = _join(arms)
            elif isinstance(step, Loop):
                # A trip makes its own buffers anew, and finds the others as the last one left them.
                once = self.use(step, *self.follow(step.body, made, intact))
                twice = self.use(step, *self.follow(step.body, made, once[1]))
                made, intact = _join([(made, intact), once, twice])
        return made, intact


def _join(paths):
    made = frozenset().union(*(names for names, _ in paths))
    return made, made.difference(*(names - intact for names, intact in paths))
