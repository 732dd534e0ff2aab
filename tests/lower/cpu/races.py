"""A race detector for native code that does not rely on luck. `watch` returns what it finds.

Each task tells Python which elements of the shared buffers it reads and writes, on one thread.
A task's private buffers start as garbage.
"""

import ctypes

from rlx.ir.types import INT64
from rlx.kernels.llvm import module
from rlx.lower.nests import scalars, statements
from rlx.lower.nests.scalars import Load, Reduce
from rlx.lower.nests.statements import Assign, Share
from rlx.lower.nests.terms import walk
from rlx.runtime.cpu import support

FOUND = []
READ, WRITE, SAME, UPDATE = range(4)  # SAME: a scatter of one value. UPDATE: reads its own place.
_sites, _readers, _writers, _task = [], {}, {}, [None]
_NOWHERE = -(1 << 62)
#: In place of the number of an access: the start of a set of tasks, and of one task.
_TASKS, _TASK = -1, -2


def _report(text):
    if text not in FOUND:
        FOUND.append(text)


@ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))
def _note(site, base, offsets):
    if site < 0:
        if site == _TASKS:
            _readers.clear(), _writers.clear()
        _task[0] = base if site == _TASK else None
        return
    kind, width, size, length, is_shared, what = _sites[site]
    places, task = [x for x in offsets[:width] if x != _NOWHERE], _task[0]
    if kind != READ and places and not 0 <= min(places) <= max(places) < length:
        _report(f"out of bounds: {what}")
    if kind == UPDATE and len({*places}) < len(places):
        _report(f"two lanes: {what}")
    for place in places if is_shared else ():
        at = base + place * size
        other = _writers.get(at)
        if other and other[0] != task and not kind == other[1] == SAME:
            _report(f"two tasks: {what} / {other[2]}")
        if kind == READ:
            _readers.setdefault(at, (task, what))
        else:
            if (other := _readers.get(at)) and other[0] != task:
                _report(f"two tasks: {what} / {other[1]}")
            _writers.setdefault(at, (task, kind, what))


def _call(writer, site, base="0", offsets="null"):
    address = ctypes.cast(_note, ctypes.c_void_p).value
    writer.line(f"call void inttoptr (i64 {address} to ptr)(i64 {site}, i64 {base}, ptr {offsets})")


def _access(writer, x, kind, is_shared, source):
    place = scalars.where(x.mask, scalars.Position(x.offset), scalars.literal(_NOWHERE, INT64))
    width = writer._width(place) if kind == READ else writer._width(*x.terms)
    type = f"<{width} x i64>" if width > 1 else "i64"
    home = writer.allocate(type)
    writer.line(f"store {type} {writer._lanes(place, width)}, ptr {home}")
    what = f"{'read' if kind == READ else 'write'} of {x.buffer.type} at {source and source.line}"
    _sites.append((kind, width, x.buffer.element.itemsize, x.buffer.length, is_shared, what))
    base = writer.let(f"ptrtoint ptr {writer.pointers[x.buffer]} to i64")
    _call(writer, len(_sites) - 1, base, home)


def watch(monkeypatch):
    statement, allocate = module._Function._statement, module._Function.allocate
    entering = []
    FOUND.clear()

    def allocating(self, body):
        given = {*self.writer.pointers}
        allocate(self, body)
        if entering and (share := entering.pop()):
            self.shared = given & statements.written(body)
            _call(self.writer, _TASK, self.writer.variables[share.variable.name])
            for x, pointer in self.writer.pointers.items():
                if x not in given:
                    byte = 1 if x.element.kind == "b" else 119
                    fill = f"ptr {pointer}, i8 {byte}, i64 {x.type.nbytes}"
                    self.writer.line(f"call void @llvm.memset.p0.i64({fill}, i1 false)")

    def noting(self, x):
        writer, shared = self.writer, getattr(self, "shared", ())
        if isinstance(x, Share):
            _call(writer, _TASKS)
            entering.append(x)
        elif isinstance(x, Assign):
            writer._forget(x.lane)
            for store in x.stores:
                for load in store.loads:
                    if load.buffer in shared:
                        _access(writer, load, READ, True, store.source)
                updates = any(
                    y.buffer is store.buffer and y.offset is store.offset for y in store.loads
                )
                kind = UPDATE if updates else SAME if store.repeats else WRITE
                if store.buffer in shared or (store.repeats and x.lane):
                    _access(writer, store, kind, store.buffer in shared, store.source)
        elif shared:
            terms = statements.own_terms(x)
            for term in terms:
                writer._forget(
                    next((y.variable for y in walk([term]) if isinstance(y, Reduce)), None)
                )
                for load in (y for y in walk([term]) if isinstance(y, Load) and y.buffer in shared):
                    _access(writer, load, READ, True, None)
        statement(self, x)

    monkeypatch.setattr(module._Function, "allocate", allocating)
    monkeypatch.setattr(module._Function, "_statement", noting)
    monkeypatch.setattr(support, "thread_count", lambda: 1)
    monkeypatch.setenv("RLX_CACHE_MB", "0")  # The code holds an address of this process.
    return FOUND
