"""Lesson 5. Train a network, with a whole epoch of in-place updates in one compiled call.

The handwritten digits are by E. Alpaydin and C. Kaynak, from the UCI Machine Learning Repository,
as they come with scikit-learn.
"""

import itertools

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import rlx

SIZES = (64, 128, 10)
EPOCHS = 10
BATCH = 64
RATE = 0.1
MOMENTUM = 0.9
REQUIRED_ACCURACY = 0.95


def initial_layers(rng):
    return [
        (rng.standard_normal((m, n), np.float32) * (2 / m) ** 0.5, np.zeros(n, np.float32))
        for m, n in itertools.pairwise(SIZES)
    ]


def predict(layers, x):
    """The logit of each digit."""
    for weight, bias in layers[:-1]:
        x = np.maximum(x @ weight + bias, 0)
    weight, bias = layers[-1]
    return x @ weight + bias


def cross_entropy(layers, images, labels):
    logits = predict(layers, images)
    logits -= logits.max(axis=1, keepdims=True)
    return np.mean(np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(labels)), labels])


@rlx.jit
def train_epoch(layers, velocities, images, labels, batches):
    """Descend with momentum, in place, once for each row of `batches`. Returns the mean loss."""
    total = 0.0
    for batch in batches:
        loss, gradients = rlx.value_and_grad(cross_entropy)(layers, images[batch], labels[batch])
        for parts in zip(layers, velocities, gradients):
            for parameter, velocity, gradient in zip(*parts):
                velocity *= MOMENTUM
                velocity -= RATE * gradient
                parameter += velocity
        total += loss
    return total / len(batches)


pixels, digits = load_digits(return_X_y=True)
images, test_images, labels, test_labels = train_test_split(
    (pixels / 16).astype(np.float32), digits, test_size=0.25, random_state=0
)

# A model is any nest of lists, tuples, dicts and objects. Its gradient has the same structure.
rng = np.random.default_rng(0)
layers = initial_layers(rng)
velocities = rlx.tree.map(np.zeros_like, layers)

for epoch in range(1, EPOCHS + 1):
    order = rng.permutation(len(images))
    batches = order[: len(order) // BATCH * BATCH].reshape(-1, BATCH)
    loss = train_epoch(layers, velocities, images, labels, batches)
    print(f"Epoch {epoch:2}: loss {loss:.4f}")

# The updates went into our own arrays, which plain NumPy can go on to use.
accuracy = np.mean(predict(layers, test_images).argmax(axis=1) == test_labels)
print(f"Held-out accuracy: {accuracy:.1%} of {len(test_labels)} images")
assert accuracy >= REQUIRED_ACCURACY
