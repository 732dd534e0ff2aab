"""Chains of products, reshapes, sums and sorts over arrays with several axes that change size."""

import numpy as np
from fuzz import programs

#: The labels of the axes of the three arguments.
ARGUMENTS = {"a": "pqr", "b": "qr", "m": "rs"}
SETTING = """import numpy as np
import rlx

def each(function, x):
    return rlx.vmap(function)(x) if len(x) else x

def smoothed(x, axis, steps):
    x = x.copy()
    rows = np.moveaxis(x, axis, 0)
    for _ in range(steps):
        rows[1:] += (rows[:-1] - rows[1:]) / 3
        x[:-1] = np.sin(x[:-1])
    return x

def f(a, b, m, p, k):
"""
STEPS = (
    "np.tanh({x})",
    "{x} * np.cos({x})",
    "{x} - {x}.mean({axis}, keepdims=True)",
    "np.cumsum({x}, {axis}) / 3",
    "np.sort({x}, {axis})",
    "np.flip({x}, {axis})",
    "np.roll({x}, 1, {axis})",
    "np.exp({x} - {x}.max({axis}, keepdims=True))",
    "{x} / (1 + ({x} * {x}).sum({axis}, keepdims=True))",
    "{x} + np.median({x}, {axis}, keepdims=True)",
    "np.sin({x}.reshape(-1, {x}.shape[-1])).reshape({x}.shape)",
    "np.cumsum({x}.reshape(len({x}), -1), 1).reshape({x}.shape) / 9",
    "np.cumsum({x}).reshape({x}.shape) / 9",
    "each(lambda y: np.tanh(y * y.sum()), {x})",
    "each(lambda y: y * np.sqrt(np.tanh(m @ m.T * y.max()) @ m + 99).mean(), {x})",
    "smoothed({x}, {axis}, k)",
    "np.linalg.solve(np.cos(m @ m.T) + 20 * np.eye(len(m)), m).sum() * {x}",
    "np.where(np.arange({x}.shape[-1]) < k, {x}, 0)",
)


class Case(programs.Case):
    setting = SETTING

    def inputs(self, call):
        """Each axis keeps one size, follows the size of the call, or goes its own way."""
        (*_, k), state = super().inputs(call)
        fixed, rng = np.random.default_rng(self.seed), np.random.default_rng([self.seed, call])
        options = ([fixed.choice([2, 6, 17]), self.size, rng.integers(2, 9)] for _ in "pqrs")
        sizes = {label: fixed.choice(x, p=[0.5, 0.3, 0.2]) for label, x in zip("pqrs", options)}
        arrays = (rng.standard_normal([sizes[x] for x in y]) for y in ARGUMENTS.values())
        return (*arrays, np.zeros(1, int), np.int64(k)), state


def generate(random, scale=1):
    arrays, lines = dict(ARGUMENTS), []
    for number in range(random.randint(2, 6) * scale):
        x, y = random.choice([*arrays][-2:] + ["a"]), random.choice([*arrays])
        left, right = arrays[x], arrays[y]
        known = [*dict.fromkeys(left + right)]
        if (roll := random.random()) < 0.3:
            labels = "".join(random.sample(known, random.randint(1, min(len(known), 3))))
            text = f"np.einsum('{left},{right}->{labels}', {x}, {y}) / 3"
        elif roll < 0.5 and left[-1] in "rs" and "rs".strip(left[-1]) not in left:
            labels = left[:-1] + "rs".strip(left[-1])
            text = f"{x} @ m{'.T' * (left[-1] == 's')} / 2"
        elif roll < 0.6:
            order = random.sample(range(len(left)), len(left))
            labels, text = "".join(left[i] for i in order), f"{x}.transpose({order})"
        else:
            labels, text = left, random.choice(STEPS).format(x=x, axis=random.randrange(len(left)))
        arrays[f"t{number}"] = labels
        lines.append(f"t{number} = {text}")
    smooth, results = random.random() < 0.4, [*arrays][-2:]
    total = " + ".join(f"np.sin({x}).sum()" for x in results)
    lines.append(f"return {total if smooth else ', '.join(results)}")
    body = "".join(f"    {line}\n" for line in lines)
    return Case(body, 5, ("float64",) * 3, random.randint(0, 999), smooth)
