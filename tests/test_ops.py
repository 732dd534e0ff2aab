"""Every op on every device, against the reference."""

import jax
import pytest
from ir.samples import PRINTED, SAMPLES

from rlx.lower.xla import to_jax
from rlx.runtime.registry import get_device, is_available


def run(sample, device):
    PRINTED.clear()
    results = get_device(device).compile(sample.graph, {}).run(sample.arguments, resident=False)
    return results, list(PRINTED)


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("device", ["cpu", "emulator", "cuda"])
def test_matches_the_reference(device, name):
    if not is_available(device):
        pytest.skip(f"no {device} device")
    sample = SAMPLES[name]
    results, printed = run(sample, device)
    sample.check(results)
    assert printed == run(sample, "reference")[1]


def one_dtype_each():
    """A TPU has no float64, and lowering differs little between the dtypes that it has."""
    chosen = {}
    for name in sorted(SAMPLES, key=lambda name: name.endswith(("f32", "c64"))):
        chosen[name.partition("-")[0]] = name
    # jax exports no host callbacks, and has no general eigensolver for TPUs.
    return [name for family, name in chosen.items() if family not in ("prints", "eigenvectors")]


@pytest.mark.parametrize("name", one_dtype_each())
def test_lowers_for_tpu(name):
    sample = SAMPLES[name]
    with jax.enable_x64(True):
        function = jax.jit(to_jax(sample.graph))
        exported = jax.export.export(function, platforms=["tpu"])(*sample.arguments)
    assert [(x.dtype, x.shape) for x in exported.out_avals] == list(sample.graph.output_types)
