"""Functions that are saved, and then loaded without their source."""

import dataclasses
import functools
import inspect
import json
import os
import resource
import subprocess
import sys
import types
import warnings

import numpy as np
import pytest
from api.networks import Network
from api.saved import programs
from oracle import assert_same, rand

import rlx
from rlx import ir
from rlx.api.export import archive

X = np.arange(3.0)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "f.rlx"


@pytest.fixture
def reloaded(path):
    def save_and_load(f, *args, device="reference", **kwargs):
        rlx.save(f, path, *args, **kwargs)
        return rlx.load(path, device=device)

    return save_and_load


def edit(path, change):
    """Make a file that rlx would not write, with a checksum that is right."""
    document, arrays = archive.read(path)
    archive.write(path, json.loads(change(json.dumps(document))), arrays)


def relax(u, tolerance):
    change = np.inf
    while change > tolerance:
        new = 0.5 * (u[:-2] + u[2:])
        change = np.abs(new - u[1:-1]).max()
        u[1:-1] = new
    return u.mean()


def pick(x, i):
    return x[i]


WEIGHTS = rand(3, 4)


def model(x):
    return np.tanh(x @ WEIGHTS).sum()


@dataclasses.dataclass
class State:
    position: np.ndarray
    steps: int


def advance(state):
    return State(state.position * 2, state.steps + 1)


def test_loops_and_writes_on_every_device(reloaded, device):
    loaded = reloaded(relax, np.zeros(5), 1.0, device=device)
    got, want = rand(5), rand(5)
    assert_same(loaded(got, tolerance=0.05), relax(want, 0.05))
    assert_same(got, want)
    resident = rlx.device_put(rand(5), device)
    loaded(resident, 0.05)
    assert_same(np.asarray(resident), want)


def test_a_fresh_process_needs_no_source(path):
    rlx.save(model, path, rand(2, 3))
    code = """import sys, numpy, rlx
print(rlx.grad(rlx.load(sys.argv[1], device="reference"))(numpy.eye(2, 3)).tolist())"""
    done = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_same(np.array(json.loads(done.stdout)), (1 - np.tanh(WEIGHTS[:2]) ** 2) @ WEIGHTS.T)


def test_transforms_and_jit_apply(reloaded):
    loaded, xs = reloaded(model, rand(3)), rand(5, 3)
    assert_same(rlx.vmap(rlx.grad(loaded))(xs), (1 - np.tanh(xs @ WEIGHTS) ** 2) @ WEIGHTS.T)
    outer = rlx.jit(lambda xs: loaded(xs[0]) + loaded(xs[1]), device="reference")
    assert_same(outer(xs), model(xs[0]) + model(xs[1]))
    assert (loaded.__name__, str(inspect.signature(loaded))) == ("model", "(x)")
    with rlx.disable_jit():
        assert_same(loaded(xs[0]), model(xs[0]))


def test_captured_arrays_are_saved_as_they_are(reloaded, device):
    table = rand(400, 400)
    resident = rlx.device_put(np.arange(400.0), "reference")

    def twice(x):
        while x.max() < 3:
            x = table @ x
        return x + resident

    loaded, x = reloaded(twice, np.zeros(400), device=device), np.eye(400)[0] / 10
    want = table @ (table @ x) + np.arange(400)
    table[:] = 0
    assert_same(loaded(x), want)
    assert "constant f64[400,400]" not in repr(loaded.explain(x).graph)


def test_a_method_and_its_options(reloaded):
    class Layer:
        def __init__(self):
            self.bias = rand(2)

        @rlx.jit(static="power", params="w")
        def __call__(self, x, w, power):
            return x @ w**power + self.bias

    loaded = reloaded(Layer().__call__, rand(2), rand(2, 2), 2)
    assert_same(loaded(rand(2), rand(2, 2), 2), rand(2) @ rand(2, 2) ** 2 + rand(2))
    assert "param %w" in repr(loaded.trace(rand(2), rand(2, 2), 2))
    with pytest.raises(rlx.Error, match=r"`power` is 3, but .* saved for the value 2"):
        loaded(rand(2), rand(2, 2), 3)


def test_a_number_is_built_in_only_if_the_trace_needs_it(reloaded):
    loaded = reloaded(lambda size, fill: np.full(size, fill), 3, fill=1.5)
    assert_same(loaded(3, 2.5), np.full(3, 2.5))
    with pytest.raises(rlx.Error, match="`size` is 4"):
        loaded(4, 2.5)


def test_the_arguments_may_decide_the_size_of_a_result(reloaded):
    loaded = reloaded(lambda x, step: x[: step % 3] * 2, rand(3), 0)
    for step in (1, 2, 3):
        assert_same(loaded(rand(3), step), rand(3)[: step % 3] * 2)


