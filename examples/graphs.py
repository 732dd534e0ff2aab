"""A tour of the graph-level interface: build a graph, print it, run it and transform it.

python examples/graphs.py --device cpu --svg arena.svg
"""

import argparse
import sys
from pathlib import Path

import numpy as np

import rlx
from rlx.ir import ops

X = np.arange(8, dtype=np.float32).reshape(2, 4)
WEIGHTS = {"w": np.arange(12, dtype=np.float32).reshape(4, 3), "scale": np.full((4, 3), 0.5)}


def build():
    """1. A builder's values are tracers, so operators and NumPy's functions work on them."""
    b = rlx.GraphBuilder("scaled")
    x = b.input("x", (2, 4), "float32")
    w, scale = b.param("w", (4, 3), "float32"), b.param("scale", (4, 3), "float32")
    graph = b.finish([np.sum(x @ (w * scale))])
    print(graph, dict(graph.op_counts()), sep="\n")
    return graph


def with_weights(compiled):
    for name, array in WEIGHTS.items():
        compiled.set_param(name, array)
    return compiled


def run(graph, session):
    """2. Parameters stay on the device. Inputs are fed as arrays or as bytes, or stay bound."""
    compiled = with_weights(session.compile(graph))
    print("run:", compiled.run({"x": X}))
    print("run_typed:", compiled.run_typed({"x": (X.astype("<f2").tobytes(), "float16")}))
    compiled.bind_handle("x", X)
    print("bound:", compiled.run())


def differentiate(graph, session):
    """3. A gradient is another graph. Its outputs are the loss, then the gradients."""
    compiled = with_weights(session.compile(rlx.grad_with_loss(graph, wrt=["w"])))
    loss, gradient = compiled.run({"x": X, "d_output": 1})
    print("loss:", loss, "gradient:", gradient.tolist())


def hoist(graph, session):
    """4. `w * scale` needs no input, so it can be computed once. A Session does this on request."""
    split = rlx.passes.split_param_invariant(graph)
    print(split.prepare, split.main, sep="\n")
    compiled = with_weights(session.compile(graph, cache_param_invariant=True))
    print("hoisted:", compiled.run({"x": X}))


def squaring_loop():
    def over_a_pair(function):
        b = rlx.GraphBuilder()
        return b.finish([function(b.input("x", 2, "float32"))])

    b = rlx.GraphBuilder("squares")
    condition, body = over_a_pair(lambda x: x), over_a_pair(lambda x: x * x)
    return b.finish(b.while_loop(condition, body, [b.input("x", 2, "float32")], max_iterations=3))


def lower(session):
    """5. Control flow holds subgraphs. For a target that has none, it becomes straight code."""
    loop = squaring_loop()
    for graph in (loop, rlx.passes.lower_control_flow(loop)):
        (squares,) = session.compile(graph).run({"x": [2, 3]})
        print(graph.op_counts()["while"], "loops:", squares.tolist())


@rlx.passes.rewrites(ops.tanh)
def hard_tanh(x):
    return ops.minimum(ops.maximum(x, -1), 1)


def approximate(graph):
    return rlx.passes.rewrite(graph, [hard_tanh])


def write_a_pass(session):
    """6. A pass is a function from graph to graph. This graph is traced rather than built."""
    graph = rlx.jit(lambda x: np.tanh(x / 4)).trace(X)
    print("approximated:", session.compile(graph, passes=[approximate]).run({"x": X})[0].tolist())


def plan_memory(path):
    """7. Arrays that are not needed at the same time share bytes of the arena."""
    b = rlx.GraphBuilder("layers")
    x = b.input("x", (256, 256), "float32")
    for i in range(5):
        x = np.tanh(x @ b.param(f"w{i}", (256, 256), "float32"))
    plan = rlx.arena_plan(b.finish([x]))
    print(plan)
    if path:
        path.write_text(plan.svg())


def fall_back(graph, device):
    """8. One graph and one set of parameters serve every device."""
    runner = with_weights(rlx.GraphDevices(graph))
    print("ran on {}: {}".format(*runner.run_try([device, "reference"], {"x": X})))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", help="by default, the best one there is")
    parser.add_argument("--svg", type=Path, help="where to draw the arena plan")
    options = parser.parse_args(arguments)
    session, graph = rlx.Session(options.device), build()
    run(graph, session)
    differentiate(graph, session)
    hoist(graph, session)
    lower(session)
    write_a_pass(session)
    plan_memory(options.svg)
    fall_back(graph, session.device)
    return 0


if __name__ == "__main__":
    sys.exit(main())
