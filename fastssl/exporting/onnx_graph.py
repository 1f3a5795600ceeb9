"""Wraps a network's ONNX graph in fastssl's preprocessing, so that it maps raw pixels of any size to probabilities.

The number of windows depends on the input's shape, which torch's exporter cannot trace. So the wrapper is written in
ONNX's text syntax, with a `Network` node in place of the network. Its constants are initializers.
"""

from typing import Any

import numpy as np
import onnx
import onnx.compose
import onnx.numpy_helper
import onnx.parser

from fastssl.inference.predictors.loading import SavedModel
from fastssl.inference.predictors.sliding_windows import compute_max_stride
from fastssl.inference.preprocessing import Resizing
from fastssl_pipelines.views.parameters import MAX_WINDOWS

OPSET_VERSION = 18  # the first whose Resize antialiases
NETWORK_PREFIX = "network/"
ACTIVATIONS = {"classification": "Softmax", "multi_label": "Sigmoid"}

_SELECT_BANDS = "selected = Gather<axis = 3>(images, band_indices)"
# In decoding, greyscale is equivalent to three equal bands.
_SELECT_COLOR_BANDS = """
channel_count = Shape<start = 3>(images)
is_gray = Equal(channel_count, one)
channel_indices = Where(is_gray, zero, band_indices)
selected = Gather<axis = 3>(images, channel_indices)
"""
_EXPAND_GRAY = "selected = Expand(images, rgb_shape)"
# As `IntensityRange.to_uint8`.
_SCALE_INTENSITY = """
shifted = Sub(selected, black)
scaled = Mul(shifted, intensity_scale)
is_no_data = IsNaN(scaled)
filled = Where(is_no_data, min_intensity, scaled)
clipped = Clip(filled, min_intensity, max_intensity)
pixels = Round(clipped)
"""
# Each of the next two maps float_planes [N, C, H, W] to a window.
_RESIZE = """
window_shape = Concat<axis = 0>(leading_dims, input_size)
window = Resize<mode = "linear", antialias = 1, exclude_outside = 1>(float_planes, , , window_shape)
"""
# As `EvalTransform._resize_windows`, which rounds to uint8 after each axis, and crops only a square image.
_RESIZE_LIKE_TIMM = """
is_square = Equal(longer_edge, shorter_edge)
resized_edge = Where(is_square, square_edge, input_edge)
crop_padding = Where(is_square, square_padding, zero)
row_dims = Shape<end = 3>(planes)
row_shape = Concat<axis = 0>(row_dims, resized_edge)
rows = Resize<mode = "{mode}", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1>(float_planes, , , row_shape)
clipped_rows = Clip(rows, min_intensity, max_intensity)
rounded_rows = Round(clipped_rows)
window_shape = Concat<axis = 0>(leading_dims, resized_edge, resized_edge)
resized = Resize<mode = "{mode}", cubic_coeff_a = -0.5, antialias = 1, exclude_outside = 1>(
    rounded_rows, , , window_shape
)
clipped_window = Clip(resized, min_intensity, max_intensity)
rounded_window = Round(clipped_window)
window = Pad(rounded_window, crop_padding)
"""
# As `EvalTransform`, for {pixels} [N, H, W, C]. The rows of `logits` are ordered by window, then by image.
_COMPUTE_LOGITS = """
shape = Shape<start = 1, end = 3>({pixels})
longer_edge = ReduceMax(shape)
shorter_edge = ReduceMin(shape)
aspect_ratio = Div(longer_edge, shorter_edge)
window_count = Min(aspect_ratio, max_windows)
is_longer_edge = Equal(shape, longer_edge)
grid_shape = Where(is_longer_edge, window_count, one)
trip_count = Squeeze(window_count)
windows = Loop<body = resize_window(int64 index, bool condition) => (bool next_condition, float[?, ?, ?, ?] window) {{
    next_condition = Identity(condition)
    grid_position = Mod(index, grid_shape)
    start_product = Mul(shape, grid_position)
    stop_product = Add(start_product, shape)
    starts = Div(start_product, grid_shape)
    stops = Div(stop_product, grid_shape)
    crop = Slice({pixels}, starts, stops, pixel_axes)
    planes = Transpose<perm = [0, 3, 1, 2]>(crop)
    float_planes = Cast<to = 1>(planes)
    leading_dims = Shape<end = 2>(planes)
    {resize}
}}>(trip_count, true_condition)
window_batch = Reshape(windows, window_batch_shape)
centered = Sub(window_batch, mean)
normalized = Div(centered, std)
{network_outputs} = Network(normalized)
"""
_CLASSIFY = """
logits_shape = Concat<axis = 0>(window_count, output_shape)
window_logits = Reshape(logits, logits_shape)
mean_logits = ReduceMean<keepdims = 0>(window_logits, zero)
probabilities = {activation}(mean_logits)
"""
# As `OutlierDetector.compute_scores`.
_SCORE_OUTLIERS = """
features_shape = Concat<axis = 0>(window_count, feature_shape)
window_features = Reshape(features, features_shape)
mean_features = ReduceMean<keepdims = 0>(window_features, zero)
queries = LpNormalization<axis = 1>(mean_features)
float_codes = Cast<to = 1>(codes)
bank = LpNormalization<axis = 1>(float_codes)
similarities = Gemm<transB = 1>(queries, bank)
nearest_similarities, nearest_indices = TopK(similarities, neighbor_count)
mean_similarity = ReduceMean<keepdims = 0>(nearest_similarities, one)
distance = Sub(max_similarity, mean_similarity)
outlier_score = Div(distance, outlier_threshold)
"""
_SEGMENT = """
logits_shape = Concat<axis = 0>(grid_shape, output_shape, input_size)
grid_logits = Reshape(logits, logits_shape)
adjacent_logits = Transpose<perm = [2, 3, 0, 4, 1, 5]>(grid_logits)
joined_size = Mul(grid_shape, input_size)
joined_shape = Concat<axis = 0>(output_shape, joined_size)
joined_logits = Reshape(adjacent_logits, joined_shape)
joined_dims = Shape<end = 2>(joined_logits)
image_logits_shape = Concat<axis = 0>(joined_dims, shape)
image_logits = Resize<mode = "linear">(joined_logits, , , image_logits_shape)
{output} = Softmax<axis = 1>(image_logits)
"""
# As `iter_blended_strips`, along one axis. {body} maps {name}_pixels to {name}_scores, whose sum is {output}.
_BLEND_WINDOWS = """
{name}_length = Shape<start = {axis}, end = {next_axis}>({pixels})
{name}_size = Min({name}_length, tile_size)
{name}_extent = Sub({name}_length, {name}_size)
{name}_rounded_extent = Add({name}_extent, max_stride_remainder)
{name}_step_count = Div({name}_rounded_extent, max_stride)
{name}_divisor = Max({name}_step_count, one)
{name}_count = Add({name}_step_count, one)
{name}_trip_count = Squeeze({name}_count)
{name}_rising = Slice(edge_distances, zero, {name}_size)
{name}_falling = Sub({name}_size, {name}_rising)
{name}_next = Add({name}_rising, one)
{name}_distances = Min({name}_next, {name}_falling)
{name}_float_distances = Cast<to = 1>({name}_distances)
{name}_weights = Reshape({name}_float_distances, {name}_weights_shape)
{name}_batch_size = Shape<end = 1>({pixels})
{name}_spatial_shape = Shape<start = 1, end = 3>({pixels})
{name}_total_shape = Concat<axis = 0>({name}_batch_size, class_count, {name}_spatial_shape)
{name}_zeros = ConstantOfShape({name}_total_shape)
{output} = Loop<body = blend_{name}s(int64 {name}_index, bool {name}_condition, float[?, ?, ?, ?] {name}_total)
        => (bool {name}_next_condition, float[?, ?, ?, ?] {name}_next_total) {{
    {name}_next_condition = Identity({name}_condition)
    {name}_product = Mul({name}_extent, {name}_index)
    {name}_start = Div({name}_product, {name}_divisor)
    {name}_stop = Add({name}_start, {name}_size)
    {name}_pixels = Slice({pixels}, {name}_start, {name}_stop, {name}_pixel_axis)
    {body}
    {name}_weighted = Mul({name}_scores, {name}_weights)
    {name}_margin = Sub({name}_length, {name}_stop)
    {name}_padding = Concat<axis = 0>({name}_start, {name}_margin)
    {name}_padded = Pad({name}_weighted, {name}_padding, , {name}_score_axis)
    {name}_next_total = Add({name}_total, {name}_padded)
}}>({name}_trip_count, true_condition, {name}_zeros)
"""
_NORMALIZE_SCORES = """
score_sums = ReduceSum(scores, one)
probabilities = Div(scores, score_sums)
"""
_COMPUTE_MASK = """
class_indices = ArgMax<axis = 1, keepdims = 0>(probabilities)
mask = Cast<to = 2>(class_indices)
"""


