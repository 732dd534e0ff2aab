"""Attention in plain NumPy: what is recognised, what is not, and that the answers stay right."""

import math
from unittest import mock

import numpy as np
import pytest
from fuzz.sizes import small_bounds
from kernels.checks import launches
from oracle import latest_form

import rlx
from rlx import passes
from rlx.api.calls.pipeline import Options, optimized
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.kernels import compile_schedule
from rlx.kernels.binary import GFX942, SM_90, compile_kernels
from rlx.lower.gpu.attention import TAGS

TOLERANCES = {FLOAT32: 1e-5, FLOAT16: 3e-3, BFLOAT16: 2e-2}


def softmax(x, axis=-1):
    e = np.exp(x - x.max(axis, keepdims=True))
    return e / e.sum(axis, keepdims=True)


def product(q, k):
    return q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])


def lower(s, diagonal=0):
    return np.arange(s.shape[-1]) <= np.arange(s.shape[-2])[:, None] + diagonal


def padding(s):
    """The first of a batch sees all its keys, the second only the later ones."""
    return np.arange(s.shape[-1]) >= 9 * np.arange(len(s))[:, None, None, None]


def masked(mask):
    return lambda q, k, v: softmax(mask(product(q, k))) @ v


def rounded(mask):
    return lambda q, k, v: softmax(mask(product(q, k))).astype(v.dtype) @ v


def assigned(places):
    def mask(s):
        s[places(s)] = -np.inf
        return s

    return masked(mask)


def causal(q, k, v):
    s = product(q, k)
    return softmax(np.where(lower(s, s.shape[-1] - s.shape[-2]), s, -np.inf)) @ v


def positions_first(q, k, v):
    s = np.einsum("bqhd,bkhd->bhqk", q.swapaxes(1, 2) * 0.25, k.swapaxes(1, 2))
    s = s + np.triu(np.full(s.shape[-2:], -np.inf, s.dtype), 1)
    return np.einsum("bhqk,bkhd->bqhd", softmax(s), v.swapaxes(1, 2))


def keys_first(q, k, v):
    s = k @ q.swapaxes(-1, -2) * 0.2
    return v.swapaxes(-1, -2) @ softmax(np.where(lower(s.mT).T, s, -np.inf), -2)


def grouped(q, k, v):
    s = np.einsum("bgqd,bkd->bgqk", q, k[:, 0]) / 4
    return np.einsum("bgqk,bkd->bqgd", softmax(np.where(lower(s), s, -np.inf)), v[:, 0])


def normalised_late(q, k, v):
    s = q @ k.swapaxes(-1, -2)
    e = np.exp((s - s.max(-1)[..., None]) * 0.25)
    return e @ v * (1 / e.sum(-1)[..., None])


def layers(q, k, v):
    start = (v.max() < 0).astype(int)
    return rlx.while_loop(lambda x: x[0] < 2, lambda x: (x[0] + 1, causal(x[1], k, k)), (start, q))[
        1
    ]


def sloped(s):
    distance = np.arange(s.shape[-2])[:, None] - np.arange(s.shape[-1])
    slopes = np.array([0.5, 0.03], s.dtype)[:, None, None]
    return np.where(distance < 0, -np.inf, s - slopes * distance.astype(s.dtype))


def checkered(s):
    return (np.arange(s.shape[-2])[:, None] + np.arange(s.shape[-1])) % 3 > 0


def almost_lower(s):
    mask = np.tri(*s.shape[-2:], dtype=bool)
    mask[20, 7] = False
    return mask


def lower_with(fill, diagonal=0):
    return masked(lambda s: np.where(lower(s, diagonal), s, fill))


