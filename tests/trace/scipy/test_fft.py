import pytest
from oracle import agree, rand
from scipy import fft

from tests.trace.scipy.slopes import check_slopes


@pytest.mark.parametrize("name", "fft ifft rfft irfft hfft ihfft".split())
def test_fourier_transforms(name):
    def program(x):
        found = [getattr(fft, name)(x), getattr(fft, name)(x, 7, 0, "ortho", workers=1)]
        if "h" not in name:
            found += [getattr(fft, f"{name}2")(x), getattr(fft, f"{name}n")(x, s=5, axes=-1)]
        return [*found, fft.fftshift(x)]

    agree(program, *((rand(3, 4, dtype=dtype),) for dtype in ("f8", "f2", "i1")))


@pytest.mark.parametrize("name", "dct idct dst idst".split())
@pytest.mark.parametrize("type", [1, 2, 3, 4])
def test_cosine_and_sine_transforms(name, type):
    line, grid = getattr(fft, name), getattr(fft, f"{name}n")

    def program(x, z):
        return (
            line(x, type),
            line(z, type, 3, norm="ortho"),
            line(x, type, 6, 0, "forward", orthogonalize=True),
            grid(x.astype("f4"), type, norm="ortho", orthogonalize=False),
        )

    agree(program, (rand(2, 5), rand(4) + 1j * rand(4, seed=1)))


def test_derivatives():
    check_slopes(lambda x: fft.idctn(fft.dstn(x) ** 2) + fft.irfft(fft.rfft(x) ** 2), rand(3, 4))


def test_on_each_device(device):
    agree(lambda x: (fft.dct(x), fft.rfft(x)), (rand(2, 8),), device=device)
