"""NVIDIA GPUs, through the CUDA driver API."""

from rlx.runtime.gpu.cuda.driver import CudaDriver

__all__ = ["CudaDriver"]
