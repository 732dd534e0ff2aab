"""Lesson 16. Split a batch among devices, and the same training step runs on all of them.

python examples/16_several_devices.py

Or across processes, on one machine or with the `--coordinator` address of the first of several:

python examples/16_several_devices.py --processes 2 --rank 0 &
python examples/16_several_devices.py --processes 2 --rank 1
"""

import argparse

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

import rlx

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--processes", type=int, default=1)
parser.add_argument("--rank", type=int, default=0, help="which of them this is, from 0")
parser.add_argument("--coordinator", default="127.0.0.1:8476", help="where process 0 listens")
args = parser.parse_args()

# Both of these come before any other use of jax or rlx. With no GPU, a CPU poses as four devices.
jax.config.update("jax_num_cpu_devices", 4)
if args.processes > 1:
    jax.distributed.initialize(
        args.coordinator,
        args.processes,
        args.rank,
        coordinator_bind_address=args.coordinator,
        cluster_detection_method="deactivate",
    )


def loss(weights, x, y):
    return np.mean((np.tanh(x @ weights["hidden"]) @ weights["out"] - y) ** 2)


@rlx.jit
def step(weights, x, y):
    """Nothing here mentions devices. XLA partitions it, and adds up their gradients."""
    value, gradients = rlx.value_and_grad(loss)(weights, x, y)
    for name in weights:
        weights[name] -= 0.1 * gradients[name]
    return value


def train(weights, x, y):
    return [float(step(weights, x, y)) for _ in range(50)]


# Every process has the same seed, so all make the same arrays and each keeps its own part.
rng = np.random.default_rng(0)
weights = {"hidden": rng.normal(size=(4, 16)) / 2, "out": rng.normal(size=16) / 4}
x = rng.normal(size=(64 * jax.device_count(), 4))
y = np.sin(x[:, 0]) - x[:, 1]

# Each device gets all of the weights, and its share of the rows.
mesh = jax.make_mesh((jax.device_count(),), ("data",))
copies = rlx.device_put(weights, NamedSharding(mesh, PartitionSpec()))
shares = rlx.device_put((x, y), NamedSharding(mesh, PartitionSpec("data")))

losses = train(copies, *shares)
assert np.allclose(losses, train(weights, x, y))
print(f"On {mesh.size} devices as on one, the loss falls from {losses[0]:.3f} to {losses[-1]:.3f}")
