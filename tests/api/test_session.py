"""Sessions: feeds, typed I/O, gradients, hoisting, passes and traced graphs."""

import itertools
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import rlx
from rlx.ir import ops
from rlx.ir.types import DTYPES

X = np.arange(8, dtype=np.float32).reshape(2, 4)
W = np.arange(12, dtype=np.float32).reshape(4, 3)
SCALE = np.full((4, 3), 0.5, np.float32)
TABLE = np.array([10.0, 20.0, 30.0])


def scaled():
    b = rlx.GraphBuilder("scaled")
    x = b.input("x", (2, 4), "float32")
    w, scale = b.param("w", (4, 3), "float32"), b.param("scale", (4, 3), "float32")
    return b.finish([x @ (w * scale)])


def ready(device, **options):
    compiled = rlx.Session(device).compile(scaled(), **options)
    compiled.set_param("w", W)
    compiled.set_param("scale", SCALE)
    return compiled


def graph_of(function, shape, dtype):
    b = rlx.GraphBuilder()
    return b.finish(function(b.input("x", shape, dtype)))


def test_a_feed_is_any_array_like_of_the_right_shape_or_flat(device):
    compiled = ready(device)
    resident = rlx.device_put(X, device), rlx.device_put(X, "reference")
    view = rlx.jit(lambda x: x.T)(rlx.device_put(X.T, device))
    layouts = X.ravel(), np.asfortranarray(X), X.astype(">f4"), X.astype(np.float64)
    for x in (X, X.tolist(), range(8), view, *layouts, *resident):
        (y,) = compiled.run({"x": x})
        assert type(y) is np.ndarray and y.flags.writeable
        assert_array_equal(y, X @ (W * SCALE), strict=True)


def test_parameters_and_handles_are_copied_to_the_device_once(device, monkeypatch):
    compiled, x, w = ready(device), X.copy(), W.copy()
    compiled.set_param("w", w)
    compiled.bind_handle("x", x)
    x[...] = w[...] = 0
    executable, seen = compiled._executable, []
    run = executable.run
    monkeypatch.setattr(executable, "run", lambda xs, **k: seen.append(xs) or run(xs, **k))
    assert_array_equal(compiled.run()[0], X @ (W * SCALE))
    assert_array_equal(compiled.run({"x": -X})[0], -X @ (W * SCALE))
    assert_array_equal(compiled.run({})[0], X @ (W * SCALE))
    assert all(a is b and a.device.name == device for a, b in zip(seen[0], seen[2], strict=True))


def test_graphs_with_no_inputs_or_no_nodes_run(device):
    b, session = rlx.GraphBuilder(), rlx.Session(device)
    constant = session.compile(b.finish([b.constant(W) + 1, b.constant(W), 3]))
    for _ in range(2):
        outputs = constant.run()
        assert [x.tolist() for x in outputs] == [(W + 1).tolist(), W.tolist(), 3]
        outputs[1][...] = 0
    first, second = session.compile(graph_of(lambda x: [x, x], (2, 4), "float32")).run({"x": X})
    assert_array_equal(first, X)
    assert not np.shares_memory(first, X) and not np.shares_memory(first, second)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_halves_widen_exactly(device, dtype):
    b = rlx.GraphBuilder()
    graph = b.finish([b.input("x", 4, "float32"), b.param("w", 4, "float32")])
    compiled, data = rlx.Session(device).compile(graph), np.array([0.1, -3, 6e4, np.inf], dtype)
    compiled.set_param_typed("w", data.tobytes(), dtype)
    widened = data.astype("<f4").tobytes(), "float32"
    assert compiled.run_typed({"x": (data.tobytes(), dtype)}) == [widened, widened]


