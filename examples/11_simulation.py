"""Lesson 11. Design by gradient: find the lens that focuses a wave, through its simulation.

python examples/11_simulation.py --plot lens.png
"""

import argparse

import numpy as np
from matplotlib.figure import Figure

import rlx

HEIGHT, WIDTH, STEPS = 64, 96, 360
#: The cells that may hold glass, and the one on which to focus, which is off the axis.
LENS, FOCUS = np.s_[8:56, 24:44], (42, 70)
#: How many cells a wave crosses in a step, in air and in glass, and how many steps a period lasts.
AIR, GLASS, PERIOD = 0.6, 0.4, 16

# Friction grows towards the edges, so that they do not reflect.
rows, columns = np.indices((HEIGHT, WIDTH))
to_edge = np.min([rows, columns, HEIGHT - 1 - rows, WIDTH - 1 - columns], axis=0)
FRICTION = 0.4 * np.clip(1 - to_edge / 10, 0, 1) ** 2


def simulate(glass):
    """The brightness of each cell, when a wave from the left has settled."""
    speed = np.full((HEIGHT, WIDTH), AIR)
    speed[LENS] += glass * (GLASS - AIR)
    wave, velocity, brightness = np.zeros((3, HEIGHT, WIDTH))
    for step in range(STEPS):
        around = wave[:-2, 1:-1] + wave[2:, 1:-1] + wave[1:-1, :-2] + wave[1:-1, 2:]
        velocity[1:-1, 1:-1] += speed[1:-1, 1:-1] ** 2 * (around - 4 * wave[1:-1, 1:-1])
        velocity[1:-1, 11] += np.sin(2 * np.pi * step / PERIOD)
        velocity *= 1 - FRICTION
        wave += velocity
        if step >= STEPS - 2 * PERIOD:
            brightness += velocity**2
    return brightness


@rlx.jit
def improve(glass):
    """Add glass wherever that brightens the focus, and take it away elsewhere."""
    # One pass backwards through the simulation gives the slope for all 960 cells of the lens.
    slopes = rlx.grad(lambda glass: simulate(glass)[FOCUS])(glass)
    glass[:] = np.clip(glass + 0.05 * np.sign(slopes), 0, 1)


def plot(glass, before, after, path):
    figure = Figure(figsize=(10, 2.5), layout="constrained")
    left, middle, right = figure.subplots(1, 3, sharex=True, sharey=True)
    lens = np.zeros((HEIGHT, WIDTH))
    lens[LENS] = glass
    middle.imshow(lens, cmap="Blues")
    middle.set(title="The glass that gradients placed", xticks=[], yticks=[])
    for axes, brightness, title in (left, before, "Without a lens"), (right, after, "With it"):
        image = axes.imshow(brightness / before[FOCUS], cmap="inferno", vmin=0)
        image.set_clim(0, after.max() / before[FOCUS])
        axes.plot(*FOCUS[::-1], "o", markersize=16, fillstyle="none", color="cyan")
        axes.set_title(title)
    figure.colorbar(image, label="brightness", shrink=0.9)
    figure.savefig(path, dpi=100)


parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--rounds", type=int, default=30)
parser.add_argument("--plot", default="lens.png", help="where to save the picture")
args = parser.parse_args()

glass = np.zeros((HEIGHT, WIDTH))[LENS]
before = simulate(glass)
for _ in range(args.rounds):
    improve(glass)

# The judge is the same simulation in plain NumPy.
after = simulate(glass)
plot(glass, before, after, args.plot)
print(f"The focus is {after[FOCUS] / before[FOCUS]:.1f} times as bright. See {args.plot}")
assert after[FOCUS] > 3 * before[FOCUS]
