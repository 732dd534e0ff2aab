"""Programs within the stated limits compile, and those past them are soon refused."""

import functools
import gc
import resource
import subprocess
import sys

import numpy as np
import pytest
from oracle import agree

import rlx
from rlx.trace.core import budget

X = np.arange(4.0)
#: What a process may use before it refuses a program. Reaching the limit itself takes far more.
CPU_SECONDS, DATA_BYTES = 30, 1 << 30


def descend(x, depth):
    if depth == 0:
        return x
    return descend(x + 1, depth - 1)


def nested_branches(x, depth):
    if depth and x[depth % 4] > -depth:
        return nested_branches(np.sin(x), depth - 1) * 2
    return x.sum()


def nested_loops(x, depth):
    for _ in range(int(x[0]) if depth else 0):
        x = nested_loops(x, depth - 1)
    return x + 1


def halve(x):
    return halve(x / 2) if x.max() > 1 else x


def named_steps(x):
    for i in range(10**7):
        x = x + len(str(i))
    return x


def refuse_all():
    for words, function, *args in [
        ("frames", descend, 10**6),
        ("nested here", halve),
        ("nested here", nested_branches, budget.DEEPEST_NESTING + 1),
        ("nested here", nested_loops, 40),
        ("would unroll", named_steps),
    ]:
        with pytest.raises(rlx.Error, match=words) as caught:
            rlx.jit(function, device="reference")(X, *args)
        assert caught.value.where.function == function.__name__


def test_refusals_come_before_time_or_memory_runs_out():
    def cap():
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))
        resource.setrlimit(resource.RLIMIT_DATA, (DATA_BYTES, DATA_BYTES))

    script = f"import runpy; runpy.run_path({__file__!r})['refuse_all']()"
    environment = {"PYTHONPATH": ":".join(sys.path), "OPENBLAS_NUM_THREADS": "1"}
    subprocess.run([sys.executable, "-c", script], preexec_fn=cap, env=environment, check=True)


def test_operations_outside_loops_count(monkeypatch):
    def doubling(x, depth):
        return doubling(x + 1, depth - 1) * doubling(x - 1, depth - 1) if depth else x

    monkeypatch.setattr(budget, "MOST_OPERATIONS", 1000)
    with pytest.raises(rlx.Error, match="more than 1,000 operations"):
        rlx.jit(doubling, device="reference")(X, 40)


def test_recursion_as_deep_as_python_allows():
    before = sys.getrecursionlimit(), gc.get_threshold()
    agree(descend, (X, 850))
    assert (sys.getrecursionlimit(), gc.get_threshold()) == before


def test_cached_recursion_stays_linear():
    @functools.cache
    def fibonacci(n):
        return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)

    agree(lambda x: x * fibonacci(80), (X,))


def test_deepest_nesting():
    agree(nested_branches, (X, budget.DEEPEST_NESTING - 1))


def chain(x, length):
    for step in [np.sin, np.negative] * (length // 2):
        x = step(x)
    return x.sum()


def test_a_chain_of_50_000_operations():
    text = str(agree(chain, (X, 50_000)).explain(X, 50_000).graph)
    gc.collect()
    assert text.count("sin(") == 25_000


def test_gradient_of_a_chain_longer_than_the_stack():
    gradient = rlx.jit(rlx.grad(chain), device="reference")
    assert gradient(np.zeros(1), budget.STACK_FRAMES + 4) == 1


def long_nested_loops(x, depth, total):
    for i in range(x.size):
        total[i] += np.sin(x * i).cumsum().std() if x[i] > 1 else x[:i].sum()
        if depth and i == x[depth % 5]:
            long_nested_loops(x, depth - 1, total)


def test_a_loop_does_not_double_the_tracing_of_those_in_it(monkeypatch):
    monkeypatch.setattr(budget, "MOST_OPERATIONS", 10_000)
    agree(long_nested_loops, (np.arange(5.0), 9, np.zeros(5)))


def test_a_size_that_a_long_inner_loop_computes_from_constants():
    def f(x):
        x, sizes = x.copy(), [1, 2, 3]
        for _ in range(6):
            k = 0
            for i in range(5):
                for function in (np.sin, np.cos, np.tanh) * 20:
                    x[i] = function(x[i])
                x[k] += len("ab" * sizes[k % 3])
                k += 1
            x[0] += len("a" * k)
        return x

    agree(f, (np.arange(5.0),))