def test_classes_come_from_the_arguments_or_are_stood_in_for(reloaded):
    loaded = reloaded(advance, State(rand(2), 0))
    assert_same(loaded(State(rand(2), 4)), State(rand(2) * 2, 5))
    assert loaded(types.SimpleNamespace(steps=1, position=rand(2))).steps == 2
    made = reloaded(lambda x: State(x + 1, 3), rand(1))(np.zeros(1))
    assert repr(made) == "State(position=array([1.]), steps=3)"


def test_a_registered_class_is_saved_by_its_fields(reloaded):
    class Box:
        def __init__(self, x):
            self.x = x

    rlx.tree.register(Box, lambda box: ([box.x], None), lambda _, items: Box(*items))
    loaded, y = reloaded(lambda box, y: (box.x + 1, y), Box(rand(2)), rand(2)), rand(2)
    for box in (Box(np.zeros(2)), types.SimpleNamespace(x=np.zeros(2))):
        new, same = loaded(box, y)
        assert new.tolist() == [1, 1] and same is y


def test_results_keep_their_identity_and_containers_their_changes(reloaded):
    def step(state, x):
        state.position = twice = x * 2
        state.steps += 1
        return x, state, twice

    state, x = State(np.zeros(2), 7), rand(2)
    results = reloaded(step, State(np.zeros(2), 0), x)(state, x)
    assert list(map(id, results)) == list(map(id, (x, state, state.position)))
    assert_same(state, State(x * 2, 8))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (
            {"w": [rand(3)], "act": "relu"},
            r"`p\['w'\]\[0\]` is a NumPy array of type f64\[3\], but",
        ),
        ({"w": [rand(2, dtype="f4")], "act": "relu"}, r"f32\[2\], but .* type f64\[2\]"),
        ({"w": [None], "act": "relu"}, "is None, but"),
        ({"w": (rand(2),), "act": "relu"}, r"`p\['w'\]` is a `tuple`, but .* a `list`"),
        ({"w": [], "act": "relu"}, "of length 0, but .* length 1"),
        ({"w": [rand(2)], "act": "tanh"}, "is 'tanh', but .* the value 'relu'"),
        ({"w": [rand(2)]}, r"keyed by \['w'\], but"),
        (rand(2), "a `dict`"),
    ],
)
def test_other_arguments_are_refused(reloaded, given, message):
    loaded = reloaded(lambda p: p["w"][0] + 1, {"w": [rand(2)], "act": "relu"})
    with pytest.raises(rlx.Error, match=message) as caught:
        loaded(given)
    assert caught.value.where.file == __file__


def test_a_missing_argument_is_a_type_error(reloaded):
    with pytest.raises(TypeError, match="'i'"):
        reloaded(pick, rand(3), 0)(rand(3))


def test_arguments_that_share_written_memory_are_refused(reloaded):
    def add(a, b):
        a += 1
        a += b

    x = np.zeros(4)
    loaded = reloaded(add, x[:3], x[:3])
    for a, b in [(x[:3], x[1:]), [x[:3]] * 2]:
        with pytest.raises(rlx.Error, match="writes to `a`, which shares memory with `b`"):
            loaded(a, b)
    assert not x.any()


def test_errors_keep_their_type_message_and_line(reloaded, device):
    loaded = reloaded(pick, rand(3), 0, device=device)
    with pytest.raises(IndexError, match="index 5 is out of bounds for axis 0 with size 3") as info:
        loaded(rand(3), 5)
    assert (info.traceback[-1].name, info.traceback[-1].path) == ("pick", "<test_saving.py>")


def test_errors_and_prints_take_their_place_in_a_caller(reloaded, capsys):
    def loud(x, i):
        print(f"picking {i}", file=sys.stderr)
        return x[i]

    loaded = reloaded(loud, rand(3), 0)

    def caller(x, i, j):
        first = x[i]
        try:
            return first + loaded(x, j)
        except IndexError:
            return loaded(x, j - 3)

    for f in (rlx.jit(caller, device="reference"), reloaded(caller, rand(3), 0, 0)):
        x = np.array([1.0, 2.0, 4.0])
        assert (f(x, 0, 1), f(x, 0, 5)) == (3, 4)
        with pytest.raises(IndexError, match="index 4 "):
            f(x, 0, 7)
        assert capsys.readouterr().err.split()[1::2] == ["1", "5", "2", "7", "4"]
        with pytest.raises(IndexError, match="index 9 "):
            f(x, 9, 1)
        assert not capsys.readouterr().err


