"""Memory shared with NumPy, jax, torch and CuPy, in both directions."""

import contextlib
import gc
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracle import assert_same, rand

import rlx
from rlx.api.exchange import on_gpu
from rlx.runtime.dlpack import Memory
from rlx.runtime.registry import get_device
from rlx.runtime.xla.memory import LARGE_BYTES, Pool

torch = pytest.importorskip("torch")
needs_cuda = pytest.mark.skipif(not rlx.is_available("cuda"), reason="no cuda device")

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.T,
    "unaligned": lambda x: x[1:],
    "block": lambda x: x[1:, 1:4],
    "reshaped": lambda x: x[1:].reshape(5, 3)[::2],
    "element": lambda x: x[2, 3, ...],
    "empty": lambda x: x[4:],
}
#: For so many cycles, a stream is kept busy while the host goes on.
DELAY = 100_000_000


def bump(x):
    x += 1
    return x * 2


def grid():
    return rand(4, 5, dtype=np.float32)


def tensor(array, device):
    return torch.tensor(array, device="cuda" if device == "cuda" else "cpu")


def host(x):
    return x.cpu().numpy() if isinstance(x, torch.Tensor) else np.asarray(x)


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_an_exported_view_shares_writes_both_ways(view, device):
    plain = grid()
    x = rlx.device_put(plain, device)
    theirs = torch.from_dlpack(view(x))
    for array, part in (x, theirs), (plain, view(plain)):
        part *= 3
        array += 1
    assert_same([host(theirs), host(x)], [view(plain), plain])


@pytest.mark.parametrize("size", [4, LARGE_BYTES])
def test_exported_memory_is_neither_donated_nor_reused(size):
    step = rlx.jit(bump)
    x = step(rlx.device_put(np.zeros(size), "cpu"))
    theirs = np.from_dlpack(x[::-1])
    before = step(x)
    theirs[0] = 10
    assert (theirs[1], x[-1], before[-1]) == (3, 10, 6)
    buffer = weakref.ref(x.buffer)
    del x
    for _ in range(3):
        step(before)
    assert theirs[:2].tolist() == [10, 3]
    del theirs
    gc.collect()
    assert buffer() is None


def test_export_options(device):
    x = rlx.device_put(np.arange(3.0), device)
    np.from_dlpack(x, device="cpu", copy=True)[0] = 5
    assert x.tolist() == [0, 1, 2] and not x.buffer.shared
    assert hasattr(x, "__cuda_array_interface__") == (device == "cuda")
    with pytest.raises(BufferError, match="read"):
        np.broadcast_to(x, (2, 3)).__dlpack__()


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", "bfloat16", "complex64"])
def test_dtypes(dtype, device):
    plain = np.arange(3).astype(dtype)
    theirs = torch.from_dlpack(rlx.device_put(plain, device))
    assert theirs.dtype == getattr(torch, dtype) and theirs.tolist() == plain.tolist()
    assert_same(np.asarray(rlx.device_put(theirs, device)), plain)


def test_a_pending_error_is_raised_on_export(device):
    x, index = rlx.device_put((np.ones(2), np.array([5])), device)
    picked = x[index]
    with pytest.raises(IndexError, match="index 5"):
        torch.from_dlpack(picked)


def test_nothing_stale_is_hoisted_from_shared_memory(device):
    w = rlx.device_put(np.zeros(2, np.float32), device)
    f = rlx.jit(lambda w, x: np.exp2(w) * x, params=0)
    builder = rlx.GraphBuilder("scaled")
    output = np.exp2(builder.param("w", (2,), "float32")) * builder.input("x", (2,), "float32")
    graph = rlx.Session(device).compile(builder.finish([output]), cache_param_invariant=True)
    graph.set_param("w", w)
    ones = np.ones(2, np.float32)
    for want in (1, 2, 4):
        assert f(w, ones).tolist() == graph.run({"x": ones})[0].tolist() == [want, want]
        torch.from_dlpack(w).add_(1)