def _generate_input_nodes(model: SavedModel) -> tuple[str, str]:
    """Return the channel dimension of `images`, and the nodes that select and scale its bands into `pixels`."""
    options, intensity_range = model.metadata.input_spec
    scaling = _SCALE_INTENSITY if intensity_range else "\npixels = Identity(selected)"
    if options.bands:
        return "channels", (_SELECT_COLOR_BANDS if max(map(int, options.bands)) <= 3 else _SELECT_BANDS) + scaling
    if model.encoder.is_color:
        return "channels", _EXPAND_GRAY + scaling
    return str(len(model.metadata.mean)), "selected = Identity(images)" + scaling


def _generate_task_nodes(model: SavedModel) -> str:
    """Return the nodes from `pixels` to the outputs."""
    task, fields = model.task, {"resize": _RESIZE, "network_outputs": "logits"}
    if resizing := model.encoder.preprocessing.resizing:
        fields["resize"] = _RESIZE_LIKE_TIMM.format(mode="linear" if resizing.interpolation == "bilinear" else "cubic")
    if not task.is_segmentation:
        fields |= {"network_outputs": "logits, features", "activation": ACTIVATIONS[task.kind]}
        nodes = (_COMPUTE_LOGITS + _CLASSIFY).format(pixels="pixels", **fields)
        return nodes + _SCORE_OUTLIERS if model.detector else nodes
    if not model.metadata.input_spec.read_options.tile:
        return (_COMPUTE_LOGITS + _SEGMENT + _COMPUTE_MASK).format(pixels="pixels", output="probabilities", **fields)
    body = (_COMPUTE_LOGITS + _SEGMENT).format(pixels="column_pixels", output="column_scores", **fields)
    body = _BLEND_WINDOWS.format(
        name="column", axis=2, next_axis=3, pixels="row_pixels", body=body, output="row_scores"
    )
    body = _BLEND_WINDOWS.format(name="row", axis=1, next_axis=2, pixels="pixels", body=body, output="scores")
    return body + _NORMALIZE_SCORES + _COMPUTE_MASK


