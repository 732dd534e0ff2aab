"""Triton's interpreter, patched to need no torch, to behave as a GPU does and to check memory.

This is the only module that reaches into Triton's internals. The patches are in force only while
a kernel runs.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import triton
import triton.language as tl
from triton.language.extra import cuda, libdevice
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, ReduceOps, ScanOps, TensorHandle

from rlx import cache
from rlx.errors import DeviceError
from rlx.ir import ops
from rlx.ir.types import BFLOAT16
from rlx.kernels.binary import LANGUAGE_LOCK, define, pointer_type
from rlx.lower.gpu.libraries.routines import ROUTINES
from rlx.lower.gpu.schedule import Gemm, Kernel, Routine
from rlx.lower.nests.scalars import wide

#: The byte that stands for undefined contents: NaN in every float type, and -1 in the integers.
POISON = 0xFF
#: A kernel's pointer is the number of its slot above this many bits of offset. So a stray access
#: is caught even if it would land in a neighbouring slot.
OFFSET_BITS = 48
#: How many kernels stay ready to interpret.
CACHED_KERNELS = 1024

#: An object, the name of an attribute, and its replacement.
Patch = tuple[Any, str, Any]

_builder = interpreter.interpreter_builder
_semantic = interpreter.interpreter_semantic


class Region(NamedTuple):
    """The memory behind one of a kernel's pointers."""

    address: int
    nbytes: int
    writable: bool


def interpret(kernel: Kernel | Gemm | Routine, grid: int, regions: Sequence[Region]) -> None:
    """Run `grid` programs of a kernel."""
    if isinstance(kernel, Gemm):
        return _multiply(kernel, regions)
    if isinstance(kernel, Routine):
        return _call(kernel, regions)
    with LANGUAGE_LOCK, np.errstate(all="ignore"):
        function, pointers = _prepare(kernel)
        scope = interpreter._LangPatchScope()
        try:
            for patch in (*_patches(), *_memory_patches(kernel, regions)):
                scope.set_attr(*patch)
            _builder.set_grid_dim(grid, 1, 1)
            # A GPU promises no order. This one upsets a program that relies on either neighbour.
            for program in (*range(0, grid, 2), *range(1, grid, 2)):
                _builder.set_grid_idx(program, 0, 0)
                function(*pointers)
        finally:
            scope.restore()


def _memory(region: Region) -> memoryview:
    return memoryview((ctypes.c_byte * region.nbytes).from_address(region.address))


def _call(routine: Routine, regions: Sequence[Region]) -> None:
    """Stand in for a library. What the routine may write starts as undefined."""
    types, count = routine.operands + routine.results, len(routine.operands)
    arrays = [np.ndarray(x.shape, x.dtype, _memory(region)) for x, region in zip(types, regions)]
    operands = [x.copy() for x in arrays[:count]]
    for region in regions[count:]:
        assert region.writable
        ctypes.memset(region.address, POISON, region.nbytes)
    with np.errstate(all="ignore"):
        results = ROUTINES[routine.name].reference(*operands, **dict(routine.settings))
        for array, x in zip(arrays[count:], results if isinstance(results, tuple) else [results]):
            array[...] = x


def _multiply(gemm: Gemm, regions: Sequence[Region]) -> None:
    """Stand in for cuBLAS. NumPy refuses strides that leave a region."""
    a, b, c = (
        np.ndarray(
            (gemm.batches, *shape),
            dtype,
            _memory(region),
            start * dtype.itemsize,
            [step * dtype.itemsize for step in steps],
        )
        for shape, dtype, region, (start, *steps) in zip(
            gemm.shapes, gemm.pointers, regions, gemm.strides, strict=True
        )
    )
    assert regions[2].writable
    with np.errstate(all="ignore"):
        c[...] = a.astype(wide(a.dtype)) @ b.astype(wide(b.dtype))


@functools.lru_cache(CACHED_KERNELS)
def _prepare(kernel: Kernel) -> tuple[Callable[..., None], list[tl.tensor]]:
    pointers = []
    for number, dtype in enumerate(kernel.pointers, 1):
        type = tl.str_to_ty(pointer_type(dtype), None)
        address = np.array([number << OFFSET_BITS], np.uint64)
        pointers.append(tl.tensor(TensorHandle(address, type), type))
    return _rewritten(define(kernel.source, kernel.name, range=_range).fn), pointers


