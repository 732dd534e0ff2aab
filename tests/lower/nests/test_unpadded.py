"""Ragged arguments and results are used where they lie, with no padded copy and no idle check."""

import numpy as np
import pytest
from fuzz.sizes import small_bounds
from kernels import checks
from lower.cpu import stress
from lower.cpu.stress import guarded
from oracle import agree, assert_same, latest_form, rand
from runtime.schedules import GPUS

import rlx
from rlx.passes import fourier

SHAPES = (5, 4), (3, 6), (8, 3), (4, 8), (7, 5)


def relax(m):
    for i in range(1, len(m) - 1):
        for j in range(1, m.shape[1] - 1):
            m[i, j] = (m[i - 1, j] + m[i + 1, j] + m[i, j - 1] + m[i, j + 1]) / 4


def eliminate(m):
    for i in range(len(m)):
        for k in range(i + 1, len(m)):
            m[k] -= m[i] / 2


def backwards(m):
    out = np.zeros(m.shape)
    for i in range(len(m) - 2, -1, -1):
        for j in range(0, m.shape[1], 2):
            out[i, j] = out[i + 1, j] + m[i, j]
    return out


@pytest.mark.native
@pytest.mark.parametrize("function", [relax, eliminate, backwards])
def test_loops_within_the_lengths_need_no_copy_and_no_check(function):
    compiled = agree(function, (rand(300, 200),), (rand(290, 210),), device="cpu")
    report = latest_form(compiled).executable.report()
    assert compiled.compilations == 2
    assert report.arena_bytes < 10_000
    assert "check" not in report.text


def test_an_index_between_the_length_and_the_bound_is_an_error(device, monkeypatch):
    def too_far(m, extra):
        for i in range(len(m) + extra):
            m[i, 0] += 1

    checks.shrink_thresholds(monkeypatch)
    with small_bounds():
        agree(too_far, *((rand(*x), np.int64(k)) for x in SHAPES for k in (0, 1)), device=device)


@pytest.mark.native
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_result_keeps_no_more_memory_than_its_own(device):
    compiled = rlx.jit(lambda m: (m * 2, m.sum(1), m.T @ m), device=device)
    for shape in (40, 30), (33, 20), (34, 17):
        for x in compiled(rand(*shape)):
            assert (x if x.base is None else x.base).nbytes == x.nbytes


