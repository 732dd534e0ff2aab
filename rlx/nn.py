"""The few neural-network layers that NumPy lacks, in plain NumPy.

They run as they are on ordinary arrays, and compile and differentiate like any other function.
Images are `(..., channels, height, width)`.
"""

import math

import numpy as np

__all__ = [
    "attention",
    "avg_pool2d",
    "conv2d",
    "cross_entropy",
    "gelu",
    "layer_norm",
    "log_softmax",
    "max_pool2d",
    "rms_norm",
    "silu",
    "softmax",
]
#: Asks the tracer to rewrite this module as it does a user's.
__traced__ = True

#: A size for the height and the width: one for both, or one for each.
_Pair = int | tuple[int, int]


def _widened(x: np.ndarray) -> tuple[np.ndarray, np.dtype]:
    """`x` as floats of at least single precision, and the dtype that a result should have."""
    x = np.asarray(x)
    dtype = np.dtype(np.float64) if x.dtype.kind in "biu" else x.dtype
    return x.astype(np.float32 if dtype.itemsize < 4 else dtype, copy=False), dtype


def softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """`exp(x)`, scaled to sum to one along `axis`."""
    x, dtype = _widened(x)
    weights = np.exp(x - x.max(axis, keepdims=True))
    return (weights / weights.sum(axis, keepdims=True)).astype(dtype)


def log_softmax(x: np.ndarray, axis: int = -1) -> np.ndarray:
    """`log(softmax(x))`, which stays finite where that would underflow."""
    x, dtype = _widened(x)
    shifted = x - x.max(axis, keepdims=True)
    return (shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))).astype(dtype)


def layer_norm(
    x: np.ndarray,
    weight: np.ndarray | None = None,
    bias: np.ndarray | None = None,
    eps: float = 1e-5,
) -> np.ndarray:
    """Give the last axis a mean of zero and a variance of one, then scale and shift it."""
    x, dtype = _widened(x)
    scaled = rms_norm(x - x.mean(-1, keepdims=True), weight, eps)
    return (scaled if bias is None else scaled + bias).astype(dtype)


def rms_norm(x: np.ndarray, weight: np.ndarray | None = None, eps: float = 1e-6) -> np.ndarray:
    """Give the last axis a mean square of one, then scale it."""
    x, dtype = _widened(x)
    unit = x * (1 / np.sqrt((x * x).mean(-1, keepdims=True) + eps))
    return (unit if weight is None else unit * weight).astype(dtype)


def gelu(x: np.ndarray) -> np.ndarray:
    """The Gaussian error linear unit, in the `tanh` form that GPT-2 uses."""
    x, dtype = _widened(x)
    gate = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return (0.5 * x * (1 + gate)).astype(dtype)


def silu(x: np.ndarray) -> np.ndarray:
    """`x * sigmoid(x)`."""
    x, dtype = _widened(x)
    with np.errstate(over="ignore"):
        return (x / (1 + np.exp(-x))).astype(dtype)


def cross_entropy(logits: np.ndarray, labels: np.ndarray) -> np.floating:
    """The mean negative log-probability of integer `labels`, with classes on the last axis.

    The loss of half-precision logits is a float32.
    """
    (logits, _), labels = _widened(logits), np.asarray(labels)
    if labels.dtype.kind not in "iu":
        raise TypeError(f"`labels` must be integers, not {labels.dtype}.")
    if labels.shape != logits.shape[:-1]:
        raise ValueError(
            f"Logits of shape {logits.shape} need labels of shape {logits.shape[:-1]}."
        )
    if np.any((labels < 0) | (labels >= logits.shape[-1])):
        raise IndexError(f"A label is not one of the {logits.shape[-1]} classes.")
    shifted = logits - logits.max(-1, keepdims=True)
    # A mask rather than an index, so that the gradient is one pass with no scatter.
    chosen = np.where(labels[..., None] == np.arange(logits.shape[-1]), shifted, 0).sum(-1)
    return (np.log(np.exp(shifted).sum(-1)) - chosen).mean()


