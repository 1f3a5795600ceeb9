"""Run every Triton launcher against a driver without a device, and print each kernel's resource usage as JSON."""

import itertools
import json
import re
import subprocess
import sys
import tempfile
import warnings

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from fastssl_kernels import gpu, parameter_layout
from fastssl_kernels.running_stats import RunningStats


class CompileOnlyDriver:
    def get_current_target(self):
        return GPUTarget("cuda", int(sys.argv[1]), 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


kernels = {}
original_run = JITFunction.run


def compile_kernel(self, *args, grid, warmup, **kwargs):
    kernel = original_run(self, *args, grid=grid, warmup=True, **kwargs)
    kernels[kernel.hash] = kernel


warnings.filterwarnings("error", "TRITON_DEFAULT_FP_FUSION is unset")
triton.runtime.driver.set_active(CompileOnlyDriver())
JITFunction.run = compile_kernel

pixels, descriptors = torch.empty(9, dtype=torch.uint8), torch.empty(2, 3, dtype=torch.int64)
params = torch.empty(1, 2, parameter_layout.COLUMN_COUNT)


def compile_render_and_warp(dtype, size, channels, upright_values):
    out, unnormalized = torch.empty(1, 2, size, size, channels, dtype=dtype), torch.empty(2, channels, size, size)
    normalization = torch.empty(2, channels)
    tensors = pixels, descriptors, params, normalization, out, unnormalized
    for is_upright in upright_values:
        gpu.render.render_views(tensors, 1, is_upright, channels == 3)
    gpu.warp.warp_images(unnormalized, torch.empty(2, 3, 3), normalization, out[0].movedim(3, 1))


for dtype, size in [(torch.bfloat16, 32), (torch.bfloat16, 224), (torch.float32, 13), (torch.float16, 96)]:
    compile_render_and_warp(dtype, size, 3, {True, size not in (32, 224)})
for channels, size in ((1, 32), (13, 64), (16, 224)):
    compile_render_and_warp(torch.bfloat16, size, channels, [channels == 1])
for channels in (3, 13):
    gpu.render.limit_brightness(pixels, descriptors, channels, channels == 3, params)
for target_count in (1, 3, 8):
    gpu.ema.update_ema(torch.empty(64), torch.empty(target_count), torch.empty(target_count, 64), None)
gpu.ema.update_ema(torch.empty(64), torch.empty(3), torch.empty(3, 64), torch.empty(4, 64, dtype=torch.bfloat16))
layouts = [(torch.bfloat16, 64), (torch.float16, 64), (torch.float32, 64), (torch.bfloat16, 24)]
for (dtype, channels), has_residual, relu in itertools.product(layouts, (False, True), (False, True)):
    x, weight = torch.empty(2, 64, channels, dtype=dtype), torch.empty(channels)
    affine = gpu.batch_norm.compute_stats(x, 1e-5), weight, weight
    y = gpu.batch_norm.forward(x, x if has_residual else None, affine, relu)
    sums = gpu.batch_norm.compute_grad_sums(x, x, y if has_residual and relu else None, affine, y, relu)
    gpu.batch_norm.backward(x, x, affine, sums, relu)
for in_channels, channels in ((64, 64), (64, 256), (1024, 256)):
    x, weight = torch.empty(2, 64, in_channels, dtype=torch.bfloat16), torch.empty(channels)
    y, sums = x.new_empty(2, 64, channels), gpu.conv1x1_stats.allocate_sums(x, channels)
    gpu.conv1x1_stats.forward(x, x.new_empty(channels, in_channels), y, sums)
    running_stats = RunningStats(weight, weight, torch.tensor(0), 2, 0.1)
    for precomputed_sums in (None, sums):
        affine = gpu.batch_norm.compute_stats(y, 1e-5, precomputed_sums, running_stats), weight, weight
    gpu.batch_norm.compute_stats(y, 1e-5, sums)
    images, argmax = y.new_empty(2, 4, 8, 8, channels), y.byte()
    gpu.batch_norm_relu_pool.forward(images, affine, y, y, argmax)
    gpu.batch_norm_relu_pool.backward(y, argmax, images, affine, sums)
    gpu.max_pool.forward(images[0], images[0], argmax)
    gpu.max_pool.backward(images[0], argmax, images[0])
for matrix in (torch.empty(64, 576), torch.empty(64, 27).T):
    update = torch.empty(matrix.shape, dtype=torch.bfloat16)
    gpu.muon.compute_nesterov_update(matrix, 0.9, torch.empty(matrix.shape), update)
    gpu.muon.apply_muon_update(update, torch.empty(()), matrix)

for kernel in kernels.values():
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        report = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    usage = {key.lower(): int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    print(json.dumps({"kernel": kernel.name, "fp_fusion": kernel.metadata.enable_fp_fusion, **usage}))
