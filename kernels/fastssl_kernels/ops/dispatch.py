from types import ModuleType

from torch import Tensor


def get_backend(tensor: Tensor) -> ModuleType:
    """Return the kernel package for the tensor's device. It is imported lazily: CPU builds of torch lack Triton."""
    if tensor.is_cuda:
        from fastssl_kernels import gpu

        return gpu
    from fastssl_kernels import cpu

    return cpu
