"""Lesson 10. Port a pretrained model to NumPy, and search by meaning with it.

The model is all-MiniLM-L6-v2, by the Sentence Transformers project (Apache 2.0), a 90 MB download.

python examples/10_sentence_embeddings.py "What should I cook tonight?"
"""

import math
import sys

import numpy as np
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from scipy.special import erf
from tokenizers import Tokenizer

import rlx
from rlx import nn

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LAYERS, HEADS = 6, 12
#: Sentences are padded to a multiple of this many tokens, as each new shape is compiled anew.
BUCKET = 16

#: The similarities of these sentences, as that project's README gives them.
SAMPLE = ["The weather is lovely today.", "It's so sunny outside!", "He drove to the stadium."]
PUBLISHED = [[1, 0.6660, 0.1046], [0.6660, 1, 0.1411], [0.1046, 0.1411, 1]]

NOTES = [
    "Fry the onions, then add rice and stock.",
    "The train to Lyon leaves at nine.",
    "Our cat sleeps on the radiator all winter.",
    "Interest rates rose again in March.",
]


@rlx.jit
def encode(weights, tokens, present):
    """A unit vector for each row of `tokens`, in which `present` is False at the padding."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def norm(x, name):
        return nn.layer_norm(x, weights[f"{name}.weight"], weights[f"{name}.bias"], eps=1e-12)

    def heads(x):
        return x.reshape(*tokens.shape, HEADS, -1).swapaxes(1, 2)

    x = weights["embeddings.word_embeddings.weight"][tokens]
    x += weights["embeddings.position_embeddings.weight"][: tokens.shape[1]]
    x += weights["embeddings.token_type_embeddings.weight"][0]
    x = norm(x, "embeddings.LayerNorm")
    for i in range(LAYERS):
        layer = f"encoder.layer.{i}"
        q, k, v = (linear(x, f"{layer}.attention.self.{p}") for p in ("query", "key", "value"))
        mixed = nn.attention(heads(q), heads(k), heads(v), mask=present[:, None, None, :])
        x += linear(mixed.swapaxes(1, 2).reshape(x.shape), f"{layer}.attention.output.dense")
        x = norm(x, f"{layer}.attention.output.LayerNorm")
        hidden = linear(x, f"{layer}.intermediate.dense")
        x += linear(hidden * (1 + erf(hidden / math.sqrt(2))) / 2, f"{layer}.output.dense")
        x = norm(x, f"{layer}.output.LayerNorm")
    total = x.sum(axis=1, where=present[:, :, None])
    return total / np.linalg.norm(total, axis=1, keepdims=True)


weights = rlx.device_put(load_file(hf_hub_download(MODEL, "model.safetensors")))
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()


def embed(sentences):
    """Text is handled outside the compiled function. The tokenizer pads or cuts it to 128."""
    encodings = tokenizer.encode_batch(sentences)
    tokens = np.array([encoding.ids for encoding in encodings])
    present = np.array([encoding.attention_mask for encoding in encodings], dtype=bool)
    length = math.ceil(present.sum(axis=1).max() / BUCKET) * BUCKET
    return np.asarray(encode(weights, tokens[:, :length], present[:, :length]))


query = " ".join(sys.argv[1:]) or "What should I cook tonight?"
vectors = embed([*SAMPLE, *NOTES, query])
sample, notes = vectors[: len(SAMPLE)], vectors[len(SAMPLE) : -1]

# A port is only right if it agrees with the original.
assert np.allclose(sample @ sample.T, PUBLISHED, atol=1e-4)

print(query)
for similarity, note in sorted(zip(notes @ vectors[-1], NOTES), reverse=True):
    print(f"{similarity:6.2f}  {note}")