def attention(
    query: np.ndarray,
    key: np.ndarray,
    value: np.ndarray,
    mask: np.ndarray | None = None,
    *,
    causal: bool = False,
    scale: float | None = None,
) -> np.ndarray:
    """Scaled dot-product attention over arrays of shape `(..., positions, features)`.

    A boolean `mask` is True where a query may see a key; any other is added to the scores. With
    `causal`, the queries stand at the last of the keys' positions, and see none after their own.
    """
    scores, _ = _widened(query @ np.swapaxes(key, -1, -2))
    scores = scores * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        visible = np.arange(keys) <= np.arange(keys - queries, keys)[:, None]
        scores = np.where(visible, scores, -np.inf)
    dtype = _widened(value)[1]
    return (softmax(scores).astype(dtype) @ value).astype(dtype)


def _pair(size: _Pair, name: str, least: int) -> tuple[int, int]:
    height, width = size if isinstance(size, tuple | list) else (size, size)
    height, width = int(height), int(width)
    if min(height, width) < least:
        raise ValueError(f"`{name}` must be at least {least}.")
    return height, width


def _windows(
    x: np.ndarray, size: _Pair, stride: _Pair, padding: _Pair, dilation: _Pair = 1, fill: float = 0
) -> np.ndarray:
    """`(..., channels, positions in a window, rows of windows, columns of windows)`."""
    x = np.pad(
        x,
        [(0, 0)] * (x.ndim - 2) + [(margin, margin) for margin in _pair(padding, "padding", 0)],
        constant_values=fill,
    )
    sizes, gaps = _pair(size, "size", 1), _pair(dilation, "dilation", 1)
    down, across = _pair(stride, "stride", 1)
    spans = [(count - 1) * gap + 1 for count, gap in zip(sizes, gaps)]
    if spans[0] > x.shape[-2] or spans[1] > x.shape[-1]:
        raise ValueError(f"The window is larger than the padded image, {x.shape[-2:]}.")
    windows = np.lib.stride_tricks.sliding_window_view(x, spans, (-2, -1))
    windows = windows[..., ::down, ::across, :: gaps[0], :: gaps[1]]
    shape = (*x.shape[:-2], math.prod(sizes), *windows.shape[-4:-2])
    return np.moveaxis(windows, (-2, -1), (-4, -3)).reshape(shape)


def conv2d(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray | None = None,
    stride: _Pair = 1,
    padding: _Pair = 0,
    dilation: _Pair = 1,
    groups: int = 1,
) -> np.ndarray:
    """Cross-correlate images with a `weight` of `(outputs, channels / groups, height, width)`."""
    outputs, channels, height, width = weight.shape
    if x.ndim < 3 or x.shape[-3] != channels * groups or outputs % groups:
        raise ValueError(
            f"Weights {weight.shape} in {groups} group(s) do not fit images {x.shape}."
        )
    grouped = x.reshape(*x.shape[:-3], groups, channels, *x.shape[-2:])
    windows = _windows(grouped, (height, width), stride, padding, dilation)
    batch, image, depth = x.shape[:-3], windows.shape[-2:], channels * height * width
    columns = windows.reshape(*batch, groups, depth, math.prod(image))
    y = (weight.reshape(groups, outputs // groups, depth) @ columns).reshape(
        *batch, outputs, *image
    )
    y = y if bias is None else y + bias[:, None, None]
    return y.astype(np.result_type(x, weight))


def max_pool2d(
    x: np.ndarray, size: _Pair, stride: _Pair | None = None, padding: _Pair = 0
) -> np.ndarray:
    """The greatest element of each window. By default the windows do not overlap."""
    least = np.iinfo(x.dtype).min if x.dtype.kind in "iu" else False if x.dtype == bool else -np.inf
    return _windows(x, size, size if stride is None else stride, padding, fill=least).max(-3)


def avg_pool2d(
    x: np.ndarray, size: _Pair, stride: _Pair | None = None, padding: _Pair = 0
) -> np.ndarray:
    """The mean of each window, in which padding counts as zeros."""
    x, dtype = _widened(x)
    return _windows(x, size, size if stride is None else stride, padding).mean(-3).astype(dtype)