def test_a_graph_is_fed_tensors(device):
    graph = rlx.Session(device).compile(rlx.jit(lambda x: x + 1).trace(np.ones(2, np.float32)))
    assert graph.run({"x": tensor([1.0, 2.0], device).bfloat16()})[0].tolist() == [2, 3]


def test_an_array_and_its_export_cannot_be_written_in_one_call(device):
    x = rlx.device_put(np.ones(4), device)
    with pytest.raises(rlx.Error, match="shares memory"):
        rlx.jit(lambda a, b: (bump(a), b.sum()))(x, torch.from_dlpack(x))
    assert x.tolist() == [1] * 4


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_cuda)])
def test_tensors_are_read_and_written(view, device):
    plain = grid()
    theirs = tensor(plain, device)
    result = rlx.jit(bump, device=device)(view(theirs))
    assert isinstance(result, rlx.Array) == (device == "cuda")
    assert_same([host(result), host(theirs)], [host(bump(view(plain))), plain])


@pytest.mark.skipif(not rlx.is_available("emulator"), reason="no emulator device")
@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[::-1, ::-2]], ids=[*VIEWS, "back"])
def test_kernels_use_foreign_memory_where_it_lies(view):
    plain, theirs = grid(), grid()
    x = rlx.Array(*on_gpu(Memory.of_array(view(theirs)), get_device("emulator")))
    assert_same([host(rlx.jit(bump)(x)), theirs], [host(bump(view(plain))), plain])


@pytest.mark.parametrize("device", ["reference", pytest.param("cuda", marks=needs_cuda)])
def test_a_tensor_stays_itself(device):
    def step(state, again):
        state["count"] += 1
        state["w"] += 1
        return again, again[1:], again.sum()

    w = tensor([1.0, 2.0], device)
    state = {"count": 0, "w": w}
    same, tail, total = rlx.jit(step, device=device)(state, w)
    tail[0] = 9
    assert same is state["w"] is w and (w.tolist(), total, state["count"]) == ([2, 9], 5, 1)


def test_overlapping_tensors_on_the_host():
    def shift(a, b):
        a += 1
        return b.sum()

    x = torch.zeros(4)
    assert rlx.jit(shift, device="reference")(x[:3], x[1:]) == 2


def test_large_arrays_reach_the_cpu_without_a_copy(monkeypatch):
    monkeypatch.delattr(Pool, "stage")
    f = rlx.jit(lambda x: (x[1:], np.sin(x).sum()), device="cpu")
    ours, theirs = torch.zeros(LARGE_BYTES), jnp.zeros(LARGE_BYTES, device=jax.devices("cpu")[0])
    assert f(ours)[0].ctypes.data == ours.data_ptr() + 4
    assert f(theirs)[0].ctypes.data == theirs.unsafe_buffer_pointer() + 4


def test_tensors_that_are_more_than_their_memory():
    f = rlx.jit(lambda x: x + 0, device="reference")
    z, w = torch.tensor([1 + 2j]), torch.ones(1, requires_grad=True)
    assert (f(z.conj()), f(z.conj().imag)) == (1 - 2j, -2)
    with pytest.raises(ValueError, match="read-only"):
        rlx.jit(bump, device="reference")(z.conj())
    with pytest.raises(rlx.TraceError, match="requires a gradient"):
        f(w)
    with torch.no_grad():
        assert f(w) == 1
    for x in (torch.eye(2).to_sparse(), torch.ones(2).to(torch.float8_e5m2), w.detach().to("meta")):
        with pytest.raises(rlx.TraceError, match="Tensor` cannot be read"):
            f(x)


def test_jax_arrays_are_read_only():
    x, double = jnp.arange(4.0), rlx.jit(lambda x: x * 2)
    assert jnp.from_dlpack(double(x)).tolist() == [0, 2, 4, 6]
    assert rlx.grad(lambda p: p["w"] @ p["w"])({"w": x})["w"].tolist() == [0, 2, 4, 6]
    assert double(x.astype(jnp.bfloat16)).dtype == jnp.bfloat16
    assert len(double.trace(x).inputs) == 1
    with pytest.raises(ValueError, match="read-only"):
        rlx.jit(bump)(x)
    bump(rlx.device_put(x))
    assert x.tolist() == [0, 1, 2, 3]
    with pytest.raises(rlx.TraceError, match=r"rlx\.to_jax"):
        jax.jit(double)(x)