def test_custom_rules_are_saved_to_the_third_order(reloaded):
    @rlx.custom_jvp
    def f(x):
        return np.exp(x)

    f.defjvp(lambda primals, tangents: (f(*primals), 2 * f(*primals) * tangents[0]))
    derivative = reloaded(f, np.float64(0))
    for order in (1, 2, 3):
        derivative = rlx.grad(derivative)
        assert derivative(0.0) == 2**order
    with pytest.raises(rlx.Error, match="not saved for a derivative of this order"):
        rlx.grad(derivative)(0.0)
    clipped = reloaded(lambda x: 5 * programs.clipped(x), np.float64(0))
    assert_same(rlx.vmap(rlx.grad(clipped))(rand(2)), np.ones(2))


CALLS = []


class Wordy(Exception):
    def __str__(self):
        return "wordy"


def writes_global(x):
    WEIGHTS[0] = x[0]


def appends(x):
    found = []
    for i in range(100):
        if x[0] > i:
            found.append(x[1])
    return found


def raises_wordy(x):
    if x[0] > 0:
        raise Wordy


@pytest.mark.parametrize(
    ("f", "args", "message"),
    [
        (writes_global, [], "changes the captured array `WEIGHTS`"),
        (lambda x: CALLS.append(x), [], "changes a captured `list`"),
        (lambda x, f: f(x), [np.tanh], "`tanh` cannot be saved"),
        (lambda x: {1, 2}, [], "A `set` cannot be saved"),
        (appends, [], "A list whose length depends on the data"),
        (raises_wordy, [], "`Wordy` cannot be saved"),
        (lambda x: print("{0.shape}".format(x)), [], "format field"),  # noqa: UP030, UP032
    ],
)
def test_what_cannot_be_saved_is_named_and_the_old_file_stays(path, f, args, message):
    path.write_text("old")
    with pytest.raises(rlx.Error, match=message):
        rlx.save(f, path, rand(2), *args)
    assert [x.read_text() for x in path.parent.iterdir()] == ["old"]


def test_a_failed_write_keeps_the_old_file(path):
    path.write_text("old")
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        with pytest.raises(OSError, match=r"f\.rlx"):
            rlx.save(model, path, rand(3))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert [x.read_text() for x in path.parent.iterdir()] == ["old"]


def test_a_cut_or_a_changed_byte_is_noticed(path):
    rlx.save(model, path, rand(3))
    data = path.read_bytes()
    for i in (*range(33), *range(33, len(data), 29), len(data) - 1):
        path.write_bytes(data[:i])
        with pytest.raises(rlx.Error, match="is truncated"):
            rlx.load(path)
        path.write_bytes(data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :])
        with pytest.raises(rlx.Error, match="altered" if i >= 32 else "f.rlx"):
            rlx.load(path)
    path.write_text("import os")
    with pytest.raises(rlx.Error, match="is not a saved rlx function"):
        rlx.load(path)


def test_an_older_file_is_upgraded_and_a_newer_one_refused(path, monkeypatch):
    rlx.save(model, path, rand(3))
    edit(path, lambda text: text.replace('"tanh"', '"old_tanh"'))
    with monkeypatch.context() as later:
        steps = [*archive.UPGRADES, lambda x: json.loads(json.dumps(x).replace("old_", ""))]
        later.setattr(archive, "UPGRADES", steps)
        assert_same(rlx.load(path, device="reference")(rand(3)), model(rand(3)))
        rlx.save(model, path, rand(3))
    with pytest.raises(
        rlx.Error, match=f"version {len(steps) + 1}, but this rlx reads up to {len(steps)}"
    ):
        rlx.load(path)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"tanh"', '"exec"'),
        ('"combine": "add"', '"combine": "subtract"'),
        ('"precision": null', '"precision": "ieee\')"'),
        ('"axes": [0]', '"axes": ["0"]'),
        ('"f64", [3]', '"f64", [5]'),
        ('"f64", [3]', '"O", [3]'),
        ('"outputs": [', '"outputs": [99, '),
        ('"graphs"', '"others"'),
    ],
)
def test_a_malformed_graph_is_refused(path, old, new):
    rlx.save(model, path, rand(3))
    edit(path, lambda text: text.replace(old, new))
    with pytest.raises(rlx.Error, match="holds no function that this rlx understands"):
        rlx.load(path)


def test_names_in_a_file_stay_text(path):
    if not rlx.is_available("emulator"):
        pytest.skip("no emulator")
    rlx.save(model, path, rand(3))
    odd = json.dumps('"""\nraise SystemExit #')
    edit(path, lambda text: text.replace('"model"', odd).replace('"test_saving.py"', odd))
    loaded = rlx.load(path, device="emulator")
    assert_same(loaded(rand(3)), model(rand(3)))
    assert not any("SystemExit" in x.source for x in loaded.explain(rand(3)).kernels)


