"""What programs compile to on the Triton path, seen through `explain`."""

import html
import math
import re
from html.parser import HTMLParser

import numpy as np
import pytest
from oracle import agree, rand
from test_programs import relax

import rlx
from rlx.runtime.registry import get_device


@pytest.fixture(params=["emulator", "cuda"])
def gpu(request):
    if not rlx.is_available(request.param):
        pytest.skip(f"no {request.param} device")
    return request.param


def softmax(x, b, s):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


def layer_norm(x, b, s):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * s + b


def gelu_chain(x, b, s):
    h = (x + b) * s
    return 0.5 * h * (1 + np.tanh(math.sqrt(2 / math.pi) * (h + 0.044715 * h**3)))


@pytest.mark.parametrize("function", [softmax, layer_norm, gelu_chain])
@pytest.mark.parametrize("shape", [(12, 100), (3, 5, 256)])
def test_one_kernel_and_no_arena(function, shape, gpu):
    args = [rand(*shape, dtype=np.float32), *rand(2, shape[-1], dtype=np.float32)]
    report = agree(function, args, device=gpu).explain(*args)
    assert (len(report.kernels), report.arena_bytes) == (1, 0)
    assert "@triton.jit" in report.kernels[0].source
    assert report.kernels[0].source.strip() in str(report)


@pytest.mark.skipif(not rlx.is_available("cuda"), reason="no cuda device")
def test_a_loop_stays_on_the_gpu_and_a_warm_call_allocates_nothing():
    compiled = agree(relax, (rand(60, 70), 1e-3), device="cuda")
    assert compiled.explain(rand(60, 70), 1e-3).host_steps == 0
    pool = get_device("cuda").pool
    before = pool.allocations
    for seed in range(5):
        compiled(rand(60, 70, seed=seed), 1e-3)
    assert pool.allocations == before


def lines_of(sources):
    return [str(source).splitlines()[-1].split("#")[0].strip() for source in sources]


def settle(u, w):
    for _ in range(2):
        u = np.tanh(u)
    for _ in range(1000):
        u = u * np.exp(w)
    while u.max() > 1:  # <script>&amp;
        u = u / 2
    for scale in {"half": 0.5}.values():
        u = u * scale
    names = "abcdef"
    for i in range(6):
        u = u + ord(names[i])
    return np.linalg.eigvalsh((u @ np.outer(w, w))[:, :40])


@pytest.fixture(scope="module")
def settled():
    return rlx.jit(settle, device="emulator").explain(rand(40, 64), rand(64))


def test_each_loop_says_what_became_of_it(settled):
    found = {lines_of(x.lines)[0]: (x.what, x.why) for x in settled.decisions[::-1]}
    assert found.pop("for _ in range(2):") == ("unrolled", "Its length is 2.")
    assert found.pop("for _ in range(1000):") == ("rolled", "Its length is 1,000.")
    assert found.pop("while u.max() > 1:") == ("rolled", "The data decides when it ends.")
    assert found.pop('for scale in {"half": 0.5}.values():')[1] == "It runs over Python objects."
    what, why = found.pop("for i in range(6):")
    assert what == "unrolled" and "length" not in why and why in str(settled)
    what, why = found.pop("u = u * np.exp(w)")
    assert what == "hoisted" and "(exp) is the same on every trip" in why
    assert not found


def test_work_on_parameters_is_listed_as_hoisted():
    f = rlx.jit(lambda w, x: x @ np.tanh(w), device="reference", params="w")
    (decision,) = f.explain(rlx.device_put(rand(4, 4), "reference"), rand(4)).decisions
    assert decision.what == "hoisted" and "(tanh) depends only on `w`" in decision.why


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.open, self.elements, self.text = [], [], ""
        self.feed(text)
        assert not self.open

    def handle_starttag(self, tag, attrs):
        self.elements.append((tag, dict(attrs)))
        self.open += [tag] * (tag != "meta")

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_everything_and_needs_nothing(settled, tmp_path):
    settled.save(tmp_path / "report.html")
    page = Page((tmp_path / "report.html").read_text())
    (island,) = settled.islands
    assert island.name == "eigh" and lines_of(island.lines)[0].startswith("return")
    for text in [repr(settled.graph), settled.lowered, *(x.source for x in settled.kernels)]:
        assert text.strip() in page.text
    assert all(f"{x.type}, steps {x.first} to" in page.text for x in settled.arrays)
    assert settled.arrays and "# <script>&amp;" in page.text
    assert not any(tag == "script" or "src" in attrs for tag, attrs in page.elements)
    links, anchors = ({a[key] for _, a in page.elements if key in a} for key in ("href", "id"))
    assert links and links <= {f"#{anchor}" for anchor in anchors}


def test_names_stay_text(device):
    name, scope = '"><img src=x>', {}
    exec(compile("def f(x):\n    return x.sum(0) * x", name, "exec"), scope)
    scope["f"].__name__ = name
    text = rlx.jit(scope["f"], device=device).explain(rand(3, 4))._repr_html_()
    assert html.escape(name) in text
    assert "img" not in dict(Page(text).elements)


def test_a_large_program_prints_briefly():
    def deep(x, weights):
        for w in weights:
            x = np.tanh(x @ w)
        return x

    weights = [rand(64 + i, 65 + i) for i in range(40)]
    report = rlx.jit(deep, device="emulator").explain(rand(64, 64), weights)
    assert str(report).startswith(f"deep on emulator: 80 operations, {len(report.kernels)} kernels")
    assert len(str(report).splitlines()) < 30 and ".save(" in str(report)


def scaled(x, root):
    y = x / root(x.shape[-1])
    return y.sum(0)


@pytest.mark.parametrize(
    ("function", "dtype", "widens"),
    [
        (lambda x: scaled(x, np.sqrt), np.float32, True),
        (lambda x: scaled(x, math.sqrt), np.float32, False),
        (lambda x: scaled(x, np.sqrt), np.float64, False),
        (lambda x: (x / np.sqrt(2)).astype(x.dtype), np.float32, False),
        (lambda x: x[x > 0].mean() + np.linalg.norm(x, axis=0) + x.var(0), np.float32, False),
    ],
)
def test_advice_names_the_line_that_widens(function, dtype, widens):
    advice = rlx.jit(function, device="reference").explain(rand(3, 4, dtype=dtype)).advice
    line = scaled.__code__.co_firstlineno + 1
    assert [re.match(r".*? to \w+", x)[0] for x in advice] == [
        f"test_explain.py:{line} widens float32 to float64"
    ] * widens


def test_advice_about_copies():
    f, x = rlx.jit(np.negative, device="emulator"), np.ones(1 << 18)
    assert "copies 2.1 MB" in f.explain(x).advice[0]
    assert not f.explain(rlx.device_put(x, "emulator")).advice
