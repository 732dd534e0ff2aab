import numpy as np
import pytest
from oracle import agree, rand
from scipy import ndimage

from tests.trace.scipy.slopes import check_slopes

MODES = "reflect grid-mirror constant grid-constant nearest mirror wrap grid-wrap".split()
IMAGE = rand(5, 4)


@pytest.mark.parametrize("mode", MODES)
def test_filters_in_each_edge_mode(mode):
    def program(x, weights):
        edges = {"mode": mode, "cval": 1.5}
        return (
            ndimage.convolve(x, weights, origin=(1, -1), **edges),
            ndimage.correlate(x, weights, **edges),
            ndimage.convolve1d(x, weights[0], 0, **edges),
            ndimage.gaussian_filter(x, (3, 0.6), order=(0, 2), **edges),
            ndimage.uniform_filter(x, (4, 3), origin=(1, 0), **edges),
            ndimage.laplace(x, **edges),
            ndimage.sobel(x, 0, **edges),
        )

    agree(program, (IMAGE, rand(3, 2)))


@pytest.mark.parametrize("mode", MODES)
def test_interpolation_in_each_edge_mode(mode):
    def program(x, places):
        return ndimage.map_coordinates(x, places, order=1, mode=mode, cval=7)

    line = np.r_[-9.3, -6, -3, -1, -0.25, 0, 1.5, 3, 3.25, 4, 4.2, 6, 8, 11.1, np.nan]
    grid = np.array(np.meshgrid(line, line))
    agree(program, (IMAGE, grid), (IMAGE[:1].astype("f4"), grid))
    check_slopes(program, IMAGE, [[-1.3, 0.4, 3.6, 6.2], [0.5, 2.7, 1.2, -0.6]])


def test_single_precision_and_an_output_dtype():
    def program(x, whole):
        return ndimage.gaussian_filter(x, 1, axes=(1,)), ndimage.prewitt(whole, output=float)

    agree(program, (IMAGE.astype("f4"), np.arange(12, dtype="u1").reshape(3, 4) ** 2))


def test_nans_spread_as_far_as_in_scipy():
    def program(x, weights):
        return ndimage.correlate(x, weights), ndimage.uniform_filter(x), ndimage.sobel(x)

    lines = (np.r_[1, 2, 3, odd, 4, 5, 6, 7] for odd in (np.nan, np.inf))
    agree(program, *((x, np.array([0, 1.0, 1e-20])) for x in lines))


def test_a_width_that_the_data_decides():
    widths = [(IMAGE, np.float64(sigma)) for sigma in (0.3, 0, 0.9, 1.7, 1.2)]
    assert agree(lambda x, sigma: ndimage.gaussian_filter(x, sigma), *widths).compilations <= 3
    check_slopes(lambda x, sigma: ndimage.gaussian_filter1d(x, sigma, order=1), IMAGE, 0.75)


def test_derivatives_in_weights_that_are_zero():
    check_slopes(lambda x, w: ndimage.uniform_filter(ndimage.convolve(x, w)), IMAGE, np.eye(3))


def test_bad_options_raise_scipys_errors():
    agree(lambda x: ndimage.correlate1d(x, [1, 2], origin=2), (IMAGE,))
    agree(lambda x: ndimage.gaussian_filter(x, (1, 2, 3)), (IMAGE,))
    agree(lambda x: ndimage.laplace(x, mode="round"), (IMAGE,))


def test_on_each_device(device):
    agree(lambda x: ndimage.uniform_filter(ndimage.sobel(x), (3, 50)), (IMAGE,), device=device)
