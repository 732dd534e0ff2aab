import ml_dtypes
import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx
from tests.trace.lines import agreeing, failing, refusing

SPOILED = rand(3, 4, 2)
SPOILED[0, 1, 0], SPOILED[1, 2, 1], SPOILED[2, :, 0] = np.nan, np.inf, np.nan
WHOLE = (rand(3, 4, 2) * 50).astype(np.int8)
ARRAYS = [
    rand(3, 4, 2, dtype=np.float32),
    SPOILED,
    WHOLE,
    WHOLE > 0,
    rand(3, 4, 2) + 1j * rand(3, 4, 2, seed=1),
    rand(3, 4, 2, dtype=np.float16),
    rand(1, 1, 1),
]

MANY_AXES = """sum prod max min ptp any all mean var std count_nonzero average median
nansum nanprod nanmax nanmin nanmean nanvar nanstd nanmedian"""
ONE_AXIS = "argmax argmin nanargmax nanargmin"
RUNNING = "cumsum cumprod nancumsum nancumprod"


def calls(arrays=ARRAYS):
    return [(x,) for x in arrays]


@pytest.mark.parametrize("name", f"{MANY_AXES} {ONE_AXIS} {RUNNING}".split())
def test_over_dtypes_and_axes(name):
    function = getattr(np, name)
    keep = {} if name in RUNNING.split() else {"keepdims": True}
    outer = (0, 2) if name in MANY_AXES.split() else 0
    agree(lambda x: (function(x), function(x, axis=-2, **keep), function(x, outer)), *calls())
    agree(lambda x: (function(x, 0), function(x, 1)), (rand(3, 0),), (rand(0, 3),))
    agree(lambda x: (function(x), function(x[None], **keep)), (np.array(2.5),), (rand(2, 3),))
    agree(lambda x: function(x, axis=3), (WHOLE,))


@pytest.mark.parametrize("name", f"{MANY_AXES} {ONE_AXIS} {RUNNING}".split())
def test_ragged(name):
    function = getattr(np, name)
    x = rand(6, 3)
    agree(lambda x, least: function(x[x > least]), (x, np.float64(0)), (x, np.float64(9)))

    def program(x, n):
        return (
            function(x[: n.sum()], axis=0),
            function(x[: n.sum()], axis=1),
            function(x.T[:, : n[0]]),
        )

    agree(program, (np.where(np.arange(6)[:, None] < 4, x, np.nan), np.array([3, 1])))


def test_methods():
    def program(x):
        totals = x.sum(0), x.prod(1), x.mean(), x.var(ddof=1), x.std(1), x.cumsum(), x.cumprod(0)
        return totals, x.max(1), x.min(), x.argmax(0), x.argmin(), x.any(), x.all(0), x[0, 0].sum()

    agree(program, (rand(3, 4),))


OPTIONS = {
    "dtype": lambda x: (x.sum(dtype=np.int8), x.mean(1, np.float32), x.cumsum(0, np.int16)),
    "integer mean": lambda x: (x.mean(0, dtype=int), x.var(dtype=np.float32)),
    "initial": lambda x: (x.sum(0, initial=3), x.max(1, initial=1), x[:0].min(initial=7)),
    "no initial": lambda x: x[:0].sum(initial=None),
    "where": lambda x: (x.sum(1, where=x > 0), x.mean(0, where=[True, False]), x.all(where=x > 0)),
    "where in extremes": lambda x: np.max(x, 1, where=x < 0, initial=-99),
    "where needs initial": lambda x: x.max(where=x < 0),
    "where must be boolean": lambda x: x.sum(where=x),
    "spread": lambda x: (x.std(1, where=x > -1), x.var(0, ddof=3), np.var(x, correction=1)),
    "given mean": lambda x: np.std(x, 1, mean=x.mean(1, keepdims=True)),
    "nan spread": lambda x: (np.nanvar(x, 1, ddof=3), np.nanstd(x, 0, where=x > 0)),
    "out": lambda x: (x.sum(0, out=np.zeros((4, 2))), x.mean(2, out=np.zeros((3, 4), np.float32))),
    "position out": lambda x: x.argmax(0, out=np.zeros((4, 2), int)),
    "running out": lambda x: x.cumsum(1, out=np.zeros(x.shape)),
    "out of another shape": lambda x: x.sum((0, 1), out=np.zeros((4, 2))),
    "no axes": lambda x: (x.sum(()), x.max(())),
    "repeated axis": lambda x: x.sum((0, 0)),
    "list of axes": lambda x: x.sum([0, 1]),
    "lists": lambda x: (np.sum([x, x], 0), np.max([x[0, 0, 0], 2])),
    "weights": lambda x: np.average(x, 1, [1, 2, 3, 4], returned=True),
    "weights on two axes": lambda x: np.average(x, (2, 0), np.arange(6).reshape(2, 3)),
    "weights for all": lambda x: (np.average(x, weights=x * 0 + 2), np.average(x, 0, None, True)),
    "weights of no sum": lambda x: np.average(x, 2, np.array([1, -1]) + x[0, 0] * 0),
    "weights with no axis": lambda x: np.average(x, weights=[1, 2]),
    "cumulative": lambda x: (
        np.cumulative_sum(x, axis=1, include_initial=True),
        np.cumulative_prod(x[0, :, 0]),
    ),
    "cumulative needs an axis": lambda x: np.cumulative_sum(x),
}


