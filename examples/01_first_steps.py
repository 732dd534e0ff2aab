"""Lesson 1. Put `rlx.jit` on a NumPy function, and it does the same, compiled."""

import timeit

import numpy as np

import rlx


def diffuse(plate, steps):
    """Let heat spread over `plate`, in place. Returns its mean temperature."""
    inside = plate[1:-1, 1:-1]
    for _ in range(steps):
        inside[:] = (plate[:-2, 1:-1] + plate[2:, 1:-1] + plate[1:-1, :-2] + plate[1:-1, 2:]) / 4
    return plate.mean()


def heated_on_one_side(size):
    plate = np.zeros((size, size))
    plate[0] = 100
    return plate


# Most programs write `@rlx.jit` above the `def`. This one keeps the plain function, to compare.
compiled = rlx.jit(diffuse)

# NumPy arrays go in and come out, and a write through a view reaches the caller's array.
ours, numpys = heated_on_one_side(64), heated_on_one_side(64)
mean = compiled(ours, 500)
assert np.isclose(mean, diffuse(numpys, 500))
assert np.allclose(ours, numpys)
print(f"Mean temperature: {mean:.2f}")

# The first call compiled the function. Calls with the same shapes and dtypes reuse that work.
for name, function in {"NumPy": diffuse, "rlx": compiled}.items():
    seconds = min(timeit.repeat(lambda f=function: f(ours, 500), number=1, repeat=3))
    print(f"{name}: {1000 * seconds:.1f} ms")
assert compiled.compilations == 1

# Another shape is compiled anew.
compiled(heated_on_one_side(16), 500)
assert compiled.compilations == 2