@functools.lru_cache(CACHED_KERNELS)
def _rewritten(function: Callable[..., Any]) -> Callable[..., Any]:
    return interpreter.FunctionRewriter(function).rewrite_ast()


cache.on_clear(_prepare.cache_clear)
cache.on_clear(_rewritten.cache_clear)


@functools.cache
def _patches() -> list[Patch]:
    return [
        *_stock_patches(),
        *_language_patches(),
        *_bfloat16_patches(),
        *_libdevice_patches(),
        (ReduceOps, "generic_reduce", _reduce),
        (ScanOps, "generic_scan", _scan),
        (ReduceOps, "to_tensor", _wrap_around),
    ]


def _stock_patches() -> list[Patch]:
    """The interpreter's own patches. Finding them takes far longer than applying them."""
    scope = interpreter._patch_lang(types.SimpleNamespace(__globals__={"a": tl, "b": tl.core}))
    patches = [(owner, name, vars(owner)[name]) for owner, name, _ in scope._changes]
    scope.restore()
    return patches


# The language


def _language_patches() -> Iterator[Patch]:
    def call(function: triton.JITFunction, *args: Any, **kwargs: Any) -> Any:
        return _rewritten(function.fn)(*args, **kwargs)

    yield triton.JITFunction, "__call__", call
    for name, member in vars(tl.tensor).items():
        if isinstance(member, triton.JITFunction):
            yield tl.tensor, name, _rewritten(member.fn)
    yield tl.tensor, "__index__", lambda x: int(x.handle.data.item())
    yield tl, "range", _range
    yield _builder, "options", dataclasses.replace(_builder.options, sanitize_overflow=False)
    yield _builder, "create_fma", _fma
    # On a GPU these drop NaNs.
    yield _builder, "create_maxnumf", lambda a, b: _builder.binary_op(a, b, np.fmax)
    yield _builder, "create_minnumf", lambda a, b: _builder.binary_op(a, b, np.fmin)
    # Launches never overlap here.
    yield cuda, "gdc_wait", lambda: None
    yield cuda, "gdc_launch_dependents", lambda: None


def _fma(*operands: TensorHandle) -> TensorHandle:
    """Older interpreters round the product."""
    return TensorHandle(_fused(*(x.data for x in operands)), operands[2].dtype.scalar)


def _fused(a: np.ndarray, b: np.ndarray, c: np.ndarray) -> np.ndarray:
    """A product of float64s is too long even for a long double, but those of their halves fit."""
    rough = a.astype(np.longdouble) * b + c
    if c.dtype != np.float64:
        return rough.astype(c.dtype)
    x, y = ((z.view(np.int64) >> 21 << 21).view(c.dtype).astype(np.longdouble) for z in (a, b))
    rest = x * (b - y) + (a - x) * b.astype(np.longdouble)
    return np.where(np.isfinite(rough) & (rest != 0), x * y + c + rest, rough).astype(c.dtype)


def _range(*bounds: Any, **hints: Any) -> Iterator[tl.tensor]:
    """A loop's index is a tensor, as it is when compiled, and not a Python int."""
    dtypes = [_semantic.to_tensor(bound).dtype for bound in bounds]
    dtype = functools.reduce(_semantic.integer_promote_impl, dtypes, tl.int32)
    for index in range(*bounds):
        yield tl.full((), index, dtype)


def _tensor(data: np.ndarray, dtype: tl.dtype) -> tl.tensor:
    """A block, or a scalar if `data` has no axes."""
    type = tl.block_type(dtype, list(data.shape)) if data.ndim else dtype
    return tl.tensor(TensorHandle(np.ascontiguousarray(data), dtype), type)


# Memory


