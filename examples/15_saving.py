"""Lesson 15. Save a compiled function to a file, and run it where its source is not."""

import subprocess
import sys

import numpy as np

import rlx

FEES = np.array([0.0, 0.5, 2.0])


def years_to_double(balance, rate, tier):
    """The whole years that it takes, and the balance then."""
    target, years = 2 * balance, 0
    while balance < target:
        balance += balance * rate - FEES[tier]
        years += 1
    return years, balance


# The file holds the graph, with its loop, and `FEES`. The arguments only show their types.
rlx.save(years_to_double, "savings.rlx", 100.0, 0.05, 1)

# Another process needs nothing but rlx. Loading runs no code from the file.
program = "import rlx; print(rlx.load('savings.rlx')(500.0, 0.03, 2)[0])"
years = int(subprocess.check_output([sys.executable, "-c", program]))
print(f"Another process ran savings.rlx: {years} years")
assert years == years_to_double(500.0, 0.03, 2)[0]

# What is loaded is a compiled function like any other, so it has gradients.
loaded = rlx.load("savings.rlx")
slope = rlx.grad(lambda balance: loaded(balance, 0.03, 2)[1])(500.0)
assert np.isclose(slope, 1.03**years)
