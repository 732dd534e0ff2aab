"""A model as users write one, with arrays, sizes and a counter."""

import dataclasses

import numpy as np


@dataclasses.dataclass
class Network:
    w: np.ndarray
    heads: int = 2
    mask: np.ndarray = None
    steps: int = 0

    def loss(self):
        self.steps += 1
        return (self.w[: self.heads].reshape(self.heads) ** 3).sum()
