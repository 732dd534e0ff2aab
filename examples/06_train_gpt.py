"""Lesson 6. Train a small GPT on a text, a character at a time, with AdamW in plain NumPy.

The weights and the optimiser's state stay on the device, where each step updates them in place.
The default text is the Python Language Reference, by the Python Software Foundation, as it comes
with Python in `pydoc_data.topics`.

python examples/06_train_gpt.py --plot loss.png
RLX_DEVICE=cuda python examples/06_train_gpt.py --steps 5000 --width 256 --depth 4 --text FILE
"""

import argparse
import math
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tqdm import tqdm

import rlx
from rlx import nn

CONTEXT = 64
HEAD_SIZE = 32
BATCH = 16
PEAK_RATE = 3e-3
MEAN_DECAY, SQUARE_DECAY, WEIGHT_DECAY = 0.9, 0.99, 0.1
#: A gradient of a greater norm is scaled down to this.
LARGEST_GRADIENT = 1.0
#: The share of the text, at its end, that is not trained on.
HELD_OUT = 0.1
#: How many times the loss on that share is measured, and on how many passages.
EVALUATIONS, EVALUATION_BATCH = 20, 64


def initial_weights(rng, vocabulary, width, depth):
    def normal(*shape):
        return rng.standard_normal(shape, np.float32) * 0.02

    def block():
        return {
            "attention_norm": np.ones(width, np.float32),
            "qkv": normal(width, 3 * width),
            "mix": normal(width, width),
            "mlp_norm": np.ones(width, np.float32),
            "up": normal(width, 4 * width),
            "down": normal(4 * width, width),
        }

    return {
        "tokens": normal(vocabulary, width),
        "positions": normal(CONTEXT, width),
        "blocks": [block() for _ in range(depth)],
        "norm": np.ones(width, np.float32),
    }


def predict(weights, tokens):
    """The logits of the character that follows each of `tokens`, a batch of passages."""
    x = weights["tokens"][tokens] + weights["positions"]
    for block in weights["blocks"]:
        qkv = nn.layer_norm(x, block["attention_norm"]) @ block["qkv"]
        q, k, v = qkv.reshape(*tokens.shape, 3, -1, HEAD_SIZE).transpose(2, 0, 3, 1, 4)
        heads = nn.attention(q, k, v, causal=True)
        x = x + heads.transpose(0, 2, 1, 3).reshape(x.shape) @ block["mix"]
        x = x + nn.gelu(nn.layer_norm(x, block["mlp_norm"]) @ block["up"]) @ block["down"]
    return nn.layer_norm(x, weights["norm"]) @ weights["tokens"].T


def loss(weights, passages):
    return nn.cross_entropy(predict(weights, passages[:, :-1]), passages[:, 1:])


def train_step(weights, means, squares, passages, step, rate):
    """Step number `step` of AdamW, counting from 1, in place. Returns the loss before it."""
    value, gradients = rlx.value_and_grad(loss)(weights, passages)
    norm = np.sqrt(sum((gradient * gradient).sum() for gradient in rlx.tree.leaves(gradients)))
    leaves = map(rlx.tree.leaves, (weights, means, squares, gradients))
    for weight, mean, square, gradient in zip(*leaves):
        gradient *= LARGEST_GRADIENT / np.maximum(norm, LARGEST_GRADIENT)
        mean += (1 - MEAN_DECAY) * (gradient - mean)
        square += (1 - SQUARE_DECAY) * (gradient * gradient - square)
        if weight.ndim == 2:
            weight *= 1 - rate * WEIGHT_DECAY
        spread = np.sqrt(square / (1 - SQUARE_DECAY**step)) + 1e-8
        weight -= rate / (1 - MEAN_DECAY**step) * mean / spread
    return value


def learning_rate(progress):
    """A rise over the first twentieth of the run, under half a wave of a cosine."""
    return PEAK_RATE * min(20 * progress, 1) * (0.55 + 0.45 * math.cos(math.pi * progress))


def language_reference():
    """Its prose, without tables and code. A paragraph that is in several topics comes once."""
    paragraphs = dict.fromkeys(x for topic in topics.values() for x in topic.split("\n\n"))
    return "\n".join(" ".join(x.split()) for x in paragraphs if x[:1].isalpha() and x.endswith("."))