def test_outputs_come_back_in_the_graphs_dtype(device):
    graph = graph_of(lambda x: [x + 2.0**-40, x.astype(np.float16)], 6, "float64")
    x = np.arange(6) + 0.1
    wide, narrow = rlx.Session(device).compile(graph).run_typed({"x": (x.tobytes(), "float64")})
    assert wide == ((x + 2.0**-40).tobytes(), "float64")
    assert narrow == (x.astype("<f2").tobytes(), "float16") and len(narrow[0]) == 12


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_casts_between_all_dtypes_convert_values(device):
    b, values = rlx.GraphBuilder(), np.array([0, 1, 2.5, 100])
    arrays = {name: values.astype(dtype) for dtype, name in DTYPES.items()}
    inputs = [b.input(name, 4, x.dtype) for name, x in arrays.items()]
    graph = b.finish([x.astype(dtype) for x in inputs for dtype in DTYPES])
    feeds = {name: (x.tobytes(), x.dtype) for name, x in arrays.items()}
    outputs = rlx.Session(device).compile(graph).run_typed(feeds)
    pairs = itertools.product(arrays.values(), DTYPES)
    assert outputs == [(x.astype(dtype).tobytes(), dtype) for x, dtype in pairs]


def test_any_byte_but_zero_is_true(device):
    compiled = rlx.Session(device).compile(graph_of(lambda x: [~x, x * 1.0], 3, bool))
    negated, numbers = compiled.run_typed({"x": (b"\0\2\xff", "bool")})
    assert (negated[0], np.frombuffer(numbers[0]).tolist()) == (b"\1\0\0", [0, 1, 1])


def test_mistakes_are_named_and_leave_the_graph_usable(device):
    compiled = rlx.Session(device).compile(scaled())
    compiled.set_param("w", W)
    with pytest.raises(rlx.Error, match=r"parameter 'scale', of type f32\[4,3\], has not been set"):
        compiled.run({"x": X})
    compiled.set_param("scale", SCALE)
    wrong = r"'x' is f32\[2,4\], but was given "
    for message, method, *args in [
        (r"input 'x', of type f32\[2,4\], has not been fed", "run", {}),
        (r"no input 'y', for which f32\[2,4\].*'x': f32\[2,4\]", "run", {"x": X, "y": X}),
        ("no input 'w'.*set_param", "run", {"x": X, "w": W}),
        ("no parameter 'x'", "set_param", "x", X),
        ("no input 'w'", "bind_handle", "w", W),
        (wrong + r"f32\[4,2\]", "run", {"x": X.T}),
        (wrong + r"i64\[7\]", "bind_handle", "x", range(7)),
        (wrong + "object", "run", {"x": [[1], [2, 3]]}),
        (wrong + "<U1", "run", {"x": list("12345678")}),
        (wrong + r"c64\[2,4\].*lose", "run", {"x": X * 1j}),
        (wrong + r"f64\[8\].*lose", "run", {"x": [1e300] * 8}),
        (wrong + r"f64\[8\].*lose", "run_typed", {"x": (bytes(64), "float64")}),
        (wrong + r"f16\[16\].*Give 16 bytes", "run_typed", {"x": (bytes(32), "float16")}),
        (wrong + "31 bytes of float32", "run_typed", {"x": (bytes(31), "float32")}),
        (wrong + "32 bytes of single32", "run_typed", {"x": (bytes(32), "single32")}),
        (wrong + "32 bytes of >f4", "run_typed", {"x": (bytes(32), ">f4")}),
        ("'x' is not a pair", "run_typed", {"x": bytes(32)}),
        (r"'w' is f32\[4,3\], but was given i64\[12\]", "set_param_typed", "w", bytes(96), "int64"),
    ]:
        with pytest.raises(rlx.Error, match=f"(?s){message}"):
            getattr(compiled, method)(*args)
    assert_array_equal(compiled.run({"x": X})[0], X @ (W * SCALE))


@pytest.mark.parametrize(
    "dtype, fits, lost",
    [
        ("int8", [-128, 127], [0, 128]),
        ("uint64", [0, 2**63 - 1], [0, -1]),
        ("int32", [True, False], [0.5, 1.0]),
        ("bool", [True, False], [0, 2]),
        ("float16", [np.inf, 2048], [1, 70000]),
        ("float16", np.ones(2, ml_dtypes.bfloat16), np.full(2, 1e9, ml_dtypes.bfloat16)),
    ],
)
def test_a_conversion_must_keep_range_and_kind(dtype, fits, lost):
    compiled = rlx.Session("reference").compile(graph_of(lambda x: [x], 2, dtype))
    assert_array_equal(compiled.run({"x": fits})[0], np.array(fits, dtype), strict=True)
    with pytest.raises(rlx.Error, match="would lose range or kind"):
        compiled.run({"x": lost})


