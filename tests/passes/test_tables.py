import numpy as np
from oracle import agree, latest_form, rand

from rlx.ir import ops


def rotated(x):
    angles = np.arange(len(x))[:, None] * 1e4 ** (-np.arange(8) / 8)
    return x * np.cos(angles) + np.exp(x) * np.sin(angles)


def test_functions_of_positions_are_worked_out_once_for_all_lengths(device):
    f = agree(rotated, *[(rand(n, 8),) for n in (70, 90, 128)], device=device)
    used = {node.op for node in latest_form(f).graph.walk()}
    assert f.compilations == 2 and used & {ops.sin, ops.cos, ops.power, ops.exp} == {ops.exp}
