"""Random graphs of views, writes, reductions and control flow, over whole numbers.

Whole numbers make every order of summation give the same result, so results compare exactly.
"""

import math
import random

import numpy as np

from rlx import ir
from rlx.ir import Type, ops
from rlx.ir.types import FLOAT32, INT64

SHAPES = [
    (),
    (6,),
    (24,),
    (4, 6),
    (6, 4),
    (6, 6),
    (2, 3, 4),
    (12, 10),
    (10, 12),
    (5, 1, 7),
    (3, 40),
]
#: Values are brought back below this, so that float32 products and sums stay exact.
MODULUS = 13


def random_program(seed, length=14):
    """A graph, arguments for it, and which outputs replace which inputs."""
    rng = random.Random(seed)
    shapes = [rng.choice(SHAPES) for _ in range(2)]
    shapes += [shapes[0], ()]
    numbers = np.random.default_rng(seed)
    arguments = [np.array(numbers.integers(-6, 7, shape), INT64) for shape in shapes]
    replaced = rng.sample(range(4), rng.randrange(3))

    def function(*inputs):
        program = Program(rng, inputs, depth=0).extend(length)
        return [*(program.like(inputs[i]) for i in replaced), *program.values[-2:], program.pick()]

    graph = ir.verify(ir.build(function, [Type(INT64, shape) for shape in shapes]))
    return graph, arguments, dict(enumerate(replaced))


