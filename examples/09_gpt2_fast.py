"""Lesson 9. Store GPT-2's weights as float16 or int8, without touching the model's code.

Each new token reads every weight once, so the fewer bytes they take, the faster it can come. NumPy
widens a whole matrix before a product, whereas rlx widens each weight as it reads it.
"""

from dataclasses import dataclass

import numpy as np
from gpt2_model import empty_cache, from_command_line, generate, next_logits, softmax, timed

import rlx


@dataclass
class Int8:
    """A matrix of bytes, with a scale for each row and column. rlx compiles its operators."""

    values: np.ndarray
    rows: np.ndarray
    columns: np.ndarray

    #: Makes NumPy leave `x @ self` to `__rmatmul__`.
    __array_ufunc__ = None

    @classmethod
    def of(cls, matrix):
        columns = np.abs(matrix).max(axis=0)
        rows = np.abs(matrix / columns).max(axis=1) / 127
        return cls(np.rint(matrix / columns / rows[:, None]).astype(np.int8), rows, columns)

    def __matmul__(self, vector):
        return self.values @ (self.columns * vector) * self.rows

    def __rmatmul__(self, x):
        return (x * self.rows) @ self.values * self.columns

    def __getitem__(self, index):
        return self.values[index] * self.rows[index, None] * self.columns


def with_matrices(convert, weights):
    """Vectors and the table of positions stay float32, so the arithmetic does too."""
    small = rlx.tree.map(lambda x: convert(x) if x.ndim == 2 else x, weights)
    return {**small, "positions": weights["positions"]}


def next_probabilities(weights, prompt):
    return softmax(next_logits(weights, empty_cache(weights, len(prompt)), prompt, 0))


weights, prompt, count, decode = from_command_line(__doc__.splitlines()[0])
exact = next_probabilities(weights, prompt)
compiled = rlx.jit(generate, static="count")

for name, convert in {"float32": np.float32, "float16": np.float16, "int8": Int8.of}.items():
    small = with_matrices(convert, weights)
    megabytes = sum(x.nbytes for x in rlx.tree.leaves(small)) / 1e6
    tokens, seconds = timed(compiled, rlx.device_put(small), prompt, count, repeats=3)

    # Rounding changes the model a little: this much probability moves to other next tokens.
    probabilities = next_probabilities(small, prompt)
    moved = np.abs(probabilities - exact).sum() / 2
    assert moved < 0.1 and tokens[0] == probabilities.argmax()

    print(f"{name}: {megabytes:.1f} MB, {count / seconds:.0f} tokens a second, {moved:.1%} moved")
    print(f"  {decode(tokens.tolist())!r}")