#: Each with the diagonal past which blocks are skipped.
SPELLINGS = {
    "plain": (masked(lambda s: s), None),
    "where": (causal, 6),
    "layer": (lambda q, k, v: rlx.nn.attention(q, k, v, causal=True), 6),
    "einsum and addition": (positions_first, 0),
    "keys first": (keys_first, 0),
    "grouped heads": (grouped, 0),
    "repeated heads": (lambda q, *kv: causal(q, *(np.repeat(x[:, :1], 2, 1) for x in kv)), 6),
    "shared keys": (lambda q, k, v: causal(q, k[0, 0], v[0, 0]), 6),
    "no batch": (lambda q, k, v: causal(q[0, 0], k[0, 0], v[0, 0]), 6),
    "normalised late": (normalised_late, None),
    "run-time scale": (lambda q, k, v: softmax(product(q, k) * v.std()) @ v, None),
    "in a loop": (layers, 6),
    "checkpoint": (lambda *qkv: rlx.checkpoint(causal)(*qkv), 6),
    "vmap": (lambda *qkv: rlx.vmap(causal)(*qkv), 6),
    "assigned by mask": (assigned(lambda s: (..., ~lower(s, 2))), 2),
    "assigned by index": (assigned(lambda s: (..., *np.triu_indices(35, 1, 41))), 0),
    "assigned anywhere": (assigned(lambda s: (..., ~checkered(s))), None),
    "finite fill": (lower_with(-1e9), 0),
    "finite sum": (masked(lambda s: s + (1 - np.tri(35, 41, dtype=s.dtype)) * -1e10), 0),
    "mild fill": (lower_with(-2.0), None),
    "finite fill of whole rows": (lower_with(-1e9, -3), None),
    "upper triangle": (masked(lambda s: np.where(lower(s, -1), -np.inf, s)), None),
    "almost causal": (masked(lambda s: np.where(almost_lower(s), s, -np.inf)), None),
    "window": (masked(lambda s: np.where(lower(s) & ~lower(s, -5), s, -np.inf)), 0),
    "slopes": (masked(sloped), 0),
    "padding": (masked(lambda s: np.where(padding(s) & lower(s, 9), s, -np.inf)), 9),
    "float64 padding": (rounded(lambda s: s + np.where(padding(s), 0, -np.inf)), None),
    "finite padding": (masked(lambda s: np.where(padding(s) & lower(s), s, -1e9)), None),
    "padding overwrites": (
        masked(lambda s: np.where(~padding(s)[::-1], 0.5, np.where(lower(s), s, -np.inf))),
        None,
    ),
}


def weighted(weights):
    return lambda q, k, v: weights(product(q, k)) @ v


def with_weights(q, k, v):
    weights = softmax(product(q, k))
    return weights @ v, weights


def shifted(s):
    return np.exp(s - s.max(-1, keepdims=True))


LOOKALIKES = {
    "over queries": weighted(lambda s: softmax(s, -2)),
    "over heads": weighted(lambda s: softmax(s, 1)),
    "transposed weights": weighted(lambda s: softmax(s).mT),
    "reshaped weights": weighted(lambda s: softmax(s.mT).reshape(2, 2, 20, 80).mT.reshape(s.shape)),
    "sums across": weighted(lambda s: shifted(s) / shifted(s).sum(-1)[..., None, :]),
    "sums of columns": weighted(lambda s: shifted(s) / shifted(s).sum(-2)[..., None]),
    "other sums": weighted(lambda s: shifted(s) / shifted(2 * s).sum(-1, keepdims=True)),
    "padded sums": weighted(lambda s: shifted(s) / (1 + shifted(s).sum(-1, keepdims=True))),
    "fixed sums": weighted(lambda s: shifted(s) / rlx.stop_gradient(shifted(s).sum(-1)[..., None])),
    "times sums": weighted(lambda s: shifted(s) * shifted(s).sum(-1, keepdims=True)),
    "late sums across": lambda q, k, v: (e := shifted(product(q, k))) @ v / e.sum(-1)[..., None, :],
    "no maximum": weighted(lambda s: np.exp(s) / np.exp(s).sum(-1, keepdims=True)),
    "capped": masked(np.tanh),
    "fixed scores": masked(lambda s: rlx.stop_gradient(s)),
    "subtracted scores": masked(lambda s: 1 - s),
    "rounded scores": masked(lambda s: s.astype(FLOAT16).astype(FLOAT32)),
    "rounded weights": weighted(lambda s: softmax(s).astype(FLOAT16).astype(FLOAT32)),
    "scaled by key": masked(lambda s: s * np.linspace(0, 1, 40, dtype=s.dtype)),
    "masked afterwards": weighted(lambda s: softmax(s) * lower(s)),
    "weights returned": with_weights,
    "float64": lambda *qkv: causal(*(x.astype(FLOAT64) for x in qkv)),
    "finite float64 bias": rounded(lambda s: s + np.where(padding(s), 0, -1e9)),
    "one query": lambda q, k, v: causal(q[:, :, :1], k, v),
}


def arrays(queries=35, keys=41, depth=16, features=24, dtype=FLOAT32, batch=(2, 2)):
    rng = np.random.default_rng(0)
    shapes = (queries, depth), (keys, depth), (keys, features)
    return [rng.standard_normal((*batch, *shape)).astype(dtype) for shape in shapes]


