"""A counter-based random number generator: each value is a pure function of seed, step, sample, stream and counter."""

import numpy as np

from fastssl_kernels.cpu.jit import compile_serial, u64

MIN_PARALLEL_IMAGE_COUNT = 1024  # for fewer images, waking the threads costs more than it saves
# View i uses stream i for its augmentation, WARP_STREAM - i for its warp, and MIX_STREAM + i for mixing.
WARP_STREAM, MIX_STREAM = -1, 1 << 20


@compile_serial
def _mix_bits(key: u64, counter: int) -> u64:
    """Return output number `counter` of SplitMix64 with the state `key`."""
    bits = key + (u64(counter) + u64(1)) * u64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> u64(30))) * u64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> u64(27))) * u64(0x94D049BB133111EB)
    return bits ^ (bits >> u64(31))


@compile_serial
def derive_key(seed: int, step: int, sample_index: int, stream: int) -> u64:
    return _mix_bits(_mix_bits(_mix_bits(_mix_bits(u64(0), seed), step), sample_index), stream)


@compile_serial
def sample_uniform(key: u64, counter: int, low: float, high: float) -> float:
    return low + (high - low) * (np.int64(_mix_bits(key, counter) >> u64(11)) * 2.0**-53)


@compile_serial
def sample_bernoulli(key: u64, counter: int, probability: float) -> bool:
    return sample_uniform(key, counter, 0.0, 1.0) < probability