def _make_crop_constants(size: int, resizing: Resizing) -> dict[str, list[int]]:
    """Negative padding crops. The margins are those of torchvision's `center_crop`."""
    edge = int(size / resizing.crop_pct)
    before = -round((edge - size) / 2) if edge > size else (size - edge) // 2
    after = size - edge - before
    return {"input_edge": [size], "square_edge": [edge], "square_padding": [0, 0, before, before, 0, 0, after, after]}


def _make_constants(model: SavedModel) -> dict[str, np.ndarray]:
    size, mean, std, resizing, intensity_range = model.encoder.preprocessing
    options, class_count = model.metadata.input_spec.read_options, len(model.task.class_names)
    tile_size, (black, white) = options.tile or 1, intensity_range or (0, 255)
    integers: dict[str, Any] = {
        "zero": [0],
        "one": [1],
        "band_indices": [int(band) - 1 for band in options.bands or ()],
        "rgb_shape": [3],
        "max_windows": [MAX_WINDOWS],
        "pixel_axes": [1, 2],
        "input_size": [size, size],
        "window_batch_shape": [-1, len(mean), size, size],
        "class_count": [class_count],
        "output_shape": [-1, class_count],
        "tile_size": [tile_size],
        "max_stride": [compute_max_stride(tile_size)],
        "max_stride_remainder": [compute_max_stride(tile_size) - 1],
        "edge_distances": range(tile_size),
        "row_pixel_axis": [1],
        "row_score_axis": [2],
        "row_weights_shape": [-1, 1],
        "column_pixel_axis": [2],
        "column_score_axis": [3],
        "column_weights_shape": [-1],
    }
    floats: dict[str, Any] = {
        "black": black,
        "intensity_scale": 255 / np.subtract(white, black),
        "min_intensity": 0,
        "max_intensity": 255,
        "mean": 255 * np.reshape(mean, (-1, 1, 1)),
        "std": 255 * np.reshape(std, (-1, 1, 1)),
    }
    constants = {"true_condition": np.array(True)}
    if resizing:
        integers |= _make_crop_constants(size, resizing)
    if detector := model.detector:
        constants["codes"] = detector.codes
        integers |= {"feature_shape": [-1, detector.codes.shape[1]], "neighbor_count": [detector.neighbor_count]}
        floats |= {"max_similarity": 1, "outlier_threshold": detector.threshold}
    constants |= {name: np.array(value, np.int64) for name, value in integers.items()}
    return constants | {name: np.array(value, np.float32) for name, value in floats.items()}