def with_gradients(function):
    def loss(*arguments):
        out = function(*arguments)
        return np.sin(out.astype(FLOAT32)).sum(), out

    def both(*arguments):
        gradients, out = rlx.grad(loss, tuple(range(len(arguments))), has_aux=True)(*arguments)
        return out, *gradients

    return both


def for_gpu(function, *arguments, precision=None):
    graph = rlx.jit(function, device="reference").trace(*arguments)
    return optimized(graph, Options(precision), TAGS)


def calls(graph):
    return [node.attrs for node in graph.walk() if "form" in node.attrs]


def assert_unchanged(function, arguments, device, tolerance=None):
    """Compare with what float64 gives when nothing is recognised."""
    with mock.patch.object(passes, "recognise_attention", lambda graph: graph):
        expected = rlx.jit(function, device="reference")(*(x.astype(FLOAT64) for x in arguments))
    tolerance = tolerance or TOLERANCES[arguments[0].dtype]
    for got, want in zip(rlx.jit(function, device=device)(*arguments), expected, strict=True):
        assert np.linalg.norm(got.astype(FLOAT64) - want) <= tolerance * np.linalg.norm(want)


@pytest.fixture(params=["emulator", "cuda"])
def gpu(request):
    if not rlx.is_available(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param


@pytest.mark.parametrize("name", SPELLINGS)
def test_spellings(name):
    function, diagonal = SPELLINGS[name]
    assert [x["form"].diagonal for x in calls(for_gpu(function, *arrays()))] == [diagonal]
    assert "attention_backward" in [
        x["tag"] for x in calls(for_gpu(with_gradients(function), *arrays()))
    ]
    assert_unchanged(with_gradients(function), arrays(), "reference")


@pytest.mark.parametrize("name", LOOKALIKES)
def test_lookalikes_are_left_alone(name):
    assert not calls(for_gpu(LOOKALIKES[name], *arrays(40, 40, 40, 40)))


@pytest.mark.parametrize(
    "name", ["keys first", "grouped heads", "in a loop", "slopes", "padding", "finite padding"]
)
def test_kernels(name, gpu):
    assert_unchanged(with_gradients(SPELLINGS[name][0]), arrays(), gpu)


@pytest.mark.parametrize("name", ["plain", "finite fill", "einsum and addition", "window", "vmap"])
def test_one_form_serves_many_lengths(name, gpu):
    function = with_gradients(SPELLINGS[name][0])
    compiled = rlx.jit(function, device=gpu)
    for batch, queries, keys in (2, 35, 41), (3, 33, 64), (2, 9, 20):
        arguments = arrays(queries, keys, batch=(batch, 1))
        if name == "finite fill":
            arguments[0] = arguments[1] / 2
        with small_bounds():
            results = compiled(*arguments)
        for got, want in zip(results, rlx.jit(function, device="reference")(*arguments)):
            assert np.linalg.norm(got - want) <= TOLERANCES[FLOAT32] * np.linalg.norm(want)
    assert compiled.compilations == 2
    kernels = latest_form(compiled).executable.report().kernels
    assert sum(x.name.startswith("attention") for x in kernels) == 3


def cosine(q, k, v):
    return softmax(product(q, k) / np.sqrt((q * q).sum(-1, keepdims=True))) @ v


def each_gradient(q, k, v):
    return rlx.vmap(rlx.grad(lambda q: np.sin(softmax(product(q, k)) @ v).sum()))(q)


@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize("attend", [cosine, each_gradient])
def test_padding_stays_out_of_the_gradients_of_keys(attend, device):
    def gradients(q, k, v):
        return rlx.grad(lambda both: np.sin(attend(q, *both)).sum())((k, v))

    compiled = rlx.jit(gradients, device=device)
    for count, queries in (2, 35), (3, 37):
        q, k, v = arrays(queries, batch=(count,))
        with small_bounds():
            results = compiled(q, k[0], v[0])
        for got, want in zip(results, rlx.jit(gradients, device="reference")(q, k[0], v[0])):
            assert np.linalg.norm(got - want) <= TOLERANCES[FLOAT32] * np.linalg.norm(want)


def added_mask(q, k, v):
    return softmax(product(q, k) + np.triu(np.full((150, 150), -np.inf, FLOAT32), 1)) @ v


def prefix_mask(q, k, v):
    s, exists = product(q, k), np.arange(150) < (q[0, 0, 0] < 9).sum()
    e = np.where(exists, np.exp(s - np.where(exists, s, -np.inf).max(-1, keepdims=True)), 0)
    return e / e.sum(-1, keepdims=True) @ v


@pytest.mark.parametrize("attend", [causal, added_mask, prefix_mask])
def test_a_mask_hides_no_more_than_in_numpy(attend, gpu):
    q, k, v = arrays(150, 150)
    v[0, 0, 140, 3], v[0, 1, 70, 5], k[1, 0, 149, 2] = np.inf, np.nan, np.nan
    with np.errstate(all="ignore"):
        want = attend(q, k, v)
    np.testing.assert_allclose(rlx.jit(attend, device=gpu)(q, k, v), want, atol=1e-5)


@pytest.mark.parametrize("is_cut_last", [True, False])
def test_weights_that_are_all_past_a_length_give_zero_or_nan(is_cut_last, device):
    def attend(q, k, v, n):
        s, exists = product(q, k), np.arange(41) < n
        e = np.exp(s - np.where(exists, s, -np.inf).max(-1, keepdims=True))
        kept = np.where(exists, e, 0)
        total = kept.sum(-1, keepdims=True)
        return (np.where(exists, e / total, 0) if is_cut_last else kept / total) @ np.where(
            exists[:, None], v, 0
        )

    assert calls(for_gpu(attend, *arrays(), np.int64(1)))
    for n in map(np.int64, (-1, 0, 7, 99)):
        with np.errstate(all="ignore"):
            want = attend(*arrays(), n)
        np.testing.assert_allclose(rlx.jit(attend, device=device)(*arrays(), n), want, atol=1e-5)


def test_every_device(device):
    assert_unchanged(with_gradients(causal), arrays(batch=(2,)), device)


@pytest.mark.parametrize(
    ("name", "queries", "keys", "depth", "features", "dtype"),
    [
        ("where", 128, 128, 64, 64, BFLOAT16),
        ("where", 131, 197, 80, 128, FLOAT16),
        ("plain", 70, 150, 32, 32, BFLOAT16),
        ("finite fill", 150, 70, 128, 40, BFLOAT16),
        ("mild fill", 67, 99, 32, 32, FLOAT16),
    ],
)
def test_sizes(name, queries, keys, depth, features, dtype, gpu):
    arguments = arrays(queries, keys, depth, features, dtype, batch=())
    function = with_gradients(SPELLINGS[name][0])
    assert len(calls(for_gpu(function, *arguments))) == 2
    assert_unchanged(function, arguments, gpu)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16], ids=str)
