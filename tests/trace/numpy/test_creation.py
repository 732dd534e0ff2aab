"""Creating and converting arrays, and asking about them."""

import numpy as np
import pytest
from oracle import agree, rand
from tables import BFLOAT16, agree_on_memory, agree_when_ragged, agree_widely, each, refused

import rlx
from tests.trace.lines import agreeing, failing, refusing

FROM_ARRAYS = [
    lambda x: np.array(x),
    lambda x: np.array(x, order="F", ndmin=4),
    lambda x: np.array([x, x * 2], dtype=np.complex128),
    lambda x: np.asarray(x),
    lambda x: np.asanyarray(x, np.complex128, order="F"),
    lambda x: np.ascontiguousarray(x.T),
    lambda x: np.asfortranarray(x.T),
    lambda x: np.require(x, requirements=["F", "W"]),
    lambda x: np.copy(x.T),
    lambda x: x.T.copy(),
    lambda x: x.copy("A"),
    lambda x: np.array(np.broadcast_to(x, (2, *x.shape))),
    lambda x: x.astype(bool),
    lambda x: x.astype(x.dtype, copy=False),
    lambda x: np.astype(x.T, np.complex64),
    lambda x: np.complex128(x),
    lambda x: np.zeros_like(x),
    lambda x: np.ones_like(x.T, np.int8, order="A"),
    lambda x: np.ones_like(x, shape=(2, 5)),
    lambda x: np.full_like(x, 2.7),
    lambda x: np.empty_like(x).shape,
    lambda x: np.zeros(x.shape, x.dtype, order="F"),
    lambda x: np.full((2, *x.shape), x),
    lambda x: np.eye(*x.shape, k=1),
    lambda x: np.identity(len(x), x.dtype),
    lambda x: np.tri(*x.shape, k=-1, dtype=int),
    lambda x: np.indices(x.shape),
    lambda x: np.indices(x.shape, np.float32, sparse=True),
    lambda x: np.arange(len(x)),
    lambda x: np.ones(np.broadcast_shapes(x.shape, (2, 1, 1))),
    lambda x: np.meshgrid(x[:, 0], [1, 2]),
    lambda x: np.meshgrid(x[:, 0], x[:, 1], [1], indexing="ij", sparse=True),
    lambda x: np.vander(x[:, 0], 4),
    lambda x: np.vander(x[:, 1], increasing=True),
    lambda x: np.fromfunction(lambda i, j: i * 10 + j, x.shape, dtype=int),
]


@each(*FROM_ARRAYS)
def test_values(function):
    agree_widely(function, 3, 3)


@each(*FROM_ARRAYS)
def test_ragged(function):
    agree_when_ragged(function, 3, 3)


@each(*[f for f in FROM_ARRAYS if "empty_like" not in f.__code__.co_names])
def test_memory(function):
    agree_on_memory(function, 3, 3)


@each(
    lambda x: np.array(x),
    lambda x: np.asarray(x, np.float32),
    lambda x: np.array([[x, 1], [2.5, x]]),
    lambda x: np.ascontiguousarray(x),
    lambda x: np.copy(x),
    lambda x: (np.float32(x), np.int64(x), np.uint8(x), np.bool_(x), BFLOAT16(x)),
    lambda x: np.full(2, x),
    lambda x: np.full(2, x, np.int8),
    lambda x: np.zeros_like(x),
    lambda x: np.fromiter((x * k for k in range(5)), np.float32, 3),
    lambda x: np.fromiter(((x, k) for k in range(5)), (float, 2)),
    lambda x: (np.shape(x), np.ndim(x), np.size(x), np.isscalar(x), np.iterable(x)),
    lambda x: (np.result_type(x, np.float16), np.result_type(x, 1.0), np.iscomplexobj(x)),
)
def test_scalars_and_numbers(function):
    agree(function, (np.array(2.5),), (np.int32(3),), (2.5,), (3.5,), (3,), (4,), (True,))


@each(
    lambda x: (np.shape(x), np.shape([x, x]), np.ndim(x), np.size(x), np.size(x, -1)),
    lambda x: (x.itemsize, x.nbytes, x.device, np.isrealobj(x), np.min_scalar_type(x)),
    lambda x: (np.result_type(x, 1), np.result_type(x, np.int32, "f2"), np.can_cast(x, "f4")),
    lambda x: np.common_type(x),
    lambda x: np.finfo(x[0, 0]).bits,
    lambda x: np.iinfo(x[0, 0]).max,
    lambda x: (x.item(4), x.item(-1, 0), x.item((0, 1)), x[:1, :1].item(), x[0, 0].item()),
    lambda x: x.item(),
    lambda x: x.tolist(),
    lambda x: (x.flags.c_contiguous, x.T.flags["F"], x[:, ::2].flags.contiguous, x.flags.writeable),
    lambda x: (np.shares_memory(x, x.T), np.shares_memory(x[::2], x[1::2])),
    lambda x: (np.may_share_memory(x, x[1:]), np.may_share_memory(x, x.copy())),
    lambda x: np.asarray_chkfinite(x),
    lambda x: x.view(np.uint8) * 1,
    lambda x: x.view(np.uint8).view(x.dtype),
    lambda x: x.view(np.int32) * 1,
    lambda x: x[:, ::2].view(np.uint8) * 1,
    lambda x: x[0, 0].view(np.int64),
    lambda x: x.byteswap().view(np.uint8),
)
def test_questions_and_bits(function):
    agree_widely(function, 3, 4)