def test_grad_with_loss_is_for_inputs_and_parameters(device):
    b = rlx.GraphBuilder()
    x, w = b.input("x", (2, 4), "float32"), b.param("w", (4, 3), "float32")
    b.input("unused", 2, "float32")
    graph = rlx.grad_with_loss(b.finish([(x @ w).sum()]), wrt=["w", "unused", "x"])
    compiled = rlx.Session(device).compile(graph)
    compiled.set_param("w", W)
    loss, dw, unused, dx = compiled.run({"x": X, "unused": [1, 2], "d_output": [2]})
    assert loss == (X @ W).sum() and unused.tolist() == [0, 0]
    assert_array_equal(dw, X.T @ np.full((2, 3), 2))
    assert_array_equal(dx, np.full((2, 3), 2) @ W.T)


def test_grad_with_loss_refuses_what_has_no_gradient():
    with pytest.raises(rlx.Error, match="no input or parameter 'y'"):
        rlx.grad_with_loss(scaled(), ["y"])
    with pytest.raises(rlx.Error, match=r"'x' is i32\[2\], which has no gradient"):
        rlx.grad_with_loss(graph_of(lambda x: [x / 2], 2, "int32"), ["x"])
    with pytest.raises(rlx.Error, match="one floating-point output"):
        rlx.grad_with_loss(graph_of(lambda x: [x, x], 2, "float32"), ["x"])


def test_the_parts_of_a_split_run_by_hand(device):
    split, session = rlx.passes.split_param_invariant(scaled()), rlx.Session(device)
    assert len(split.boundary) == 1 and not split.main_params
    assert (split.prepare.op_counts(), split.main.op_counts()) == ({"multiply": 1}, {"matmul": 1})
    prepare, main = session.compile(split.prepare), session.compile(split.main)
    for name in split.prepare_params:
        prepare.set_param(name, {"w": W, "scale": SCALE}[name])
    for name, value in zip(split.boundary, prepare.run(), strict=True):
        main.bind_handle(name, value)
    whole = ready(device).run({"x": X})[0].tobytes()
    assert [main.run({"x": X})[0].tobytes() for _ in range(3)] == [whole] * 3


def test_a_widening_or_a_broadcast_of_weights_is_not_hoisted():
    b = rlx.GraphBuilder()
    x, w = b.input("x", (2, 4), "float32"), b.param("w", (4, 3), "int8")
    graph = b.finish([x @ w.astype(np.float32) + b.param("bias", 3, "float32")])
    assert rlx.passes.split_param_invariant(graph) is None


def test_prepare_runs_again_only_when_a_parameter_that_it_reads_changes(device, monkeypatch):
    def model(x, w, scale, bias):
        while x.sum() < 100:
            x = x * np.sqrt(scale * w) + bias
        return x

    def quadruple(w):
        w *= 4

    x, one = np.ones(32, np.float32), np.ones(32, np.float32)
    graph = rlx.jit(model, params=("w", "scale", "bias")).trace(x, one, one, one)
    assert "sqrt" not in rlx.passes.split_param_invariant(graph).main.op_counts()
    compiled = rlx.Session(device).compile(graph, cache_param_invariant=True)
    prepare, runs, w = compiled._executable.prepare, [], rlx.device_put(one, device)
    run = prepare.run
    monkeypatch.setattr(prepare, "run", lambda *args, **k: runs.append(1) or run(*args, **k))

    def check(count, *weights):
        for _ in range(2):
            assert_array_equal(compiled.run({"x": x})[0], model(x, *map(np.float32, weights)))
        assert len(runs) == count

    for name, value in dict(w=w, scale=one, bias=one).items():
        compiled.set_param(name, value)
    check(1, 1, 1, 1)
    compiled.set_param("bias", 2 * one)
    check(1, 1, 1, 2)
    compiled.set_param("scale", 4 * one)
    check(2, 1, 4, 2)
    rlx.jit(quadruple)(w)
    check(3, 4, 4, 2)


def test_a_users_pass_joins_the_pipeline(device):
    @rlx.passes.rewrites(ops.multiply)
    def add_instead(a, b):
        return a + b

    compiled = ready(device, passes=[lambda graph: rlx.passes.rewrite(graph, [add_instead])])
    assert_array_equal(compiled.run({"x": X})[0], X @ (W + SCALE))
    assert "multiply" not in compiled.explain().graph.op_counts()


