"""Lesson 12. Under `rlx.jit` lies a graph, which you can build, run and transform yourself.

python examples/12_graphs.py --svg arena.svg
"""

import argparse
from pathlib import Path

import numpy as np

import rlx
from rlx.ir import ops

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--svg", type=Path, help="where to draw the plan of the memory")
args = parser.parse_args()

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(4, 3), "scale": np.full((4, 3), 0.5)}
EXPECTED = np.sum(X @ (WEIGHTS["w"] * WEIGHTS["scale"]))
session = rlx.Session()


def with_weights(compiled):
    for name, array in WEIGHTS.items():
        compiled.set_param(name, array)
    return compiled


# 1. A builder's values are tracers, so operators and NumPy's functions work on them.
b = rlx.GraphBuilder("scaled")
x = b.input("x", (2, 4), "float32")
w, scale = b.param("w", (4, 3), "float32"), b.param("scale", (4, 3), "float32")
graph = b.finish([np.sum(x @ (w * scale))])
print(graph)

# 2. Parameters stay on the device. Inputs are fed as arrays or as bytes, or stay bound.
compiled = with_weights(session.compile(graph))
assert compiled.run({"x": X}) == [EXPECTED]
((data, dtype),) = compiled.run_typed({"x": (X.astype("<f2").tobytes(), "float16")})
assert np.frombuffer(data, dtype) == EXPECTED
compiled.bind_handle("x", X)
assert compiled.run() == [EXPECTED]

# 3. A gradient is another graph. Its outputs are the loss, then the gradients.
compiled = with_weights(session.compile(rlx.grad_with_loss(graph, wrt=["w"])))
loss, gradient = compiled.run({"x": X, "d_output": 1})
assert loss == EXPECTED and np.array_equal(gradient, X.sum(axis=0)[:, None] * WEIGHTS["scale"])

# 4. `w * scale` needs no input, so it can be computed once. A Session does this on request.
split = rlx.passes.split_param_invariant(graph)
print("Once:", *split.prepare.op_counts(), "| On each run:", *split.main.op_counts())
compiled = with_weights(session.compile(graph, cache_param_invariant=True))
assert compiled.run({"x": X}) == [EXPECTED]


# 5. Control flow holds subgraphs. For a target that has none, it becomes straight code.
def over_a_pair(function):
    b = rlx.GraphBuilder()
    return b.finish([function(b.input("x", 2, "float32"))])


b = rlx.GraphBuilder("squares")
condition, body = over_a_pair(lambda x: x), over_a_pair(lambda x: x * x)
loop = b.finish(b.while_loop(condition, body, [b.input("x", 2, "float32")], max_iterations=3))
straight = rlx.passes.lower_control_flow(loop)
assert loop.op_counts()["while"] == 1 and straight.op_counts()["while"] == 0
for form in (loop, straight):
    assert session.compile(form).run({"x": [2, 3]})[0].tolist() == [2**8, 3**8]


# 6. A pass is a function from graph to graph. This one swaps each tanh for something cheaper.
@rlx.passes.rewrites(ops.tanh)
def hard_tanh(x):
    return ops.minimum(ops.maximum(x, -1), 1)


def approximate(graph):
    return rlx.passes.rewrite(graph, [hard_tanh])


traced = rlx.jit(lambda x: np.tanh(x / 4)).trace(X)
(result,) = session.compile(traced, passes=[approximate]).run({"x": X})
assert np.array_equal(result, np.clip(X / 4, -1, 1))

# 7. Arrays that are not needed at the same time share bytes of one block of memory, the arena.
b = rlx.GraphBuilder("layers")
x = b.input("x", (256, 256), "float32")
for i in range(5):
    x = np.tanh(x @ b.param(f"w{i}", (256, 256), "float32"))
plan = rlx.arena_plan(b.finish([x]))
print(plan)
if args.svg:
    args.svg.write_text(plan.svg())

# 8. One graph and one set of parameters serve every device. The first that can run it does.
runner = with_weights(rlx.GraphDevices(graph))
device, outputs = runner.run_try([session.device, "reference"], {"x": X})
assert outputs == [EXPECTED]
print("Ran on", device)