def test_a_row_that_sees_nothing_is_nan(dtype, gpu):
    q, k, v = arrays(110, 40, dtype=dtype, batch=())
    out = rlx.jit(causal, device=gpu)(q, k, v).astype(FLOAT32)
    assert np.isnan(out[:70]).all() and np.isfinite(out[70:]).all()


@pytest.mark.parametrize("seen", [lambda s: lower(s, -3), lambda s: lower(s) & padding(s)])
def test_a_row_that_sees_nothing_stays_out_of_the_scores_gradient(seen, device):
    function = with_gradients(masked(lambda s: np.where(seen(s), s, -np.inf)))
    assert_unchanged(lambda *qkv: function(*qkv)[1:3], arrays(batch=(2, 1)), device)


@pytest.mark.parametrize("dtype", [FLOAT64, FLOAT32, FLOAT16], ids=str)
@pytest.mark.parametrize("kind", ["chosen", "added", "causal", "keys first"])
def test_padding_rows_that_the_loss_leaves_out_change_no_gradient(kind, dtype, device):
    q, k, v = arrays(44, 40, dtype=dtype, batch=())
    seen = np.tri(44, 40, -4, dtype=bool)
    attend = {
        "chosen": lambda q, k, v, seen: rlx.nn.attention(q, k, v, seen),
        "added": lambda q, k, v, bias: rlx.nn.attention(q, k, v, bias),
        "causal": lambda q, k, v, _: causal(q, k, v),
        "keys first": lambda q, k, v, seen: (
            (v.T @ softmax(np.where(seen.T, product(k, q), -np.inf), 0)).T
        ),
    }[kind]
    mask = np.where(seen, 0, -np.inf).astype(np.float32) if kind == "added" else seen

    def loss(qkv, mask, first):
        counted = np.arange(len(mask))[:, None] >= first
        return np.where(counted, attend(*qkv, mask), 0).astype(np.float32).sum()

    gradient = rlx.jit(rlx.grad(loss), device=device)
    dq, dk, dv = gradient((q, k, v), mask, np.int64(4))
    want = rlx.jit(rlx.grad(loss), device="reference")((q[4:], k, v), mask[4:], 0)
    for got, expected in zip((dq[4:], dk, dv), want):
        np.testing.assert_allclose(got, expected, atol=10 * TOLERANCES.get(dtype, 1e-7))
    assert not dq[:4].any()
    assert np.isnan(gradient((q, k, v), mask, np.int64(3))[2]).any()