def test_a_broken_pass_is_reported():
    def forgetful(graph):
        pass

    with pytest.raises(rlx.Error, match="`forgetful` returned 'NoneType'"):
        ready("reference", passes=[forgetful])
    with pytest.raises(rlx.Error, match="Malformed graph"):
        ready("reference", passes=[lambda g: rlx.ir.Graph(g.inputs, g.nodes[1:], g.outputs)])


def test_the_arena_plan_prints_and_draws():
    b = rlx.GraphBuilder("<b>&\0")
    x = b.input("x", (256, 256), "float32")
    for _ in range(5):
        x = np.tanh(x @ x)
    plan = rlx.arena_plan(b.finish([x]))
    assert 0 < plan.arena_bytes < sum(x.type.nbytes for x in plan.arrays)
    for a, b in itertools.combinations(sorted(plan.arrays, key=lambda x: x.offset), 2):
        assert a.offset + a.type.nbytes <= b.offset or a.last < b.first or b.last < a.first
    assert str(plan).count("steps") == len(plan.arrays)
    picture = ElementTree.fromstring(plan.svg())
    assert len(picture.findall(".//{*}title")) == len(plan.arrays)
    assert picture.find(".//{*}text").text.startswith("<b>&: ")
    assert ElementTree.fromstring(rlx.arena_plan(graph_of(lambda x: [x], 2, bool)).svg()).tag


def test_a_traced_graph_has_the_users_inputs_and_outputs(device):
    offset = rlx.device_put(np.ones(3), device)

    def lookup(w, x, i, times):
        x *= times
        return {"found": TABLE[i] * w + offset, "rest": (x, x[::-1], 7, None)}

    x = np.arange(3.0)
    graph = rlx.jit(lookup, params="w").trace(x, x, np.int64(0), 2)
    assert [(x.name, type(x).__name__) for x in graph.inputs] == [
        *[("w", "Param"), ("x", "Input"), ("i", "Input")]
    ]
    compiled = rlx.Session(device).compile(graph)
    compiled.set_param("w", [1, 2, 3])
    outputs = [y.tolist() for y in compiled.run({"x": x, "i": -1})]
    assert outputs == [[31, 61, 91], [0, 2, 4], [4, 2, 0], 7] and x.tolist() == [0, 1, 2]


def test_a_result_of_unknown_size_is_followed_by_its_size(device):
    graph = rlx.jit(lambda x: x[x > 15]).trace(TABLE)
    padded, size = rlx.Session(device).compile(graph).run({"x": TABLE})
    assert padded[:size].tolist() == [20, 30]


def checked_loss(x, i):
    if x[0] < 0:
        raise ValueError(f"negative: {x[0]}")
    return x[i] ** 2


@pytest.mark.parametrize("lowered", [False, True])
def test_errors_survive_passes_and_gradients(device, lowered):
    graph = rlx.jit(checked_loss).trace(TABLE, np.int64(0))
    if lowered:
        graph = rlx.passes.optimize(rlx.passes.lower_control_flow(graph))
    compiled = rlx.Session(device).compile(rlx.grad_with_loss(graph, ["x"]))
    assert compiled.explain().host_steps == 0 or device == "emulator"
    compiled.bind_handle("d_output", 1)
    with pytest.raises(IndexError, match="index 3 is out of bounds") as caught:
        compiled.run({"x": TABLE, "i": 3})
    assert caught.traceback[-1].name == "checked_loss"
    with pytest.raises(ValueError, match=r"negative: -10\.0"):
        compiled.run({"x": -TABLE, "i": 3})
    loss, gradient = compiled.run({"x": TABLE, "i": 1})
    assert_allclose([loss, *gradient], [400, 0, 40, 0])


def test_a_feed_from_a_failed_call_raises_its_error(device):
    failed = rlx.jit(lambda x, i: x * x[i])(rlx.device_put(TABLE, device), np.int64(5))
    compiled = rlx.Session(device).compile(graph_of(lambda x: [x], 3, "float64"))
    with pytest.raises(IndexError):
        compiled.run({"x": failed})