def draw_passages(rng, tokens, count):
    return tokens[rng.integers(len(tokens) - CONTEXT, size=(count, 1)) + np.arange(CONTEXT + 1)]


def train(rng, weights, tokens, held_out, steps):
    """Train `weights` in place. Returns each step's loss, and the held-out loss by step."""
    means, squares = (rlx.device_put(rlx.tree.map(np.zeros_like, weights)) for _ in range(2))
    compiled_step, evaluate = rlx.jit(train_step), rlx.jit(loss)
    losses, evaluations = [], {0: float(evaluate(weights, held_out))}
    for step in (bar := tqdm(range(1, steps + 1), unit="step")):
        passages, rate = draw_passages(rng, tokens, BATCH), learning_rate(step / steps)
        losses.append(compiled_step(weights, means, squares, passages, step, rate))
        # Only reading a result waits for the device.
        if step % math.ceil(steps / EVALUATIONS) == 0 or step == steps:
            evaluations[step] = float(evaluate(weights, held_out))
            bar.set_postfix_str(f"held-out loss {evaluations[step]:.3f}")
    return list(map(float, losses)), evaluations


def continuation(weights, prompt, noise):
    """The tokens that follow `prompt`, drawn with one row of Gumbel `noise` each."""
    tokens = np.concatenate([prompt, np.zeros(len(noise), prompt.dtype)])
    for i in range(len(noise)):
        logits = predict(weights, tokens[None, i : i + CONTEXT])[0, -1]
        tokens[i + CONTEXT] = np.argmax(logits + noise[i])
    return tokens[CONTEXT:]


def plot(losses, evaluations, baseline, path):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(range(len(losses)), losses, linewidth=0.8, alpha=0.6, label="training batch")
    axes.plot(list(evaluations), list(evaluations.values()), marker="o", label="held-out text")
    axes.axhline(baseline, color="grey", linestyle="--", label="character frequencies alone")
    axes.set(xlabel="step", ylabel="loss (nats per character)", title="A small GPT, with AdamW")
    axes.legend()
    figure.savefig(path, dpi=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--width", type=int, default=64, help=f"a multiple of {HEAD_SIZE}")
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--text", type=Path, help="a UTF-8 file (default: Python's reference)")
    parser.add_argument("--plot", type=Path, help="where to save a picture of the loss")
    args = parser.parse_args()
    if min(args.steps, args.width, args.depth) < 1 or args.width % HEAD_SIZE:
        parser.error(f"needs positive sizes, and a width that is a multiple of {HEAD_SIZE}")
    if args.text and not args.text.is_file():
        parser.error(f"there is no file {args.text}")
    if args.plot and not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent}")

    text = args.text.read_text("utf-8") if args.text else language_reference()
    alphabet, tokens, counts = np.unique(list(text), return_inverse=True, return_counts=True)
    if (kept := int(HELD_OUT * len(tokens))) <= CONTEXT:
        parser.error(f"needs a text of at least {math.ceil((CONTEXT + 1) / HELD_OUT)} characters")

    rng = np.random.default_rng(0)
    held_out = draw_passages(rng, tokens[-kept:], EVALUATION_BATCH)
    baseline = -np.log(counts / len(tokens))[held_out[:, 1:]].mean()
    weights = rlx.device_put(initial_weights(rng, len(alphabet), args.width, args.depth))
    losses, evaluations = train(rng, weights, tokens[:-kept], held_out, args.steps)

    noise = rng.gumbel(scale=0.7, size=(200, len(alphabet)))
    sample = rlx.jit(continuation)(weights, held_out[0, :CONTEXT], noise)
    print("".join(alphabet[np.asarray(sample)]), end="\n\n")
    print(f"Held-out loss: from {evaluations[0]:.3f} to {evaluations[args.steps]:.3f}")
    print(f"To beat:       {baseline:.3f}, from the characters' frequencies alone")
    if args.plot:
        plot(losses, evaluations, baseline, args.plot)
    assert evaluations[args.steps] < baseline


if __name__ == "__main__":
    main()
