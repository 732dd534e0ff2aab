"""cuDNN's convolutions."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from ctypes import Array, byref, c_char_p, c_double, c_float, c_int, c_size_t, c_void_p

from rlx.errors import DeviceError
from rlx.ir.types import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from rlx.lower.gpu.schedule import Routine
from rlx.runtime.gpu.cuda.context import Context
from rlx.runtime.gpu.cuda.library import Library, Plan, workspace

# From cudnn_graph.h and cudnn_cnn.h.
_DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 9}
_CROSS_CORRELATION, _TENSOR_OP_MATH, _FMA_MATH = 1, 1, 3
_FUNCTIONS = {"response": "Forward", "image": "BackwardData", "filter": "BackwardFilter"}
#: The two algorithms that are plain sums of products. Those through Fourier's and Winograd's
#: transforms round worse, and would spread a NaN to windows that do not hold it.
_ALGORITHMS = 1, 0


class _Cudnn(Library):
    def __init__(self, context: Context) -> None:
        super().__init__(context, "cuDNN", "Large convolutions")
        self.functions.cudnnGetErrorString.restype = c_char_p
        self.handle = self.made("cudnnCreate")
        self.call("cudnnSetStream", self.handle, self.stream)

    def reason(self, status: int) -> str:
        return self.functions.cudnnGetErrorString(status).decode()


_cudnn = functools.cache(_Cudnn)


def _integers(values: Sequence[int]) -> Array[c_int]:
    return (c_int * len(values))(*values)


class Convolution(Plan):
    def __init__(self, context: Context, routine: Routine) -> None:
        super().__init__(context, routine)
        self._library = library = _cudnn(context)
        self._dtype, settings = routine.results[0].dtype, self.settings
        self._name = _FUNCTIONS[settings["wanted"]]
        arrays = dict(zip(("image", "filter", "response"), self._describe_arrays()))
        self._result = arrays.pop(settings["wanted"])
        self._operands, self._form = list(arrays.values()), self._describe_form()
        query = getattr(library.functions, f"cudnnGetConvolution{self._name}WorkspaceSize")
        arguments, needed = (library.handle, *self._operands, self._form, self._result), c_size_t()
        # Without tensor cores, the second is three times as fast for gradients. It uses atomics.
        is_plain_gradient = settings["wanted"] != "response" and not settings["channels_last"]
        algorithms = _ALGORITHMS[::-1] if is_plain_gradient else _ALGORITHMS
        fitting = (x for x in algorithms if not query(*arguments, x, byref(needed)))
        if (algorithm := next(fitting, None)) is None:
            raise DeviceError(
                f"cuDNN cannot compute this convolution:\n{routine.source}",
                hint="With RLX_DETERMINISTIC=1, rlx generates kernels for it.",
            )
        self._algorithm, self._needed = algorithm, needed
        self._workspace = workspace(context, needed.value)

    def _descriptor(self, kind: str) -> c_void_p:
        library, made = self._library, self._library.made(f"cudnnCreate{kind}Descriptor")
        self.context.when_dropped(self, lambda: library.call(f"cudnnDestroy{kind}Descriptor", made))
        return made

    def _describe_arrays(self) -> list[c_void_p]:
        type, order = _DATA_TYPES[self._dtype], int(self.settings["channels_last"])
        image = "Tensor", "cudnnSetTensorNdDescriptorEx", (order, type)
        filter = "Filter", "cudnnSetFilterNdDescriptor", (type, order)
        made = []
        for (kind, fill, layout), shape in zip((image, filter, image), self.settings["shapes"]):
            made.append(self._descriptor(kind))
            self._library.call(fill, made[-1], *layout, len(shape), _integers(shape))
        return made

    def _describe_form(self) -> c_void_p:
        form, call, settings = self._descriptor("Convolution"), self._library.call, self.settings
        rank = len(settings["strides"])
        moves = map(_integers, (settings[name] for name in ("margins", "strides", "dilations")))
        sums = _DATA_TYPES[FLOAT64 if self._dtype == FLOAT64 else FLOAT32]
        call("cudnnSetConvolutionNdDescriptor", form, rank, *moves, _CROSS_CORRELATION, sums)
        call("cudnnSetConvolutionGroupCount", form, settings["groups"])
        # The channels come last just where tensor cores are wanted, which round float32 to tf32.
        math = _TENSOR_OP_MATH if settings["channels_last"] else _FMA_MATH
        call("cudnnSetConvolutionMathType", form, math)
        return form

    def queue(self, *addresses: int) -> None:
        number = c_double if self._dtype == FLOAT64 else c_float
        (a, b, result), (first, second) = map(c_void_p, addresses), self._operands
        self._library.call(
            f"cudnnConvolution{self._name}",
            *(self._library.handle, byref(number(1)), first, a, second, b, self._form),
            *(self._algorithm, c_void_p(self._workspace.address), self._needed),
            *(byref(number(0)), self._result, result),
        )