class Program:
    def __init__(self, rng, values, depth):
        self.rng, self.values, self.depth = rng, list(values), depth

    def extend(self, length):
        moves = [self.arithmetic, self.arithmetic, self.rearrange, self.window, self.update]
        moves += [self.update, self.reduce, self.normalise, self.scan, self.join, self.gather]
        moves += [self.scatter, self.product, self.ragged, self.stencil, self.sort]
        moves += [self.branch, self.loop] * (self.depth < 2)
        for _ in range(length):
            self.values.append(self.rng.choice(moves)(self.pick()))
        return self

    def pick(self):
        return self.rng.choice(self.values[-3:] if self.rng.random() < 0.6 else self.values)

    def like(self, x):
        return self.shaped(x.shape)

    def shaped(self, shape):
        """A value of `shape`: one that there is, or a view of another."""
        size = math.prod(shape)
        for fits in (lambda x: x.shape == shape, lambda x: x.type.size == size):
            found = [x for x in self.values if fits(x)]
            if found and self.rng.random() < 0.8:
                return ir.reshape_to(self.rng.choice(found[-4:]), shape)
        flat = self.pick()
        flat = ir.reshape_to(flat, (flat.type.size,))
        start = ir.index(self.rng.randrange(-2, 3))
        return ir.reshape_to(
            ops.window(flat, start, shape=(size,), steps=(1,), overhang=True), shape
        )

    def start(self):
        return self.shaped(()) if self.rng.random() < 0.4 else ir.index(self.rng.randrange(-1, 4))

    def place(self, x):
        steps = tuple(self.rng.choice([1, 1, 1, -1, 2]) for _ in x.shape)
        overhang = self.rng.random() < 0.3
        longest = [(n - 1) // abs(step) + 1 + overhang for n, step in zip(x.shape, steps)]
        shape = tuple(self.rng.choice([1, n, self.rng.randint(1, n)]) for n in longest)
        return [self.start() for _ in x.shape], shape, {"steps": steps, "overhang": overhang}

    def axis(self, x):
        x = x if x.ndim else ir.reshape_to(x, (1,))
        return x, self.rng.randrange(x.ndim)

    def combiner(self):
        return self.rng.choice([ops.add, ops.add, ops.maximum, ops.minimum])

    def arithmetic(self, x):
        other = self.shaped(x.shape[self.rng.choice([0, 0, 1, 5]) :])
        op = self.rng.choice([ops.add, ops.subtract, ops.multiply, ops.maximum])
        return op(x, other) % MODULUS - 4

    def rearrange(self, x):
        x = ir.transpose(x, self.rng.sample(range(x.ndim), x.ndim))
        side = self.rng.choice([n for n in range(1, 13) if x.type.size % n == 0])
        return self.rng.choice([x, ir.reshape_to(x, (x.type.size // side, side))])

    def window(self, x):
        starts, shape, attrs = self.place(x)
        return ops.window(x, *starts, shape=shape, **attrs)

    def update(self, x):
        starts, shape, attrs = self.place(x)
        source = self.rng.choice([starts, [self.start() for _ in starts]])
        own = ops.window(x, *source, shape=shape, **attrs) + 1
        result = ops.update(x, self.rng.choice([own, self.shaped(shape)]), *starts, **attrs)
        return self.retire(x, result)

    def retire(self, old, new):
        """Mostly forget the old version of an array, as a program that writes in place does."""
        if self.rng.random() < 0.7:
            self.values = [new if x is old else x for x in self.values]
        return new

    def stencil(self, x):
        x, axis = self.axis(x)
        size = max(x.shape[axis] - 2, 1)
        new = ir.slice_axis(x, axis, 0, size) - ir.slice_axis(x, axis, 2, size)
        return self.retire(x, ir.update_axis(x, new, axis, 1))

    def reduce(self, x):
        axes = tuple(axis for axis in range(x.ndim) if self.rng.random() < 0.6)
        return ops.reduce(x, combine=self.combiner(), axes=axes)

    def normalise(self, x):
        x, axis = self.axis(x)
        total = ops.reduce(x, combine=self.combiner(), axes=(axis,))
        return x - ir.reshape_to(total, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))

    def ragged(self, x):
        x, axis = self.axis(x)
        mask = self.rng.choice([ops.less, ops.less_equal])(
            ir.positions(x.shape, axis), self.start()
        )
        return ops.reduce(ops.where(mask, x, 0), combine=ops.add, axes=(axis,))

    def scan(self, x):
        x, axis = self.axis(x)
        return ops.scan(x, combine=self.combiner(), axis=axis)

    def sort(self, x):
        return ops.argsort(self.axis(x)[0])

    def join(self, x):
        x, axis = self.axis(x)
        count = self.rng.choice([1, 1, 4]) if x.type.size < 100 else 0
        return ops.concatenate(x, *(self.like(x) for _ in range(count)), axis=axis)

    def indices(self, x):
        shape = self.rng.choice([(), (3,), x.shape[:1]])
        indices = [self.shaped(shape) for _ in range(self.rng.randint(1, x.ndim))]
        if shape and self.rng.random() < 0.4:
            indices[0] = ir.positions(shape, 0)
        return indices

    def gather(self, x):
        x, _ = self.axis(x)
        return ops.gather(x, *self.indices(x))

    def scatter(self, x):
        x, _ = self.axis(x)
        indices = self.indices(x)
        own = ops.gather(x, *indices)
        new = self.rng.choice([own * 2, self.like(own)])
        combine = self.rng.choice([None, ops.add, ops.maximum])
        return self.retire(x, ops.scatter(x, new, *indices, combine=combine, unique=False))

    def product(self, x):
        x = x if x.ndim >= 2 else ir.reshape_to(x, (1, x.type.size))
        other = self.shaped((*x.shape[:-2], x.shape[-1], self.rng.choice([1, 6, 10])))
        a, b = (ir.astype(y % MODULUS, FLOAT32) for y in (x, other))
        return ir.astype(a @ b, INT64)

    def inner(self, extra, like):
        program = Program(self.rng, [*self.values, *extra], self.depth + 1)
        program.extend(self.rng.randrange(5))
        return [program.like(x) for x in like]

    def branch(self, x):
        like = [x, self.pick()]
        first, second = ir.cond(self.shaped(()) > 0, *[lambda: self.inner(like, like)] * 2)
        self.values.append(second)
        return self.retire(x, first)

    def loop(self, x):
        carries, counted = [self.pick(), self.like(x), x], self.rng.random() < 0.5

        def body(trip, *carries):
            go, *results = self.inner([trip, *carries], [trip, *carries])
            return [ir.TRUE if counted else go < 4, *results]

        limit = self.rng.choice([0, 3, 4, 5, ops.minimum(self.start(), 4)])
        *others, last = ir.loop(body, carries, limit=limit)
        self.values += others
        return self.retire(x, last)