def _list_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    bodies = (attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g"))
    return [graph, *(subgraph for body in bodies for subgraph in _list_graphs(body))]


def _insert_network(wrapper: onnx.GraphProto, network: onnx.GraphProto) -> None:
    """Replace the `Network` node, which may be in the body of a loop, by the nodes of `network`."""
    onnx.compose.add_prefix_graph(network, NETWORK_PREFIX, inplace=True)
    nodes = ((graph, index, node) for graph in _list_graphs(wrapper) for index, node in enumerate(graph.node))
    graph, index, placeholder = next(item for item in nodes if item[2].op_type == "Network")
    input_node = onnx.helper.make_node("Identity", placeholder.input, [network.input[0].name])
    outputs = zip(network.output, placeholder.output, strict=True)
    output_nodes = [onnx.helper.make_node("Identity", [output.name], [name]) for output, name in outputs]
    del graph.node[index]
    for offset, node in enumerate([input_node, *network.node, *output_nodes]):
        node.ClearField("metadata_props")  # stack traces, with local file paths
        graph.node.insert(index + offset, node)
    graph.initializer.extend(network.initializer)


def build_task_graph(network: onnx.ModelProto, model: SavedModel) -> onnx.ModelProto:
    """Return the model from `images` [N, H, W, C] to `probabilities`, and to `mask` or any `outlier_score`.

    `network` is `model.network` at OPSET_VERSION. It is modified.
    """
    channel_dim, input_nodes = _generate_input_nodes(model)
    task, class_count = model.task, len(model.task.class_names)
    outputs = f"float[batch, {class_count}] probabilities" + ", float[batch] outlier_score" * bool(model.detector)
    if task.is_segmentation:
        outputs = f"float[batch, {class_count}, height, width] probabilities, uint8[batch, height, width] mask"
    input_type = "float" if model.metadata.input_spec.intensity_range else "uint8"
    inputs = f"{input_type}[batch, height, width, {channel_dim}] images"
    nodes = input_nodes + _generate_task_nodes(model)
    graph = onnx.parser.parse_graph(f"{task.kind}({inputs}) => ({outputs}) {{{nodes}}}")
    used_names = {name for subgraph in _list_graphs(graph) for node in subgraph.node for name in node.input}
    for name, value in _make_constants(model).items():
        if name in used_names:
            graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    _insert_network(graph, network.graph)
    options: dict[str, Any] = {"opset_imports": network.opset_import, "functions": network.functions}
    return onnx.helper.make_model(graph, ir_version=network.ir_version, producer_name="fastssl", **options)
