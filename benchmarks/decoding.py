"""GPT-2 as people write it: a compiled step, with the loop over tokens in Python.

python benchmarks/decoding.py [--device cuda]

Four layers of GPT-2's width give 200 tokens after each of five prompts. The cache is sliced by
position, grown by `np.concatenate`, or masked, which keeps every shape fixed.
"""

import argparse
import math
import time

import numpy as np

import rlx

LAYERS, HEADS, WIDTH, WORDS, CONTEXT = 4, 12, 768, 4096, 256
TOKENS, PROMPTS = 200, (5, 12, 23, 37, 51)
random = np.random.default_rng(0)


def weight(rows, columns):
    return random.standard_normal((rows, columns), np.float32) / math.sqrt(rows)


def norm(x):
    return (x - x.mean()) / np.sqrt(x.var() + 1e-5)


def sliced(cache, row, position):
    cache[position] = row
    return cache, cache[: position + 1], 0


def grown(cache, row, position):
    cache = np.concatenate([cache, row[None]])
    return cache, cache, 0


def masked(cache, row, position):
    cache[position] = row
    return cache, cache, np.where(np.arange(CONTEXT) > position, np.float32(-1e9), 0)


def step(remember, model, caches, token, position):
    x, later = model["words"][token] + model["places"][position], []
    for (qkv, out, up, down), cache in zip(model["layers"], caches):
        parts = (norm(x) @ qkv).reshape(3, HEADS, -1)
        cache, seen, mask = remember(cache, parts[1:], position)
        keys, values = seen.transpose(1, 2, 0, 3)
        scores = (keys @ parts[0, :, :, None])[..., 0] / 8 + mask
        scores = np.exp(scores - scores.max(-1, keepdims=True))
        x = x + ((scores / scores.sum(-1, keepdims=True))[:, None] @ values).ravel() @ out
        h = norm(x) @ up
        x = x + 0.5 * h * (1 + np.tanh(0.797885 * (h + 0.044715 * h * h * h))) @ down
        later.append(cache)
    return model["words"] @ norm(x), later


def decode(function, remember, model, texts, place):
    """The seconds that a token takes, and each text's last logits.

    The tokens are given, so that one near tie cannot send two versions different ways.
    """
    start, ends = time.perf_counter(), []
    for text in texts:
        shape = (0 if remember is grown else CONTEXT, 2, HEADS, WIDTH // HEADS)
        caches = place([np.zeros(shape, np.float32) for _ in range(LAYERS)])
        for position, token in enumerate(text):
            logits, caches = function(remember, model, caches, token, position)
            logits = np.asarray(logits)  # A sampler would read them.
        ends.append(logits)
    return (time.perf_counter() - start) / sum(map(len, texts)), ends


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device

    def place(arrays):
        return arrays if device == "cpu" else rlx.device_put(arrays, device)

    shapes = (WIDTH, 3 * WIDTH), (WIDTH, WIDTH), (WIDTH, 4 * WIDTH), (4 * WIDTH, WIDTH)
    layers = [[weight(*shape) for shape in shapes] for _ in range(LAYERS)]
    model = {"words": weight(WORDS, WIDTH), "places": weight(CONTEXT, WIDTH), "layers": layers}
    texts = [random.integers(WORDS, size=length + TOKENS).tolist() for length in PROMPTS]
    for remember in sliced, grown, masked:
        plain, expected = decode(step, remember, model, texts, list)
        compiled = rlx.jit(step, device=device)
        for _ in ("cold", "warm"):
            seconds, found = decode(compiled, remember, place(model), texts, place)
        np.testing.assert_allclose(found, expected, atol=1e-4)
        print(
            f"{remember.__name__:8}{compiled.compilations:3} compilations,"
            f" {seconds * 1e6:.0f} us a token, {plain / seconds:.2f} times NumPy's speed",
            flush=True,
        )


if __name__ == "__main__":
    main()