def _memory_patches(kernel: Kernel, regions: Sequence[Region]) -> Iterator[Patch]:
    nowhere = Region(0, 0, False)
    starts, sizes, writable = np.array([nowhere, *regions, nowhere], np.uint64).T

    def locate(pointers: TensorHandle, mask: TensorHandle | None, *, write: bool) -> TensorHandle:
        numbers = np.minimum(pointers.data >> OFFSET_BITS, len(regions) + 1)
        offsets = pointers.data & ((1 << OFFSET_BITS) - 1)
        width = max(pointers.get_element_ty().primitive_bitwidth // 8, 1)
        stray = offsets + width > (sizes * writable if write else sizes)[numbers]
        if mask is not None:  # Triton 3.6 gives a bare array for a tensor map's.
            stray = stray & np.asarray(mask.data, bool)
        if stray.any():
            first = int(np.broadcast_to(pointers.data, stray.shape)[stray][0])
            number = round(first / (1 << OFFSET_BITS))
            raise DeviceError(
                f"Program {_builder.grid_idx[0]} of the kernel {kernel.name} may not "
                f"{'write' if write else 'read'} element "
                f"{(first - (number << OFFSET_BITS)) // width} of its pointer {number - 1}."
                f"\n{kernel.source}"
            )
        return TensorHandle(starts[numbers] + offsets, pointers.dtype)

    def load(pointers: Any, mask: Any, other: Any, *args: Any, **kwargs: Any) -> TensorHandle:
        # Triton tests the truth of `other`, so a single zero arrives here as None too.
        if other is None and pointers.data.size > 1:
            dtype = interpreter._get_np_dtype(pointers.get_element_ty())
            undefined = np.full(dtype.itemsize, POISON, np.uint8).view(dtype)
            other = TensorHandle(np.full(pointers.data.shape, undefined), pointers.get_element_ty())
        pointers = locate(pointers, mask, write=False)
        return stock.create_masked_load(_builder, pointers, mask, other, *args, **kwargs)

    def store(pointers: Any, value: Any, mask: Any, *args: Any) -> None:
        stock.create_masked_store(_builder, locate(pointers, mask, write=True), value, mask, *args)

    def update(how: Any, pointers: Any, value: Any, mask: Any, *args: Any) -> TensorHandle:
        pointers = locate(pointers, mask, write=True)
        return stock.create_atomic_rmw(_builder, how, pointers, value, mask, *args)

    def swap(pointers: Any, *args: Any) -> TensorHandle:
        return stock.create_atomic_cas(_builder, locate(pointers, None, write=True), *args)

    stock = InterpreterBuilder
    yield _builder, "create_masked_load", load
    yield _builder, "create_masked_store", store
    yield _builder, "create_atomic_rmw", update
    yield _builder, "create_atomic_cas", swap


# bfloat16, which the interpreter holds as uint16 and would compute with as such


def _is_bfloat16(x: TensorHandle) -> bool:
    # The result of a comparison is labelled with the type of its operands.
    return x.dtype.scalar == tl.bfloat16 and x.data.dtype == np.uint16


def _widen(x: TensorHandle) -> TensorHandle:
    if not _is_bfloat16(x):
        return x
    return TensorHandle(x.data.view(BFLOAT16).astype(np.float32), tl.float32)


def _cast(x: TensorHandle, type: tl.dtype) -> TensorHandle:
    if type.scalar == tl.bfloat16:
        return TensorHandle(_widen(x).data.astype(BFLOAT16).view(np.uint16), tl.bfloat16)
    return InterpreterBuilder.cast_impl(_builder, _widen(x), type)


def _bfloat16_patches() -> Iterator[Patch]:
    def binary(a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        result = InterpreterBuilder.binary_op(_builder, _widen(a), _widen(b), op)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _cast(result, tl.bfloat16) if _is_bfloat16(a) else result

    def negate(x: TensorHandle) -> TensorHandle:
        return _cast(_builder.unary_op(_widen(x), np.negative), x.dtype)

    def dot(a: TensorHandle, b: TensorHandle, *args: Any) -> TensorHandle:
        return InterpreterBuilder.create_dot(_builder, _widen(a), _widen(b), *args)

    yield _builder, "cast_impl", _cast
    yield _builder, "create_fp_to_fp", lambda x, type, rounding: _cast(x, type)
    yield _builder, "get_bf16", lambda value: _cast(_builder.get_fp32(value), tl.bfloat16)
    yield _builder, "binary_op", binary
    yield _builder, "create_fneg", negate
    yield _builder, "create_dot", dot


# libdevice

_SAME_NAME = """abs floor ceil trunc rint sqrt cbrt exp exp2 expm1 log log2 log10 log1p sin cos tan
sinh cosh tanh asin acos atan atan2 asinh acosh atanh hypot pow fmod copysign nextafter isnan isinf
signbit"""
_LIBDEVICE: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _SAME_NAME.split()},
    **{op.name: op.reference for op in (ops.erf, ops.erfc, ops.lgamma)},
    **{"add_rn": np.add, "sub_rn": np.subtract, "mul_rn": np.multiply, "div_rn": np.divide},
    **{"sqrt_rn": np.sqrt, "rcp_rn": np.reciprocal, "nearbyint": np.rint},
    **{"fast_expf": np.exp, "fast_logf": np.log, "fast_dividef": np.divide},
    **{"finitef": np.isfinite, "isfinited": np.isfinite},
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "fma": _fused,
}


