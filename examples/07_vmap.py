"""Lesson 7. Write a function for one example, and `rlx.vmap` runs it on a batch."""

import numpy as np

import rlx


def eccentric_anomaly(mean_anomaly, eccentricity):
    """Where a planet is on its orbit: Kepler's equation, by Newton's method. Counts its steps."""
    angle = mean_anomaly if eccentricity < 0.8 else np.pi
    steps = 0
    while abs(error := angle - eccentricity * np.sin(angle) - mean_anomaly) > 1e-12:
        angle -= error / (1 - eccentricity * np.cos(angle))
        steps += 1
    return angle, steps


times = np.linspace(0, 2 * np.pi, 100)
eccentricities = np.array([0.0167, 0.2056, 0.967])  # The Earth, Mercury and Halley's comet.

# `in_axes` says which axis of each argument is the batch. None shares an argument among all.
one_orbit = rlx.vmap(eccentric_anomaly, in_axes=(0, None))
all_orbits = rlx.vmap(one_orbit, in_axes=(None, 0))
angles, steps = all_orbits(times, eccentricities)

# Each element takes its own branch and its own number of steps, as in two Python loops.
looped = np.array([[eccentric_anomaly(t, e) for t in times] for e in eccentricities])
assert np.allclose(angles, looped[..., 0]) and np.array_equal(steps, looped[..., 1])
print(f"Solved a batch of shape {angles.shape}, in {steps.min()} to {steps.max()} steps each")

# Transforms compose. This is one derivative for each element, which calculus confirms.
speed = rlx.grad(eccentric_anomaly, has_aux=True)
speeds, _ = rlx.vmap(speed, in_axes=(0, None))(times, eccentricities[2])
assert np.allclose(speeds, 1 / (1 - eccentricities[2] * np.cos(angles[2])))
print(f"The comet's angle grows {speeds.max() / speeds.min():.0f} times as fast near the Sun")
