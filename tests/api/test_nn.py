import math

import ml_dtypes
import numpy as np
import pytest
from oracle import agree, assert_same, rand

import rlx
from rlx import nn

X = rand(3, 5)
LABELS = np.array([4, 0, 2])


def test_activations():
    shares = np.exp(X) / np.exp(X).sum(0)
    assert_same(nn.softmax(X + 1000, 0), shares)
    assert_same(nn.log_softmax(X + 1000, 0), np.log(shares))
    assert_same(nn.silu(np.array([-1000, 0, 1])), np.array([0, 0, 1 / (1 + math.exp(-1))]))
    exact = X * (1 + np.vectorize(math.erf)(X / math.sqrt(2))) / 2
    np.testing.assert_allclose(nn.gelu(X), exact, atol=5e-4)


def test_norms():
    weight, bias = rand(5), rand(5, seed=1)
    standard = (X - X.mean(1)[:, None]) / np.sqrt(X.var(1)[:, None] + 1e-5)
    assert_same(nn.layer_norm(X, weight, bias), standard * weight + bias)
    assert_same(nn.rms_norm(X, eps=0), X / np.linalg.norm(X, axis=1)[:, None] * math.sqrt(5))


def test_cross_entropy_and_its_gradient():
    assert_same(nn.cross_entropy(X, LABELS), -nn.log_softmax(X)[range(3), LABELS].mean())
    slope = rlx.jit(rlx.grad(nn.cross_entropy), device="reference")(X, LABELS)
    assert_same(slope, (nn.softmax(X) - np.eye(5)[LABELS]) / 3)


def test_causal_queries_are_the_last_positions():
    q, k, v = (rand(2, 5, 4, seed=seed) for seed in range(3))
    whole = nn.attention(q, k, v, causal=True)
    assert_same(whole[0, 2], nn.softmax(k[0, :3] @ q[0, 2] / 2) @ v[0, :3])
    assert_same(nn.attention(q[:, 3:], k, v, causal=True), whole[:, 3:])
    assert_same(nn.attention(q, k, v, np.tri(5, dtype=bool)), whole)
    assert_same(nn.attention(q, k, v, np.log(np.tri(5))), whole)


def test_conv2d_against_loops():
    x, weight, bias = rand(2, 4, 7, 6), rand(6, 2, 2, 3), rand(6)
    padded, want = np.pad(x, [(0, 0), (0, 0), (1, 1), (0, 0)]), np.empty((2, 6, 4, 2))
    for image, output, row, column in np.ndindex(want.shape):
        channels = padded[image, output // 3 * 2 :][:2]
        window = channels[:, 2 * row : 2 * row + 3 : 2, column : column + 5 : 2]
        want[image, output, row, column] = (window * weight[output]).sum() + bias[output]
    assert_same(nn.conv2d(x, weight, bias, (2, 1), (1, 0), dilation=2, groups=2), want)


def test_pooling():
    x = -np.arange(1, 21).reshape(1, 4, 5)
    assert_same(nn.max_pool2d(x, 2), np.array([[[-1, -3], [-11, -13]]]))
    assert_same(nn.max_pool2d(x, 3, 3, padding=1), np.array([[[-1, -3], [-11, -13]]]))
    assert_same(nn.avg_pool2d(x, (4, 2)), np.array([[[-9.0, -11.0]]]))


def network(x, filters, labels):
    images = nn.gelu(nn.conv2d(x, filters, padding=1))
    tokens = (nn.max_pool2d(images, 2) + nn.avg_pool2d(images, 2)).reshape(2, 3, 4)
    mixed = nn.attention(nn.layer_norm(tokens), nn.rms_norm(tokens), nn.silu(tokens), causal=True)
    return nn.cross_entropy(mixed, labels), nn.log_softmax(mixed)


def arguments(dtype):
    return rand(2, 2, 4, 4, dtype=dtype), rand(3, 2, 3, 3, dtype=dtype) / 4, np.ones((2, 3), int)


def test_layers_compile(device):
    x, filters, labels = arguments(np.float32)
    agree(network, (x, filters, labels), (x, filters, labels + 3), device=device)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_half_precision_is_kept(dtype):
    x, filters, labels = arguments(dtype)
    for function in (network, rlx.jit(network, device="reference")):
        loss, scores = function(x, filters.astype(dtype), labels)
        assert (loss.dtype, scores.dtype) == (np.float32, dtype)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: nn.cross_entropy(X, LABELS + 1), IndexError),
        (lambda: nn.cross_entropy(X, LABELS[:1]), ValueError),
        (lambda: nn.cross_entropy(X, X[:, 0]), TypeError),
        (lambda: nn.conv2d(rand(1, 2, 4, 4), rand(3, 3, 2, 2)), ValueError),
        (lambda: nn.max_pool2d(X, 4), ValueError),
        (lambda: nn.avg_pool2d(X, 2, stride=0), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call()
