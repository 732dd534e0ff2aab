"""GPT-2 in plain NumPy, with no mention of rlx, and the command line of lessons 8 and 9.

GPT-2 is by OpenAI. The default checkpoint is distilgpt2, by Hugging Face (Apache 2.0), a 350 MB
download.
"""

import argparse
import json
import math
import sys
import time
from pathlib import Path

import numpy as np

#: The same in every size of GPT-2, so the number of heads follows from the width.
HEAD_SIZE = 64


def layer_norm(x, scale, shift):
    centred = x - x.mean(axis=-1, keepdims=True)
    return (
        centred / np.sqrt((centred * centred).mean(axis=-1, keepdims=True) + 1e-5) * scale + shift
    )


def linear(x, weight, bias):
    return x @ weight + bias


def gelu(x):
    return 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))


def softmax(x):
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return powers / powers.sum(axis=-1, keepdims=True)


def attention(qkv, keys, values, start):
    """Add the tokens from `start` on to the cache, and let each attend to those up to itself."""
    count = len(qkv)
    stop = start + count
    q, k, v = qkv.reshape(count, 3, -1, HEAD_SIZE).transpose(1, 2, 0, 3)
    keys[:, start:stop] = k
    values[:, start:stop] = v
    scores = q @ keys[:, :stop].transpose(0, 2, 1) / math.sqrt(HEAD_SIZE)
    visible = np.arange(stop) <= start + np.arange(count)[:, None]
    mixed = softmax(np.where(visible, scores, -np.inf)) @ values[:, :stop]
    return mixed.transpose(1, 0, 2).reshape(count, -1)


def next_logits(weights, cache, tokens, start):
    """A score for each token to follow `tokens`, which stand at the positions from `start` on."""
    x = weights["tokens"][tokens] + weights["positions"][start : start + len(tokens)]
    for block, (keys, values) in zip(weights["blocks"], cache):
        qkv = linear(layer_norm(x, *block["ln_1"]), *block["attn.c_attn"])
        x = x + linear(attention(qkv, keys, values, start), *block["attn.c_proj"])
        hidden = gelu(linear(layer_norm(x, *block["ln_2"]), *block["mlp.c_fc"]))
        x = x + linear(hidden, *block["mlp.c_proj"])
    return weights["tokens"] @ layer_norm(x[-1], *weights["ln_f"])


def empty_cache(weights, length):
    """Room for the keys and the values of `length` tokens, in each block."""
    shape = (weights["positions"].shape[1] // HEAD_SIZE, length, HEAD_SIZE)
    return [(np.zeros(shape, np.float32), np.zeros(shape, np.float32)) for _ in weights["blocks"]]


def generate(weights, prompt, count):
    """The `count` tokens that follow `prompt`, chosen greedily."""
    cache = empty_cache(weights, len(prompt) + count)
    tokens = np.zeros(count, np.int64)
    tokens[0] = next_logits(weights, cache, prompt, 0).argmax()
    for i in range(count - 1):
        tokens[i + 1] = next_logits(weights, cache, tokens[i : i + 1], len(prompt) + i).argmax()
    return tokens


def load(model):
    """The weights and the tokenizer of a checkpoint, given by its folder or its Hub name."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    def fetch(name):
        return Path(model, name) if Path(model).is_dir() else Path(hf_hub_download(model, name))

    config = json.loads(fetch("config.json").read_text())
    if config["n_embd"] != config["n_head"] * HEAD_SIZE:
        sys.exit(f"{model} does not have GPT-2's head size of {HEAD_SIZE}.")
    stored = load_file(fetch("model.safetensors"))
    tensors = {name.removeprefix("transformer."): x for name, x in stored.items()}

    def layer(name):
        return tensors[f"{name}.weight"], tensors[f"{name}.bias"]

    parts = ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj")
    blocks = [{part: layer(f"h.{i}.{part}") for part in parts} for i in range(config["n_layer"])]
    weights = {
        "tokens": tensors["wte.weight"],
        "positions": tensors["wpe.weight"],
        "blocks": blocks,
        "ln_f": layer("ln_f"),
    }
    return weights, Tokenizer.from_file(fetch("tokenizer.json")).compile()


def seeded_weights(width=768, depth=6, vocabulary=50257, context=1024):
    """Random weights, by default of distilgpt2's shapes."""
    rng = np.random.default_rng(0)

    def normal(*shape, scale):
        return rng.standard_normal(shape, np.float32) * scale

    def norm():
        return 1 + normal(width, scale=0.1), normal(width, scale=0.1)

    def dense(inputs, outputs):
        return normal(inputs, outputs, scale=inputs**-0.5), normal(outputs, scale=0.02)

    def block():
        return {
            "ln_1": norm(),
            "attn.c_attn": dense(width, 3 * width),
            "attn.c_proj": dense(width, width),
            "ln_2": norm(),
            "mlp.c_fc": dense(width, 4 * width),
            "mlp.c_proj": dense(4 * width, width),
        }

    return {
        "tokens": normal(vocabulary, width, scale=0.1),
        "positions": normal(context, width, scale=1.0),
        "blocks": [block() for _ in range(depth)],
        "ln_f": norm(),
    }


def from_command_line(description):
    """The weights, the prompt, the number of tokens to add, and a function from tokens to text."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a Hub name or a folder")
    parser.add_argument("--seeded", action="store_true", help="random weights, with no download")
    parser.add_argument("--prompt", default="The best way to learn a new language is to")
    parser.add_argument("--tokens", type=int, default=20, help="how many to generate")
    args = parser.parse_args()

    if args.seeded:
        weights, prompt, decode = seeded_weights(), np.arange(10), str
    else:
        weights, tokenizer = load(args.model)
        prompt, decode = np.array(tokenizer.encode(args.prompt).ids), tokenizer.decode
    context = len(weights["positions"])
    if not len(prompt) or not 0 < args.tokens <= context - len(prompt):
        parser.error(f"needs a prompt and at least one new token, {context} tokens in all at most")
    return weights, prompt, args.tokens, decode


def timed(function, *args, repeats=1):
    """The result on the host, and the seconds that the fastest run took."""
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = np.asarray(function(*args))
        seconds.append(time.perf_counter() - start)
    return result, min(seconds)
