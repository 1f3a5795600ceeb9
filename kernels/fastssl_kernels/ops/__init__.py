"""The kernels as torch operators, so that torch.compile, CUDA graphs and the meta device support them.

Each module holds its operators' signatures, fake implementations and autograd formulas. The kernels are in the
modules of the same name in `cpu` and `gpu`. Import the layers (batch norm, convolution, pooling) from their modules.
"""

from .ema import update_ema as update_ema
from .muon import apply_muon_update as apply_muon_update
from .muon import compute_nesterov_update as compute_nesterov_update
from .render import allocate_unnormalized as allocate_unnormalized
from .render import limit_brightness as limit_brightness
from .render import limit_brightness_eagerly as limit_brightness_eagerly
from .render import render_views as render_views
from .render import render_views_eagerly as render_views_eagerly
from .warp import warp_images as warp_images
from .warp import warp_images_eagerly as warp_images_eagerly