@pytest.mark.parametrize("name", OPTIONS)
def test_options(name):
    agree(OPTIONS[name], (rand(3, 4, 2),), (WHOLE,))


def test_halves_accumulate_in_single_precision():
    ones = np.ones(3000, ml_dtypes.bfloat16)
    total, mean, spread = rlx.jit(lambda x: (x.sum(), x.mean(), x.var()), device="reference")(ones)
    assert_same((total, mean, spread), tuple(map(ml_dtypes.bfloat16, (3000, 1, 0))))


def test_indexing_with_argmax_needs_no_check():
    def picked(x):
        return x[x.argmax()]

    counts = rlx.jit(picked, device="reference").trace(rand(5)).op_counts()
    assert not counts["less"] and not counts["less_equal"]


DIFFERENCES = {
    "diff": lambda x: (np.diff(x), np.diff(x, 2, 0), np.diff(x, 9), np.diff(x > 0, axis=0)),
    "diff with ends": lambda x: np.diff(x, axis=0, prepend=0, append=x[:2]),
    "diff of bad order": lambda x: np.diff(x, -1),
    "ediff1d": lambda x: (np.ediff1d(x), np.ediff1d(x, [1, 2], x[0, 0])),
    "ediff1d with a float": lambda x: np.ediff1d(x, to_end=0.5),
    "gradient": lambda x: (np.gradient(x), np.gradient(x, 0.5, axis=1, edge_order=2)),
    "uneven gradient": lambda x: [
        np.gradient(x, [0, 1, 3, 7], np.arange(5) ** 1.5, edge_order=order) for order in (1, 2)
    ],
    "gradient of two points": lambda x: np.gradient(x[0, :2]),
    "gradient of too few": lambda x: np.gradient(x[0, :2], edge_order=2),
    "trapezoid": lambda x: (np.trapezoid(x, dx=0.5), np.trapezoid(x, x[:, 0], axis=0)),
    "trapezoid over a grid": lambda x: np.trapezoid(x, x * x),
    "unwrap": lambda x: (
        np.unwrap(x * 3),
        np.unwrap(x, axis=0, period=4),
        np.unwrap(x, 5, period=3),
    ),
    "ragged": lambda x: [f(x[x > 0]) for f in (np.diff, np.gradient, np.trapezoid, np.unwrap)],
    "cov": lambda x: (np.cov(x), np.cov(x, rowvar=False, bias=True), np.cov(x[0]), np.cov(*x[:2])),
    "weighted cov": lambda x: np.cov(x, fweights=[1, 2, 1, 3, 1], aweights=abs(x[0]) + 1, ddof=2),
    "cov with bad weights": lambda x: np.cov(x, aweights=-1 - abs(x[0])),
    "corrcoef": lambda x: (np.corrcoef(x), np.corrcoef(x[0], x[1]), np.corrcoef(x[0])),
    "complex cov": lambda x: (np.cov(x + 1j * x[::-1]), np.corrcoef(x + 1j * x[::-1])),
    "ragged cov": lambda x: np.cov(x[:, x[0] > x[0].min()]),
}


