"""Lesson 2. Python's `if`, `while` and `for` compile, even where the data decides them."""

import numpy as np

import rlx


@rlx.jit
def collatz(n):
    """How many steps take `n` to 1."""
    if n < 1:
        raise ValueError(f"{n} is not positive")
    steps = 0
    while n != 1:
        n = n // 2 if n % 2 == 0 else 3 * n + 1
        steps += 1
    return steps


# One compiled program holds the loop and every branch, so it serves any number.
assert [collatz(n) for n in np.array([1, 6, 27])] == [0, 8, 111]
assert collatz.compilations == 1

# It raises on just the calls that reach the `raise`.
try:
    collatz(np.int64(-5))
except ValueError as error:
    print("ValueError:", error)


@rlx.jit
def record_highs(prices, ceiling):
    """Each price that beats all before it, until one is over `ceiling`."""
    records = []
    for price in prices:
        if price > ceiling:
            break
        if not records or price > records[-1]:
            records.append(price)
    return np.array(records)


# The data may decide the size of a result, too.
prices = np.array([3.0, 1, 4, 1, 5, 9, 2, 6, 50, 3, 12])
print("Record highs:", record_highs(prices, 20))
assert record_highs(prices, 20).tolist() == [3, 4, 5, 9]


@rlx.jit
def countdown(x):
    return 0 if x[0] < 1 else 1 + countdown(x - 1)


# What rlx cannot compile, such as recursion whose end the data decides, it refuses and explains.
try:
    countdown(np.array([3]))
except rlx.Error as error:
    print(f"\n{error}")
