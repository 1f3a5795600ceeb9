"""Numba decorators and element access. Numba has no bfloat16, so such tensors are viewed as uint16 arrays."""

import inspect
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import torch
from numba import extending
from numba.extending import overload
from torch import Tensor

f32 = np.float32
u64 = np.uint64  # an unsigned index skips Numba's check for negative indices
ZERO, ONE = f32(0), f32(1)

# With OpenMP, Numba shares torch's threads. Another thread pool would compete with them for the cores.
numba.config.THREADING_LAYER_PRIORITY = ["omp", "tbb", "workqueue"]  # type: ignore[attr-defined]

# Reassociation lets reductions vectorise. NaN and infinity are preserved, so divergence remains detectable.
_FASTMATH = {"reassoc", "contract", "nsz", "arcp"}
_OPTIONS = {"no_cfunc_wrapper": True, "nogil": True, "error_model": "numpy", "fastmath": _FASTMATH}
# Parallelising array expressions as well as prange loops would triple the compile time.
_PRANGE_ONLY = dict.fromkeys(("comprehension", "reduction", "inplace_binop", "setitem", "numpy", "stencil"), False)
_njit: Any = numba.njit  # its stubs lack these options
intrinsic: Any = extending.intrinsic  # its stubs count the first argument, which Numba supplies
compile_serial = _njit(no_cpython_wrapper=True, **_OPTIONS)  # the result is callable from compiled code only


def compile_parallel(function: Callable[..., None]) -> Callable[..., None]:
    """Compile a prange loop that runs on torch's thread count, or on one thread with `single_thread=True`.

    Tensor arguments are passed as arrays, and a last parameter named `thread_count` is supplied. Numba's cache checks
    only the modification time of the loop's own file: touch that file after changing a function that the loop calls.
    """
    compiled = _njit(parallel=dict(_PRANGE_ONLY), cache=True, **_OPTIONS)(function)
    takes_thread_count = "thread_count" in inspect.signature(function).parameters

    def launch_kernel(*arguments: Any, single_thread: bool = False) -> None:
        torch_thread_count = torch.get_num_threads()
        thread_count = 1 if single_thread else min(torch_thread_count, numba.config.NUMBA_NUM_THREADS)  # type: ignore[attr-defined]
        numba.set_num_threads(thread_count)
        values = [as_array(value) if isinstance(value, Tensor) else value for value in arguments]
        compiled(*values, *[thread_count] * takes_thread_count)
        # Starting Numba's pool resets the OpenMP thread count, which torch shares.
        if torch.get_num_threads() != torch_thread_count:
            torch.set_num_threads(torch_thread_count)

    return launch_kernel


def as_array(tensor: Tensor) -> np.ndarray:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).detach().numpy()


def load_float(array: np.ndarray, index: Any) -> f32:
    """Return `array[index]` as float32. Callable from compiled code only."""
    raise NotImplementedError


def store_float(array: np.ndarray, index: Any, value: Any) -> None:
    """Set `array[index]` to `value`, rounded to nearest even. Callable from compiled code only."""
    raise NotImplementedError


@overload(load_float)
def _select_load(array, index):  # type: ignore[no-untyped-def]  # Numba requires the implementations' exact signature
    if array.dtype == numba.uint16:
        return lambda array, index: np.uint32(np.uint32(array[index]) << np.uint32(16)).view(np.float32)
    return lambda array, index: np.float32(array[index])


@overload(store_float)
def _select_store(array, index, value):  # type: ignore[no-untyped-def]
    def store_bfloat16(array, index, value):  # type: ignore[no-untyped-def]
        bits = np.float32(value).view(np.uint32)
        array[index] = np.uint32(bits + np.uint32(0x7FFF) + ((bits >> np.uint32(16)) & np.uint32(1))) >> np.uint32(16)

    def store_native(array, index, value):  # type: ignore[no-untyped-def]
        array[index] = value

    return store_bfloat16 if array.dtype == numba.uint16 else store_native
