"""Native code in a process: signals, forks, threads, the disk cache, and the caller's arrays."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx
from rlx.kernels.llvm import binary
from rlx.runtime.cpu import code, device, support

needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs signals and fork")

PROGRAM = """
import sys
import numpy as np
import rlx
from rlx.kernels.llvm import binary

@rlx.jit(device="cpu")
def smooth(x):
    for i in range(1, len(x)):
        x[i] = np.tanh(x[i]) + x[i - 1] / 2
    return x.sum() + np.exp(x[:, None] - x).max(0) @ x

@rlx.jit(device="cpu")
def spin(x):
    for i in range(len(x)):
        while x[i] >= 0:
            x[i] = np.sqrt(x[i] + 2)
"""


def run_program(tmp_path, ending, **environment):
    (script := tmp_path / "program.py").write_text(PROGRAM + ending)
    command, environment = [sys.executable, script], os.environ | environment
    return subprocess.check_output(command, env=environment, text=True, timeout=100).split()


def test_a_second_process_loads_neither_jax_nor_the_optimiser(tmp_path):
    ending = """
if "AGAIN" in __import__("os").environ:
    del binary.optimised
print(smooth(np.linspace(0, 1, 900)), "jax" in sys.modules)
"""
    cache = {"RLX_CACHE_DIR": str(tmp_path / "cache")}
    first = run_program(tmp_path, ending, **cache, PYTHONHASHSEED="1")
    assert first[1] == "False"
    assert run_program(tmp_path, ending, **cache, PYTHONHASHSEED="2", AGAIN="") == first


@needs_posix
@pytest.mark.parametrize("trips", [1, 100_000], ids=["serial", "on threads"])
def test_ctrl_c_stops_an_endless_loop(tmp_path, trips):
    """The process would otherwise run into its time limit."""
    ending = f"""
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
spin(-np.ones({trips}))
threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
try:
    spin(np.ones({trips}))
except KeyboardInterrupt:
    print("stopped", spin(-np.ones({trips})))
