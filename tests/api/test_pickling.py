"""Compiled functions go to other processes as plain ones do."""

import copy
import os
import pickle
import subprocess
import sys

import numpy as np
import pytest

import rlx

DEFINITIONS = """
import numpy as np, rlx

GAIN = 2.0

def clipped(x):
    return np.abs(x) if x < 0 else x * GAIN

@rlx.jit
def energy(x, depth=1):
    return energy(x, depth - 1) + 1 if depth else clipped(x) ** 2

@rlx.jit
@rlx.vmap
def energies(x):
    return energy(x)

@rlx.custom_vjp
def reversed_slope(x):
    return x

reversed_slope.defvjp(lambda x: (reversed_slope(x), None), lambda _, g: (-g,))

class Model:
    @rlx.jit
    def predict(self, x):
        return clipped(x) + 1

x = np.float64(3)
calls = [(energy, x), (rlx.grad(energy), x), (energies, x[None]), (rlx.vmap(clipped), x[None])]
calls += [(rlx.grad(reversed_slope), x), (Model().predict, x), (rlx.jit(clipped), -x)]
"""
EXPECTED = [37, 24, 37, 6, -1, 7, 3]
JOBLIB = """
import joblib
print(*map(np.sum, joblib.Parallel(n_jobs=2)(joblib.delayed(f)(x) for f, x in calls)))
"""
SPAWN = """
if __name__ == "__main__":
    import concurrent.futures, multiprocessing, pickle
    assert pickle.loads(pickle.dumps(energy)) is energy
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        print(*(np.sum(pool.submit(*call).result()) for call in calls))
"""
NOTEBOOK = f"""
from IPython import InteractiveShell
shell = InteractiveShell.instance()
for cell in {DEFINITIONS!r}, {JOBLIB!r}:
    shell.run_cell(cell).raise_error()
"""


@pytest.mark.parametrize(
    ("program", "needs"),
    [
        (DEFINITIONS + SPAWN, []),
        (DEFINITIONS + JOBLIB, ["joblib"]),
        (NOTEBOOK, ["joblib", "IPython"]),
    ],
    ids=["spawn", "joblib", "joblib in a notebook"],
)
def test_workers_run_the_functions_of_a_script(program, needs, tmp_path):
    for module in needs:
        pytest.importorskip(module)
    (path := tmp_path / "script.py").write_text(program)
    environment = os.environ | {"RLX_DEVICE": "reference", "IPYTHONDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, path], capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stdout + done.stderr
    assert [*map(float, done.stdout.split())] == EXPECTED


@rlx.jit(device="reference")
def double(x):
    return x * 2


def test_a_modules_function_goes_by_name():
    cloudpickle = pytest.importorskip("cloudpickle")
    assert pickle.loads(cloudpickle.dumps(double)) is copy.deepcopy(double) is double


def test_a_closure_goes_whole_with_its_options():
    cloudpickle, weights = pytest.importorskip("cloudpickle"), np.arange(3.0)
    compiled = rlx.jit(lambda x, n: weights[:n] * x, device="reference", static="n")
    loaded = pickle.loads(cloudpickle.dumps(compiled))
    assert loaded(2.0, 2).tolist() == [0, 2] and loaded._settings == compiled._settings
