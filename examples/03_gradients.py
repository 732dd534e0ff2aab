"""Lesson 3. `rlx.grad` differentiates whatever compiles, loops and in-place writes included."""

import numpy as np

import rlx


def square_root(a):
    """Heron's method, for as long as it takes."""
    x = a
    while abs(x * x - a) > 1e-12:
        x = (x + a / x) / 2
    return x


# `grad` takes a function and gives a function, so it can be applied again.
slope = rlx.grad(square_root)
curvature = rlx.grad(slope)
print(f"At 4, the square root has slope {slope(4.0):.5f} and curvature {curvature(4.0):.5f}")
assert np.isclose(slope(4.0), 1 / 4) and np.isclose(curvature(4.0), -1 / 32)


def distance(throw, drag):
    """How far a ball flies through the air."""
    position = np.zeros(2)
    velocity = throw["speed"] * np.array([np.cos(throw["angle"]), np.sin(throw["angle"])])
    while position[1] >= 0:
        velocity -= 0.01 * drag * np.linalg.norm(velocity) * velocity
        velocity[1] -= 0.01 * 9.81
        position += 0.01 * velocity
    # Step back to where it crossed the ground, or the distance would jump with the step count.
    return position[0] - position[1] * velocity[0] / velocity[1]


# A gradient is taken in the first argument, and has its structure: here, a dict.
throw = {"speed": 30.0, "angle": np.pi / 4}
metres, gradient = rlx.value_and_grad(distance)(throw, 0.02)
print(f"At 45.0 degrees, a ball flies {metres:.2f} m")

# A small nudge to the plain function agrees.
nudged = distance({**throw, "speed": 30.000001}, 0.02)
assert np.isclose(gradient["speed"], (nudged - metres) / 0.000001)

# Follow the gradient uphill. With drag, the best throw is flatter than 45 degrees.
for _ in range(20):
    throw["angle"] += 0.005 * rlx.grad(distance)(throw, 0.02)["angle"]
print(f"At {np.degrees(throw['angle']):.1f} degrees, it flies {distance(throw, 0.02):.2f} m")
assert throw["angle"] < np.pi / 4 and distance(throw, 0.02) > metres