@pytest.mark.parametrize("name", DIFFERENCES)
def test_differences_and_covariances(name):
    x = rand(4, 5)
    agree(DIFFERENCES[name], (x,), (x.astype(np.float32),), ((x * 4).astype(np.int32),))


METHODS = """linear lower higher nearest midpoint inverted_cdf averaged_inverted_cdf hazen weibull
closest_observation interpolated_inverted_cdf median_unbiased normal_unbiased"""


@pytest.mark.parametrize("method", METHODS.split())
def test_quantile_methods(method):
    def program(x, q):
        whole = np.quantile(x, q, method=method), np.percentile(x, 30, 1, method=method)
        return whole, np.nanquantile(x, q, (0, 1), method=method, keepdims=True)

    q = np.array([0, 0.125, 0.25, 0.3, 0.375, 0.5, 0.9, 1])
    agree(program, *[(x, q) for x in ARRAYS[:3]])


QUANTILES = {
    "out of range": lambda x: np.quantile(x, 1.5 + 0 * x[0, 0, 1]),
    "unknown method": lambda x: np.quantile(x, 0.5, method="best"),
    "whole numbers": lambda x: (np.quantile(x, [0, 1]), np.percentile(x, [[0, 50]], axis=0)),
    "nan percentile": lambda x: np.nanpercentile(x, 40, axis=1),
    "ragged": lambda x: (np.quantile(x[x > 0], [0.2, 0.7]), np.nanquantile(x[~(x > 0)], 0.5)),
    "empty": lambda x: np.quantile(x[:0], 0.5),
    "empty without nan": lambda x: np.nanquantile(x[:0], 0.5),
    "weights": lambda x: np.quantile(x, [0, 0.4], 1, method="inverted_cdf", weights=[0, 1, 2, 1]),
    "weights and nan": lambda x: np.nanquantile(
        x[:2], [0.4], method="inverted_cdf", weights=np.arange(16).reshape(2, 4, 2)
    ),
}


@pytest.mark.parametrize("name", QUANTILES)
def test_quantile_options(name):
    agree(QUANTILES[name], *calls(ARRAYS[:3]))


def test_many_reductions_together(device):
    def program(x, least):
        chosen = x[x > least]
        moments = x.mean(1), x.std(0), np.nanvar(np.where(x > 1, np.nan, x), 1), np.cov(x)
        places = x.argmax(1), (x > 0).argmin(), chosen.argmin(), np.count_nonzero(x > 0, 0)
        ordered = np.median(x, 1), np.quantile(chosen, 0.3)
        return moments, places, ordered, chosen.max(), np.gradient(x), x.cumsum(1), (x > 0).any(0)

    x = rand(4, 6, dtype=np.float32)
    agree(program, (x, np.float32(0)), (x, np.float32(9)), device=device)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_reductions_keep_nans(device, dtype):
    def extremes(x):
        return x.max(0), x.min(), (x + 1).max(1), np.maximum(x, 2).sum(1), x.clip(0, 1).sum(0)

    x = np.ones((64, 96), dtype)
    x[3, 5], x[4, 6], x[4, 7] = np.nan, np.inf, -np.inf
    agree(extremes, (x,), device=device)


def test_a_median_that_keeps_no_dimensions_is_an_array():
    agree(
        lambda x: (np.median(x, keepdims=True), np.quantile(x, 0.5, keepdims=True)),
        (np.array(2.0),),
    )


test_unusual_calls = agreeing("""
x.sum(where=[1, 0, 0, 1, 0, 0]), np.nanmean(n, where=[1, 1, 1, 0])
np.var(p, mean=k), np.nanvar(h, mean=x[0])
np.gradient(n, np.arange(4.0)), np.gradient(x[:3], [0, 1, 1])
np.cov(m[:k - 3])
np.quantile(p, [0, 1], method='weibull'), np.quantile(p, 0.5, method='inverted_cdf', weights=p)
np.ptp(m, 0, out=m[1])
""")


test_unusual_calls_that_raise = failing("""
np.std(m, 0, int)
np.percentile(x, [5, 6, 7, 8], out=p)
""")


test_unusual_calls_that_are_refused = refusing("""
np.cov(m[:k - 2])
np.nanpercentile(x[x > 9], [25, 75])
np.nanquantile(m, [0.25, 0.5], 0).ravel('K')
""")
