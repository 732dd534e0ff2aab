"""Lesson 14. When a result is wrong or slow, ask rlx where."""

import numpy as np

import rlx


@rlx.jit
def entropy(counts):
    shares = counts / counts.sum()
    surprises = -np.log2(shares)
    return (shares * surprises).sum()


counts = np.array([4, 0, 2, 2])
assert np.isnan(entropy(counts))

# Is it the compiler? `check` runs the function plain and compiled, and raises if the two differ.
# To step through it in a debugger, call it within `rlx.disable_jit()`.
with np.errstate(all="ignore"):
    rlx.check(entropy, counts)

# They agree, so the fault is ours. `debug_nans` names the line, in gradients too.
try:
    with rlx.debug_nans():
        entropy(counts)
except FloatingPointError as error:
    print(error, end="\n\n")

# So the zeros must be left out.
assert np.isclose(entropy(counts[counts > 0]), 1.5)


@rlx.jit
def layer(x, weight):
    return np.tanh(x / np.sqrt(len(weight)) @ weight)


# Why is it slow? `explain` has advice, and `profile` says where the time goes.
x, weight = np.ones((2, 256, 256), np.float32)
(advice,) = layer.explain(x, weight).advice
assert "float64" in advice
print(advice, layer.profile(x, weight), sep="\n\n")
