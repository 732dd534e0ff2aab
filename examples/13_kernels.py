"""Lesson 13. Read the GPU kernels that your NumPy becomes. This needs Triton, but no GPU.

The "emulator" device generates what "cuda" does, and runs it slowly on the CPU.
"""

import numpy as np

import rlx


def softmax(x):
    powers = np.exp(x - x.max(axis=1, keepdims=True))
    return powers / powers.sum(axis=1, keepdims=True)


def classify(x, first, second):
    hidden = np.maximum(x @ first, 0)
    return softmax(hidden @ second)


x, first, second = np.random.default_rng(0).standard_normal((3, 64, 64), np.float32) / 4

# NumPy's softmax makes five passes over memory. This kernel loads a row once and stores it once.
compiled = rlx.jit(softmax, device="emulator")
assert np.allclose(compiled(x), softmax(x))
report = compiled.explain(x)
(kernel,) = report.kernels
print(kernel.source)
assert kernel.source.count("tl.load") == kernel.source.count("tl.store") == 1
assert report.arena_bytes == 0

# Each kernel knows the lines that went into it. The `maximum` rides along with the first product.
report = rlx.jit(classify, device="emulator").explain(x, first, second)
for kernel in report.kernels:
    print(f"{kernel.name}: lines", *(source.line for source in kernel.lines))
print(f"{report.arena_bytes:,} bytes hold what passes between them")

# The page sets the source, the kernels and the memory side by side. A notebook shows it by itself.
report.save("kernels.html")
print("Open kernels.html for the rest")