def _stand_in(name: str, *operands: Any) -> tl.tensor:
    tensors = [_semantic.to_tensor(x) for x in operands]
    dtype = tensors[0].dtype
    if dtype not in (tl.float32, tl.float64) or any(x.dtype != dtype for x in tensors):
        raise TypeError(f"libdevice has no {name}({', '.join(str(x.dtype) for x in tensors)})")
    # NumPy takes short cuts for a scalar operand, such as `sqrt` for a power of 0.5.
    arrays = np.broadcast_arrays(*(x.handle.data for x in tensors))
    result = _LIBDEVICE[name](*map(np.array, arrays))
    if not any(x.type.is_block() for x in tensors):
        result = result.reshape(())
    if result.dtype == bool:
        return _tensor(result, tl.int1)
    return _tensor(result.astype(tensors[0].handle.data.dtype), dtype)


def _libdevice_patches() -> Iterator[Patch]:
    for module in (libdevice, cuda.libdevice):
        for name in _LIBDEVICE:
            yield module, name, functools.partial(_stand_in, name)


# Reductions and scans with a function of the kernel's own, a block at a time


def _wrap_around(self: ReduceOps, data: Any, dtype: tl.dtype) -> tl.tensor:
    """NumPy sums integers in 64 bits."""
    return _tensor(np.asarray(data).astype(interpreter._get_np_dtype(dtype)), dtype)


def _combine(
    how: Any, like: Sequence[tl.tensor], left: Sequence[np.ndarray], right: Sequence[np.ndarray]
) -> list[np.ndarray]:
    results = how(
        *(_tensor(data, x.dtype) for side in (left, right) for data, x in zip(side, like))
    )
    results = [results] if isinstance(results, tl.tensor) else results
    return [np.broadcast_to(x.handle.data, left[0].shape) for x in results]


def _reduce(self: ReduceOps, tensors: Sequence[tl.tensor]) -> list[tl.tensor]:
    arrays = [x.handle.data for x in tensors]
    for axis in range(arrays[0].ndim) if self.axis is None else [self.axis]:
        while arrays[0].shape[axis] > 1:
            left, right = zip(*(np.split(x, 2, axis) for x in arrays))
            arrays = _combine(self.combine_fn, tensors, left, right)
    if not self.keep_dims:
        arrays = [x.squeeze(self.axis) for x in arrays]
    return [_tensor(data, x.dtype) for data, x in zip(arrays, tensors)]


def _scan(self: ScanOps, tensors: Sequence[tl.tensor]) -> list[tl.tensor]:
    arrays = [x.handle.data for x in tensors]
    positions = np.indices(arrays[0].shape, sparse=True)[self.axis]
    for level in range(positions.size.bit_length() - 1):
        earlier = [np.roll(x, 1 << level, self.axis) for x in arrays]
        combined = _combine(self.combine_fn, tensors, earlier, arrays)
        arrays = [np.where(positions >> level, new, old) for new, old in zip(combined, arrays)]
    return [_tensor(data, x.dtype) for data, x in zip(arrays, tensors)]