def test_a_format_string_in_a_file_cannot_reach_attributes(path):
    rlx.save(lambda x: print("{}".format(x)), path, rand(3))  # noqa: UP032
    edit(path, lambda text: text.replace('"{}"', '"{0.ctypes}"'))
    with pytest.raises(rlx.Error, match="format field"):
        rlx.load(path, device="reference")(rand(3))


@pytest.mark.parametrize("path", programs.FILES, ids=lambda path: path.name)
def test_the_kept_files_still_mean_what_their_functions_do(path, capsys):
    """If this fails, the format has changed: add a step to `archive.UPGRADES`."""
    loaded = rlx.load(path, device="reference")
    for limit in (0.3, 1.5):
        outcomes = []
        for f in (loaded, programs.FILES[path]):
            with rlx.disable_jit():
                results, pair, state = f(*programs.arguments(limit))
            outcomes.append([results, repr(pair), state, capsys.readouterr().out])
        assert_same(*outcomes)
    with pytest.raises(ValueError, match=r"^fast: 11\.2 is too high$") as caught:
        loaded(*programs.arguments(11.25))
    assert type(caught.value).__name__ == "Diverged"
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        loaded(*programs.arguments(count=7))


def test_the_kept_files_use_every_op_and_tag():
    graphs = [graph for path in programs.FILES for graph in archive.read(path)[0]["graphs"]]
    nodes = [node for graph in graphs for node in graph["nodes"]]
    ops = {x.name for x in vars(ir.ops).values() if isinstance(x, ir.Op)}
    assert {op for op, *_ in nodes} == ops
    tags = {"checkpoint", "custom_jvp", "custom_vjp", *ir.attention.CALLS}
    assert {attrs["tag"] for op, _, attrs, _ in nodes if op == "call"} == tags


def test_stablehlo_is_deserialised_and_called():
    import jax

    def layer(p, x):
        while x.max() < 10:
            x = x * 2
        return {"y": x @ p["w"] / 49}

    args = {"w": rand(3, 2)}, np.ones(3, np.float32)
    exported = jax.export.deserialize(rlx.export_stablehlo(layer, *args).serialize())
    with jax.enable_x64(True):
        assert_same(jax.tree.map(np.asarray, exported.call(*args)), layer(*args))
    assert "stablehlo.while" in exported.mlir_module()


@pytest.mark.usefixtures("reference_by_default")
def test_what_could_not_be_loaded_is_not_saved():
    def warns(x):
        if x[0] < 0:
            warnings.warn("negative", stacklevel=1)

    model = Network(X)
    model.mask = [model]
    with pytest.raises(rlx.Error, match=r"(?s)warning.*negative"):
        rlx.save(warns, "f.rlx", X)
    with pytest.raises(rlx.Error, match="holds itself"):
        rlx.save(Network.loss, "f.rlx", model)
    for name in ("a-b", "class", "arg0"):
        with pytest.raises(rlx.Error, match=f"called '{name}'"):
            rlx.save(lambda *args, **kwargs: args[0], "f.rlx", X, **{name: X})
    assert not os.listdir()


@pytest.mark.usefixtures("reference_by_default")
def test_saving_again_keeps_a_files_permissions_and_links():
    rlx.save(np.sin, "f.rlx", X)
    os.chmod("f.rlx", 0o600)
    os.symlink("f.rlx", "latest é")
    rlx.save(np.cos, "latest é", X)
    assert os.stat("f.rlx").st_mode & 0o777 == 0o600
    assert_same(rlx.load("f.rlx")(X), np.cos(X))


def test_stablehlo_has_a_status_in_place_of_errors():
    x, i = rand(3, dtype="f4"), np.int32(1)
    with pytest.raises(rlx.Error, match=r"return x\[i\]\nHint: Pass `with_status=True`"):
        rlx.export_stablehlo(pick, x, i)
    exported = rlx.export_stablehlo(pick, x, i, with_status=True, platforms=["cpu", "cuda"])
    assert exported.call(x, i) == (x[1], True)
    assert not exported.call(x, i + 5)[1]
    assert rlx.export_stablehlo(functools.partial(pick, i=2), x).call(x) == x[2]
    with pytest.raises(rlx.Error, match="takes only arrays, not 'int'"):
        rlx.export_stablehlo(pick, x, 1)
    with pytest.raises(rlx.Error, match="cannot print"):
        rlx.export_stablehlo(lambda x: print(x), x)