"""
    assert run_program(tmp_path, ending) == ["stopped", "None"]


def softened(x):
    return np.tanh(x).sum()


WARM = rlx.jit(softened, device="cpu")


def in_child(results):
    x = rand(200_000)
    results.put((WARM(x), rlx.jit(lambda x: softened(2 * x), device="cpu")(x)))


@needs_posix
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_calls_and_compiles():
    x, context = rand(200_000), multiprocessing.get_context("fork")
    WARM(x)
    child = context.Process(target=in_child, args=[results := context.Queue()])
    child.start()
    assert_same(results.get(timeout=100), (softened(x), softened(2 * x)))
    child.join()


def test_other_threads_run_during_a_call():
    def wait_for(flag):
        count = 0
        while not flag[count % len(flag)]:
            count += 1

    compiled, flag = rlx.jit(wait_for, device="cpu"), np.ones(3, bool)
    compiled(flag)
    flag[:] = False
    waiter = threading.Thread(target=compiled, args=[flag], daemon=True)
    waiter.start()
    time.sleep(0.05)
    flag[:] = True
    waiter.join(100)
    assert not waiter.is_alive()


def layouts():
    matrix = rand(300, 400)
    record = np.zeros((150, 200), [("tag", "i1"), ("value", "f8")])
    unaligned = np.zeros(150 * 200 * 8 + 1, np.uint8)[1:].view(float).reshape(150, 200)
    record["value"] = unaligned[...] = matrix[:150, :200]
    swapped = matrix[:150, :200].astype(">f8")
    return matrix[::2, ::-2], matrix[:200, :150].T, record["value"], unaligned, swapped


@pytest.mark.parametrize("number", range(5))
def test_arguments_with_any_layout(number):
    def relax(u):
        for i in range(1, len(u)):
            u[i, 1:] += u[i - 1, :-1] / 2
        return u.sum(0) + u[0] @ u.T @ u

    got, want = layouts()[number], layouts()[number]
    assert_same(rlx.jit(relax, device="cpu")(got), relax(want))
    assert_same(got.astype(float), want.astype(float))


@pytest.mark.parametrize("count", [5, 90_000], ids=["journal", "more than it holds"])
def test_an_error_takes_back_the_writes_to_a_large_argument(count):
    def bump(table, places):
        i = 0
        while places[i] != -1:
            table[places[i]] = table[places[i]] * 2 + 1
            i += 1

    good = np.append(np.arange(count) % 70_000, -1)
    bad = np.where(np.arange(count + 1) == count - 1, 10**6, good)
    agree(bump, (rand(80_000), bad), (rand(80_000), good), (rand(80_000), bad), device="cpu")


@pytest.mark.native
def test_the_rule_that_picks_a_backend(monkeypatch):
    def formula(x):
        return np.tanh(x * 2 + 1) * x - 3

    def in_place(x):
        x[...] = formula(x)

    def backend(function, length, **options):
        x = rand(length)
        compiled = rlx.jit(function, device="cpu", **options)
        assert_same(compiled(x.copy()), function(x.copy()))
        return compiled.explain(x).backend

    monkeypatch.setattr(device, "MIN_XLA_SIZE", 100)
    assert backend(formula, 100) == backend(formula, 9, backend="xla") == "xla"
    assert backend(formula, 99) == backend(formula, 100, backend="native") == "native"
    assert backend(in_place, 100) == backend(lambda x: formula(x).sum(), 100) == "native"


def test_threads_follow_the_quota_of_a_container(tmp_path):
    def quota(groups, limits):
        root = tmp_path / str(len([*tmp_path.iterdir()]))
        files = {f"sys/fs/cgroup/{name}": text for name, text in limits.items()}
        for name, text in (files | {"proc/self/cgroup": groups}).items():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
        return support.cpu_quota(root)

    assert quota("0::/a/b\n", {"a/cpu.max": "150000 100000", "a/b/cpu.max": "max 100000"}) == 1.5
    old = {"cpu/a/cpu.cfs_quota_us": "300000", "cpu/a/cpu.cfs_period_us": "100000"}
    assert quota("4:memory:/a\n1:cpu:/a\n", old) == 3
    assert quota("1:cpu:/a\n", old | {"cpu/a/cpu.cfs_quota_us": "-1"}) == np.inf


@pytest.mark.native
def test_a_bad_number_of_threads_is_refused(monkeypatch):
    monkeypatch.setenv("RLX_NUM_THREADS", "many")
    with pytest.raises(rlx.Error, match="RLX_NUM_THREADS is 'many'"):
        rlx.jit(lambda x: x + 1, device="cpu")(rand(3))


@pytest.mark.parametrize(
    ("processor", "start"),
    [
        (binary.Processor("arm64-apple-darwin", "apple-m1", "+neon"), b"\xcf\xfa\xed\xfe"),
        (binary.Processor("x86_64-pc-windows-msvc", "haswell", "+avx"), b"\x7fELF"),
        (binary.Processor("x86_64-unknown-linux-gnu", "x86-64", ""), b"\x7fELF"),
    ],
    ids=["macOS", "Windows", "oldest x86"],
)
def test_code_compiles_for_other_systems(processor, start):
    def everything(x, places):
        out = np.zeros(len(places), np.float16)
        for i in range(len(places)):
            while out[i] < 9:
                out[i] += np.exp(x[places[i], 0]) ** x[0, 0]
        return out, np.sin(x @ x).cumsum(1), np.sort(x)

    graph = rlx.jit(everything, device="cpu").explain(rand(200, 200), np.arange(9000)).graph
    module = code.Source(graph, {}, code.Variant(), processor).module
    for text in module.text, support.support_text(windows="windows" in processor.triple):
        assert binary.object_code(text, processor).startswith(start)