@pytest.mark.parametrize(
    "function",
    [
        lambda m: (np.roll(m, 1, 0), np.roll(m, -7, 1), np.roll(m, 5), np.roll(m, len(m), 1)),
        lambda m: (m.ravel() * 2, m.T.flatten(), (m.ravel() + 1).reshape(m.shape)),
        lambda m: (m.argmax(), m.argmin(0), m.argmax(1), np.where(m > 1, np.nan, m).argmax()),
        lambda m: (np.full(m.shape, -np.inf).argmax(1), (m > 9).argmax(), *np.nonzero(m > 0)),
        lambda m: (m[np.arange(len(m)), m.argmax(1)], m[np.arange(1, len(m))]),
        lambda m: rlx.vmap(np.sort)(m),
        lambda m: np.lib.stride_tricks.sliding_window_view(m, 2, 0).std(-1)[1:],
        lambda m: np.exp(m)[m.argmax(0)][:, np.argsort(m[0])].take([0, -1], 1),
        lambda m: (
            m[: len(m) // 2 * 2, : m.shape[1] // 3 * 3].reshape(len(m) // 2, 2, -1, 3).max((1, 3))
        ),
        lambda m: (np.fft.rfft(m[:, :3]), np.fft.irfft(m[m[:, 0] > 0, :3], norm="ortho")),
        lambda m: np.fft.ifft2(np.stack([m[:, :3], -m[:, :3]]), axes=(0, 2)),
    ],
)
def test_rearranging_follows_the_lengths(function, device):
    compiled = rlx.jit(function, device=device)
    with small_bounds():
        for m in (rand(*shape) for shape in SHAPES):
            assert_same(compiled(guarded(m, at_end=True)), function(m))
    assert compiled.compilations <= 3


def test_blocks_of_an_image_are_views_of_it(device):
    def clear_corners(m):
        blocks = m.reshape(len(m) // 3, 3, m.shape[1] // 5, 5)
        blocks[:, 0, :, 1] = 0
        return blocks.sum((1, 3))

    shapes = (6, 10), (9, 20), (12, 15), (10, 15), (15, 12), (63, 10)
    agree(clear_corners, *((rand(*shape),) for shape in shapes), device=device)


def test_the_true_elements_of_long_ragged_rows_come_in_order(device):
    def found(a):
        return np.nonzero(a > 1), a[a < -1], np.argwhere(a[0] > 9)

    shapes = (2, 3, 40), (2, 5, 33), (2, 2, 64), (2, 4, 2)
    assert agree(found, *((rand(*x),) for x in shapes), device=device).compilations == 2


@pytest.mark.native
def test_a_fourier_transform_gets_no_rows_of_padding(monkeypatch):
    shapes, plain = [], fourier.transform_into
    monkeypatch.setattr(
        fourier,
        "transform_into",
        lambda y, x, **rest: shapes.append(x.shape) or plain(y, x, **rest),
    )
    agree(lambda m, keep: np.fft.rfft(m[keep]), (rand(500, 30), np.arange(500) < 7), device="cpu")
    assert shapes == [(7, 30)]


def test_a_mask_over_a_ragged_matrix_packs_nothing():
    def damp(m):
        m[m > 1] = m[m > 1] / 2
        return (m * 2)[m < 0].sum()

    compiled = agree(damp, (rand(40, 50),), (rand(41, 52),))
    assert not latest_form(compiled).graph.op_counts()["scan"]


def test_a_filled_diagonal_needs_no_matrix_in_memory(device):
    def nearest(x):
        gaps = abs(x[:, None] - x)
        np.fill_diagonal(gaps, np.inf)
        return gaps.min(1)

    compiled = agree(nearest, (rand(300),), (rand(301),), (rand(302),), device=device)
    assert device == "reference" or latest_form(compiled).executable.report().arena_bytes < 300**2


def totals(a):
    return a.sum(), a.argmax(), a.std(), (a * a).max((0, 1)), a.sum((1, 2)), (a + a[0]).min()


def flattened(a):
    lower = np.where(np.arange(a.shape[1])[:, None] <= 1, a, 0)
    return np.sort(a, None), a.ravel()[::-1].cumsum(), lower.ravel() + 1, a[0].ravel() * 2


@pytest.mark.parametrize("function", [totals, flattened])
@pytest.mark.parametrize("open_axes", [(1, 1, 0), (0, 1, 0), (1, 1, 1)])
def test_all_of_an_argument_is_one_row(function, open_axes, device):
    compiled = rlx.jit(function, device=device)
    with small_bounds():
        for sizes in (5, 4, 2), (3, 6, 4), (8, 3, 7), (4, 8, 8):
            a = rand(*np.where(open_axes, sizes, 3))
            assert_same(compiled(guarded(a, at_end=True)), function(a))
    assert compiled.compilations == 2


@pytest.mark.native
def test_flattening_an_argument_copies_nothing():
    compiled = agree(lambda m: m.ravel().cumsum(), (rand(400, 500),), (rand(410, 510),))
    assert latest_form(compiled).executable.report().arena_bytes < 1000


def waves(u):
    old = u / 2
    for _ in range(3):
        around = sum(np.roll(u, (i, j), (0, 1)) for i, j in [(1, 0), (-1, 1), (0, -2)])
        u, old = np.tanh(around) - old, u.copy()
        u[1:-1, 1:-1] += old[2:, :-2] / 4
    return u, old.T[::-1].sum(1)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_a_ragged_stencil_is_right_at_its_borders_and_inside(device, monkeypatch):
    if device != "cuda":
        (stress if device == "cpu" else checks).shrink_thresholds(monkeypatch)
    scale = 40 if device == "cuda" else 1
    shapes = [(x * scale, y * scale + 1) for x, y in [(35, 40), (40, 63), (33, 34)]]
    assert agree(waves, *((rand(*x),) for x in shapes), device=device).compilations == 2


def drift(p, v):
    for _ in range(9):
        v -= p / 9
        p += v
    p *= 2
    return p.max()


@pytest.mark.native
def test_a_write_to_all_of_an_argument_needs_no_other_array():
    compiled = agree(drift, *((rand(n, 3), rand(n, 3, seed=1)) for n in (900, 910)))
    assert latest_form(compiled).executable.report().arena_bytes < 2000


def test_a_loop_over_numbers_makes_each_trip_once(device):
    def crossings(x):
        fast, slow, count = x[0], x[0], 0
        for t in range(1, len(x)):
            fast, slow = fast + 0.5 * (x[t] - fast), slow + 0.1 * (x[t - 1] - slow)
            count += 1 if fast > slow else 2
        return fast, count

    calls = [(rand(n),) for n in (70, 128, 97, 65, 98, 2)]
    assert agree(crossings, *calls, device=device).compilations <= 3


@pytest.mark.parametrize("device", GPUS)
def test_rows_in_the_padding_of_a_middle_axis_are_skipped(device, monkeypatch):
    def centred(x):
        return x - x.mean(2, keepdims=True), np.abs(x).max(2)

    if device != "cuda":
        checks.shrink_thresholds(monkeypatch)
    scale = 200 if device == "cuda" else 1
    calls = [(rand(3 * scale, n, 9),) for n in (70, 65, 128, 97, 3)]
    launches = latest_form(agree(centred, *calls, device=device)).executable.schedule.steps
    assert any("    if m" in x.kernel.source for x in launches)


@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_an_image_with_channels_is_resampled_at_any_size(device):
    def halved(image):
        rows, columns = (np.arange(n // 2) * 2 for n in image.shape[:2])
        return (image[rows][:, columns] + image[rows + 1][:, columns + 1]) * [1, 2, 3]

    calls = [(rand(*shape, 3),) for shape in [(9, 70), (12, 128), (7, 67), (16, 101)]]
    assert agree(halved, *calls, device=device).compilations == 2


def test_a_small_system_has_any_number_of_right_hand_sides(device):
    def solved(a, b):
        return np.linalg.solve(a, b), np.linalg.solve(np.stack([a, a.T]), b * 2)

    assert (
        agree(solved, *[(rand(5, 5), rand(5, n)) for n in (9, 30, 4)], device=device).compilations
        == 2
    )


def periodic(a):
    (n, m), i = a.shape, np.arange(len(a))
    around = a[(i + 1) % n] - a[(i - 2) % n][:, (np.arange(m) + m) % m]
    for i in range(n):
        for j in range(m):
            around[(i + 1) % n, j] += a[(i - 1) % n, (j + 2) % m] * ((j - 5) % m)
    return around


def test_periodic_indices_wrap_at_the_length(device):
    calls = [(rand(*x),) for x in [(5, 9), (12, 6), (2, 2), (3, 30), (2, 3)]]
    assert latest_form(agree(periodic, *calls, device=device)).program.error is None


def from_a_start(a, k):
    total = 0.0
    for i in range(k[0], k[1]):
        total += a[i, i] + 2 * a[3, i] + 3 * a.T.ravel()[i] + 5 * a[::-1, 1:].ravel()[i + 40]
    return total


@pytest.mark.native
def test_an_index_with_an_unbounded_part_is_divided_without_overflow():
    calls = [(rand(n, n + 1), np.array([k, 60])) for n, k in [(70, 2), (99, 0), (81, 33)]]
    agree(from_a_start, *calls, device="cpu")


@pytest.mark.parametrize(
    "function",
    [
        lambda m: np.concatenate([m[0, ::2] + 1, m[0, 1::2] * m[1, 1::2]]) * 2,
        lambda m: (np.roll(m, m.shape[1] // 3, 1) * m, np.roll(m[0], -m.shape[1] // 2).sum()),
        lambda m: np.hstack([np.exp(m), m[:, ::-1], m[:, :3], m[:, m[0] > 0]]),
        lambda m: np.hstack([np.hstack([m, -m]) * 2, np.roll(m, 40, 1)]).max(0),
        lambda m: (np.tile(m[0], 3), np.fft.fftshift(m)),
    ],
)
@pytest.mark.parametrize("device", ["cpu", *GPUS])
def test_joined_parts_meet_at_their_lengths(function, device, monkeypatch):
    stress.shrink_thresholds(monkeypatch)
    stress.guard_every_array(monkeypatch)
    shapes = (3, 300), (4, 257), (2, 510), (3, 128), (3, 65)
    agree(function, *((rand(*x),) for x in shapes[: 5 if device == "cpu" else 2]), device=device)


@pytest.mark.native
def test_writes_to_alternate_rows_end_at_the_lengths():
    def red_black(u):
        u[1:-1:2] = (u[:-2:2] + u[2::2]) / 2
        u[2:-1:2] = (u[1:-2:2] + u[3::2]) / 2

    compiled = agree(red_black, (rand(300, 200),), (rand(291, 210),), device="cpu")
    assert latest_form(compiled).executable.report().arena_bytes < 528 * 272 * 8


def test_positions_that_an_array_has_given_need_no_check():
    def picked(x, keys):
        i, j = np.nonzero(x[:, None] > x)
        return x[i] - x[j], x[np.argsort(keys)], np.bincount(keys % len(x), minlength=len(x))

    compiled = agree(picked, *((rand(n), np.arange(n) ** 2 - 7) for n in (9, 12, 11)))
    assert not latest_form(compiled).can_fail


@pytest.mark.parametrize("index", [np.flatnonzero, np.argsort])
def test_positions_in_one_array_are_checked_against_another(index, device):
    sizes = (9, 12), (10, 13), (12, 11), (11, 11)
    agree(lambda x, y: y[index(x)], *((rand(a), rand(b)) for a, b in sizes), device=device)