@pytest.mark.parametrize(
    "bounds",
    [
        (5,),
        (-3,),
        (2, 11, 3),
        (10, -3, -4),
        (0, 1, 0.1),
        (-1, 1, 0.1),
        (1, 1.3, 0.1),
        (5.0,),
        (np.float32(0), np.float32(1), np.float32(0.1)),
        (np.int8(100), np.int8(-100), np.int8(-50)),
        (np.uint8(2), np.uint8(9)),
        (np.uint64(4),),
        (1, 5, 0),
        (0, 5, 0.0),
    ],
    ids=str,
)
@pytest.mark.parametrize("dtype", [None, np.float32, np.float16, np.int32])
def test_arange_is_exact(bounds, dtype):
    def written():
        return np.arange(*bounds, dtype=dtype).view(np.uint8)

    with np.errstate(all="ignore"):
        agree(written, ())


@each(
    lambda n: np.arange(n[0], n[0] + 3),
    lambda n: np.arange(n[0] % 5),
    lambda n: np.arange(n[0] % 5, dtype=np.float32),
    lambda n: np.arange(8, n[0] % 9, -3),
    lambda n: np.arange(0, 9, n[0]),
    lambda n: np.arange(9, 0, n[0]),
    lambda n: np.zeros((2, n[0] % 4 - 1)),
    lambda n: np.eye(3, k=n[0]) + np.tri(3, k=n[0]),
    lambda n: np.linspace(1, 2, n[0] % 5),
    lambda n: np.mgrid[: n[0] % 4, 0:1:3j],
    lambda n: np.ogrid[n[0] : n[0] + 2, :3],
)
def test_sizes_and_offsets_that_are_data(function):
    assert agree(function, *[(np.array([n]),) for n in (4, 1, 7, -2)]).compilations == 1


@each(
    lambda a, b: np.linspace(a, b, 7),
    lambda a, b: np.linspace(a, b, 4, endpoint=False, retstep=True),
    lambda a, b: np.linspace(a, b, 1, retstep=True),
    lambda a, b: np.linspace(a, b, 0),
    lambda a, b: np.linspace(a, b, -1),
    lambda a, b: np.linspace(a, 20, 5, dtype=int, axis=-1),
    lambda a, b: np.logspace(a, b, 4, base=2),
    lambda a, b: np.logspace(1, a, 3, base=b, axis=-1),
    lambda a, b: np.geomspace(a, b, 5),
    lambda a, b: np.geomspace(-a, -b, 3, endpoint=False, dtype=np.float32, axis=-1),
    lambda a, b: np.geomspace(a * 0, b),
)
def test_evenly_spaced(function):
    vectors = np.array([1, 2.5], np.float32), np.array([[3], [4]], np.int8)
    agree(function, (1.5, 4), (2.5, 3), (np.float32(1), np.float32(9)), vectors)


@each(
    lambda x: np.zeros(-1),
    lambda x: np.zeros(2.0),
    lambda x: np.ones(3, order="K"),
    lambda x: np.ones(3, device="tape"),
    lambda x: np.full(3, x),
    lambda x: np.full(3, 300, np.uint8),
    lambda x: np.array([x[0], x[0, :2]]),
    lambda x: np.asarray(x, np.float32, copy=False),
    lambda x: x.astype(int, casting="safe"),
    lambda x: np.fromiter(x[0], float, 9),
    lambda x: np.meshgrid(x, indexing="yx"),
    lambda x: np.vander(x),
    lambda x: x.item(12),
    lambda x: x.item(0, 0, 0),
)
def test_bad_input(function):
    agree(function, (rand(3, 4),))


def test_new_arrays_are_separate_and_writeable():
    def program(x):
        made = [np.zeros(3), np.zeros(3), np.ndarray(3), np.arange(3.0), np.linspace(0, 1, 3)]
        for position, array in enumerate(made):
            array[:] = x * position
        return made

    agree(program, (rand(3),))


def test_large_ranges_hold_no_constants():
    graph = rlx.jit(lambda: (np.arange(5, 10**6) * np.arange(10**6 - 5.0), np.eye(2000))).trace()
    assert graph.op_counts()["iota"] > 0
    operands = [x for node in graph.nodes for x in node.inputs]
    assert all(x.type.size == 1 for x in operands if isinstance(x, rlx.ir.Constant))


def test_refusals():
    refused(lambda x: np.ndarray(3, buffer=x), rand(3), match="buffer")
    refused(lambda x: x.astype(object), rand(3), match="object")
    refused(lambda x: x.flags.owndata, rand(3), match="OWNDATA")


def test_on_each_device(device):
    def program(x, n):
        grid = np.meshgrid(np.linspace(x[0], x[1], 4), np.arange(n[0] % 5))
        bits = x.astype(np.float32).view(np.uint8)
        return grid, np.eye(3, k=n[0] - 2) * np.vander(x), bits.view(np.uint32), np.int8(x * 9)

    agree(program, *[(rand(3), np.array([n])) for n in (0, 3)], device=device)


def test_floats_wrap_into_small_integers(device):
    def quantise(x):
        return x.astype(np.uint8), x.astype(np.int8), (x * 300).astype(np.int16)

    agree(quantise, (np.array([-1.5, 130.0, 256.0, 300.9]),), device=device)


test_unusual_calls = agreeing("""
np.geomspace(n[:2], 2, 3)
x[0].flags.writeable, np.array(x[0]).byteswap()
""")


test_unusual_calls_that_raise = failing("""
np.eye(k, order='K')
np.array([u[1]], 'i1')
np.array([n[1]], int)
""")


test_unusual_calls_that_are_refused = refusing("""
x.astype('>f4').view('u1')
x[x > 3][::2].flags.c_contiguous
""")