@needs_cuda
@pytest.mark.parametrize("view", [*VIEWS.values(), lambda x: x[::-1, ::-2]], ids=[*VIEWS, "back"])
def test_cupy_both_ways(view):
    cupy = pytest.importorskip("cupy")
    plain, theirs = grid(), cupy.asarray(grid())
    result = rlx.jit(bump)(view(theirs))
    assert_same([cupy.asarray(result).get(), theirs.get()], [host(bump(view(plain))), plain])
    ours = rlx.device_put(plain, "cuda")
    cupy.asarray(view(ours))[...] = view(plain)[...] = 7
    assert_same(host(ours), plain)


@needs_cuda
def test_gpu_arrays_are_not_copied():
    cupy = pytest.importorskip("cupy")
    tail = rlx.jit(lambda x: x[4:])
    for x in (torch.ones(8, device="cuda"), cupy.ones(8, np.float32), jnp.ones(8)):
        start = x.__cuda_array_interface__["data"][0]
        assert tail(x).__cuda_array_interface__["data"][0] == start + 16
    ours = rlx.device_put(np.ones(8, np.float32), "cuda")
    assert jnp.from_dlpack(ours).unsafe_buffer_pointer() == ours.buffer.address


def slowly(x, trips):
    for _ in range(trips):
        x[...] = np.roll(x, 1) + 1
    return x * 1


@needs_cuda
@pytest.mark.parametrize("stream", ["default_stream", "Stream"])
def test_streams_are_ordered(stream):
    """Each step is slow on one side's stream. The first round compiles, which would hide a race."""
    step, slow, size = rlx.jit(bump), rlx.jit(slowly), 1 << 20
    with torch.cuda.stream(getattr(torch.cuda, stream)()):
        for _ in range(2):
            x, ours = torch.zeros(size, device="cuda"), rlx.device_put(np.zeros(size, "f"), "cuda")
            exported = torch.from_dlpack(slow(ours, 2000)).clone()
            slow(x, 2000)
            written = x.clone()

            alias = torch.from_dlpack(ours)
            torch.cuda._sleep(DELAY)
            alias.fill_(3)
            doubled = step(ours)

            torch.cuda._sleep(DELAY)
            late = alias.clone()
            del alias, ours
            reused = [doubled + 1 for _ in range(4)]
            found = [exported, written, doubled, late, reused[-1]]
            assert [{*np.unique(host(y))} for y in found] == [{2000}, {2000}, {8}, {4}, {9}]


class Exporter:
    """Another library's array, which knows DLPack's versions."""

    __module__ = "numpy"  # rlx would look inside an object of the user's own class.

    def __init__(self, array):
        self.array = array

    def __array__(self):
        return self.array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class UnversionedExporter(Exporter):
    __module__ = "numpy"

    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def test_read_only_memory_is_read_and_never_written():
    x, compiled = grid(), rlx.jit(bump, device="cpu")
    compiled(Exporter(x))
    for read_only in (Exporter(np.broadcast_to(x, x.shape)), UnversionedExporter(x)):
        assert_same(rlx.jit(np.max, device="cpu")(read_only), x.max())
        with pytest.raises(ValueError, match="read-only"):
            compiled(read_only)
    assert_same(x, grid() + 1)


def test_a_tensor_is_exported_while_its_own_gpu_is_current(monkeypatch):
    current = [0]

    @contextlib.contextmanager
    def switch(number):
        current.append(number)
        yield
        current.pop()

    class OnSecondCard(torch.Tensor):
        is_cuda = True

        def get_device(self):
            return 1

        def __dlpack__(self, **options):
            if current[-1] != 1:
                raise BufferError("Can't export tensors on a different CUDA device index.")
            return np.ones(3).__dlpack__(**options)

    monkeypatch.setattr(torch.cuda, "device", switch)
    assert rlx.jit(np.sum, device="cpu")(torch.ones(3).as_subclass(OnSecondCard)) == 3
    assert current == [0]
