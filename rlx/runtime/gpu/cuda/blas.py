"""cuBLAS's matrix products, each captured as a small graph for a larger one to hold."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu

from rlx.errors import DeviceError
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.lower.gpu.schedule import Gemm
from rlx.runtime.gpu.cuda.context import Context, check

#: What NVIDIA advises for Hopper. Without it, a captured call would allocate each time it runs.
WORKSPACE_BYTES = 32 << 20

# From library_types.h and cublas_api.h.
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
_COMPUTE_32F, _COMPUTE_64F, _COMPUTE_32F_FAST_TF32 = 68, 70, 77
_DISALLOW_REDUCED_PRECISION_REDUCTION = 16
_DEFAULT_ALGORITHM = -1


class Blas:
    """Steps run one at a time, so they share one workspace."""

    def __init__(self, context: Context) -> None:
        from cuda import pathfinder

        try:
            self._library = ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cublas").abs_path)
        except pathfinder.DynamicLibNotFoundError as error:
            hint = 'In a checkout of rlx, run `pip install ".[cuda]"`.'
            raise DeviceError("Large matrix products need cuBLAS.", hint=hint) from error
        self._library.cublasGetStatusName.restype = ctypes.c_char_p
        self._stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        self._handle = handle = ctypes.c_void_p()
        workspace = ctypes.c_void_p(int(check(cu.cuMemAlloc(WORKSPACE_BYTES))))
        self._call("cublasCreate_v2", ctypes.byref(handle))
        self._call("cublasSetMathMode", handle, _DISALLOW_REDUCED_PRECISION_REDUCTION)
        # In this order, as setting the stream forgets the workspace.
        self._call("cublasSetStream_v2", handle, ctypes.c_void_p(int(self._stream)))
        self._call("cublasSetWorkspace_v2", handle, workspace, ctypes.c_size_t(WORKSPACE_BYTES))

    def _call(self, name: str, *arguments: Any) -> None:
        if status := getattr(self._library, name)(*arguments):
            reason = self._library.cublasGetStatusName(status).decode()
            raise DeviceError(f"{name} reported {reason}.")

    def capture(self, gemm: Gemm, addresses: Sequence[int]) -> cu.CUgraph:
        """A graph, which the caller destroys, that multiplies the arrays at `addresses`."""
        mode = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
        try:
            check(cu.cuStreamBeginCapture(self._stream, mode))
            self._call("cublasGemmStridedBatchedEx_64", self._handle, *_arguments(gemm, addresses))
        finally:
            ended = cu.cuStreamEndCapture(self._stream)
        return check(ended)


#: The library is loaded when a GPU first needs it.
blas = functools.cache(Blas)


def _arguments(gemm: Gemm, addresses: Sequence[int]) -> list[Any]:
    """cuBLAS makes column-major results. A row-major one is `b.T @ a.T` to it."""
    matrices = list(zip(addresses, gemm.pointers, gemm.strides))
    sizes = [gemm.rows, gemm.columns]
    if gemm.strides[2].row != 1:
        flipped = [(address, dtype, strides.transposed()) for address, dtype, strides in matrices]
        matrices, sizes = [flipped[1], flipped[0], flipped[2]], sizes[::-1]
    a, b, c = (
        [
            ctypes.c_void_p(address + x.start * dtype.itemsize),
            _DATA_TYPES[dtype],
            *map(ctypes.c_int64, (max(x.row, x.column), x.batch)),
        ]
        for address, dtype, x in matrices
    )
    transposes = [int(strides.row != 1) for _, _, strides in matrices[:2]]
    number, compute = ctypes.c_float, _COMPUTE_32F
    if gemm.pointers[0] == FLOAT64:
        number, compute = ctypes.c_double, _COMPUTE_64F  # type: ignore[assignment]
    elif gemm.pointers[0] == FLOAT32 and gemm.precision == "tf32":
        compute = _COMPUTE_32F_FAST_TF32
    one, zero = ctypes.pointer(number(1)), ctypes.pointer(number(0))
    *lengths, batches = map(ctypes.c_int64, (*sizes, gemm.depth, gemm.batches))
    return [*transposes, *lengths, one, *a, *b, zero, *c, batches, compute, _DEFAULT_ALGORITHM]
