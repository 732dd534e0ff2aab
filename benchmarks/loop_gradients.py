"""What a gradient costs through a loop with no bound, and through a recurrent network.

python benchmarks/loop_gradients.py [--device cpu]
"""

import argparse
import timeit

import jax
import jax.numpy as jnp
import numpy as np

import rlx

STEPS, BATCH, WIDTH = 1000, 32, 128


def pendulums(stiffness, duration):
    """Swing for `duration`, in steps whose length depends on the motion."""
    angle, speed, time, steps = np.ones_like(stiffness), np.zeros_like(stiffness), 0.0, 0
    while time < duration:
        step = 1e-3 / (1 + 0.01 * np.mean(speed * speed))
        speed = speed - step * stiffness * np.sin(angle)
        angle = angle + step * speed
        time += step
        steps += 1
    return np.sum(angle * angle), steps


def recurrent(weights, inputs):
    state, loss = np.zeros_like(inputs[0]), np.float32(0)
    for t in range(len(inputs)):
        state = np.tanh(state @ weights + inputs[t])
        loss += np.mean(state * state)
    return loss


def recurrent_by_scan(weights, inputs):
    def step(carry, x):
        state = jnp.tanh(carry[0] @ weights + x)
        return (state, carry[1] + jnp.mean(state * state)), None

    return jax.lax.scan(step, (jnp.zeros_like(inputs[0]), jnp.float32(0)), inputs)[0][1]


def milliseconds(*calls, rounds=9):
    """The best time of each call. They take turns, so that they see the same machine."""
    times = [[timeit.timeit(call, number=1) for call in calls] for _ in range(rounds + 1)]
    return 1e3 * np.min(times[1:], axis=0)


def unbounded_loop(device, size):
    forward = rlx.jit(pendulums, device=device)
    gradient = rlx.jit(rlx.grad(pendulums, has_aux=True), device=device)
    stiffness = np.linspace(1, 2, size)
    for duration in np.array([1.0, 100.0]):
        ahead, back = milliseconds(
            lambda duration=duration: forward(stiffness, duration),
            lambda duration=duration: gradient(stiffness, duration),
        )
        trips = forward(stiffness, duration)[1]
        planned = gradient.explain(stiffness, duration).arena_bytes
        print(
            f"{size:9} {trips:8} {ahead:10.2f} {back:11.2f} {back / ahead:6.1f}x"
            f" {planned:13} {gradient.compilations:12}"
        )


def recurrent_network(device):
    generator = np.random.default_rng(0)
    weights = generator.normal(0, 0.5 / WIDTH**0.5, (WIDTH, WIDTH)).astype(np.float32)
    inputs = generator.normal(size=(STEPS, BATCH, WIDTH)).astype(np.float32)
    ours, theirs = rlx.jit(rlx.grad(recurrent), device=device), jax.jit(jax.grad(recurrent_by_scan))
    on_ours = rlx.device_put((weights, inputs), device)
    on_theirs = jax.device_put((weights, inputs), jax.devices(device)[0])
    with jax.default_matmul_precision("highest"):
        np.testing.assert_allclose(np.asarray(ours(*on_ours)), theirs(*on_theirs), atol=1e-5)
        mine, baseline = milliseconds(
            lambda: rlx.block_until_ready(ours(*on_ours)),
            lambda: jax.block_until_ready(theirs(*on_theirs)),
        )
    print(f"\nGradient of a recurrent network: {STEPS} steps, batch {BATCH}, width {WIDTH}")
    print(f"rlx {mine:.1f} ms, jax.lax.scan {baseline:.1f} ms: {mine / baseline:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    print(f"Gradient of a data-dependent loop on {device}")
    print("pendulums    trips forward ms gradient ms   ratio planned bytes compilations")
    for size in (1, 16, 256):
        unbounded_loop(device, size)
    recurrent_network(device)