def test_masks_as_arguments(gpu):
    def function(q, k, v, keep, bias):
        return softmax(np.where(keep, product(q, k) + bias, -np.inf)) @ v

    q, k, v = arrays(keys=70)
    keep = np.random.default_rng(1).random((2, 1, 35, 70)) < 0.5
    keep[0, 0, 3], keep[1, 0, 4, :64] = False, False
    arguments = q, k, v, keep, k[0, :, None, :, 0]
    compiled = rlx.jit(function, device=gpu)
    assert "attention" in [x.name for x in compiled.explain(*arguments).kernels]
    np.testing.assert_allclose(compiled(*arguments), function(*arguments), atol=1e-5)


def gradient(q, k, v):
    return rlx.grad(lambda *qkv: np.sin(causal(*qkv)).sum(), (0, 1, 2))(q, k, v)


TRANSFORMS = {
    "jvp": lambda *qkv: rlx.jvp(causal, qkv, qkv),
    "jvp of grad": lambda *qkv: rlx.jvp(gradient, qkv, qkv)[1],
    "grad of grad": with_gradients(lambda *qkv: sum(x.sum(-1)[:, :35] for x in gradient(*qkv))),
    "vmap of grad": lambda q, k, v: rlx.vmap(gradient, (0, None, 0))(q, k[0], v),
    "learned bias": with_gradients(lambda q, k, v: softmax(product(q, k) + k[0, :, 0]) @ v),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(name):
    assert_unchanged(TRANSFORMS[name], arrays(batch=(2,)), "reference")


def test_a_batch_of_gradients_stays_fused():
    assert len(calls(for_gpu(TRANSFORMS["vmap of grad"], *arrays()))) == 2


def test_precision_reaches_the_kernels(gpu):
    arguments = arrays(batch=())
    compiled = rlx.jit(gradient, device=gpu, precision="bfloat16")
    kernels = [x for x in compiled.explain(*arguments).kernels if "attention" in x.name]
    assert len(kernels) == 3 and all("bfloat16" in x.source for x in kernels)
    for got, want in zip(compiled(*arguments), rlx.jit(gradient, device="reference")(*arguments)):
        assert np.linalg.norm(got - want) <= TOLERANCES[BFLOAT16] * np.linalg.norm(want)


def heads(qkv):
    q, k, v = (qkv.reshape(*qkv.shape[:2], 3, -1, 64)[:, :, i].swapaxes(1, 2) for i in range(3))
    return causal(q, k, v).swapaxes(1, 2).reshape(*qkv.shape[:2], -1)


def test_split_heads_are_not_copied():
    schedule = compile_schedule(for_gpu(heads, np.zeros((2, 300, 3 * 128), BFLOAT16)), {})
    slots = (slot for launch in launches(schedule.steps) for slot in launch.slots)
    assert {slot.space for slot in slots if slot.type.dtype == BFLOAT16} == {"input", "output"}


@pytest.mark.parametrize("name", ["where", "window", "slopes", "padding"])
def test_memory_is_linear(name):
    def arena_bytes(length):
        arguments = [np.zeros((2, 2, length, 32), BFLOAT16) for _ in range(3)]
        graph = for_gpu(with_gradients(SPELLINGS[name][0]), *arguments)
        return compile_schedule(graph, {}).arena_bytes

    assert arena_bytes(65_536) <= 4 * arena_bytes(16_384) < 1 << 27


@pytest.mark.parametrize(
    ("name", "length", "depth", "dtype"),
    [("plain", 4096, 64, BFLOAT16), ("slopes", 99, 16, FLOAT16)],
)
def test_binaries(name, length, depth, dtype):
    pytest.importorskip("triton")
    arguments = [np.zeros((4, 2, length, depth), dtype) for _ in range(3)]
    schedule = compile_schedule(for_gpu(with_gradients(SPELLINGS[name][0]), *arguments), {})
    kernels = [x.kernel for x in launches(schedule.steps) if "attention" in x.kernel.name]
    assert len(kernels) == 3
    for target in (SM_90, GFX942):
        for binary in compile_kernels(kernels, target).values():
            assert binary.image.startswith(b"\x7fELF")
            assert binary.shared_bytes <= target.shared_bytes
