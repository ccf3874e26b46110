"""Static int8 quantization of a traced network of convolutions and ReLUs.

At the same speed, its features are closer to fp32 than those of `onnxruntime.quantization`:
docs/backbones.md has the measurement. It adds per-channel equalization of activations, bias
correction (both from Nagel et al., 2019), and rounding that preserves kernel sums (SQuant; Guo et
al., 2022).
"""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from bnc.backbones.onnx_graph import (
    GraphBuilder,
    TracedGraph,
    compute_column_ranges,
    read_attributes,
)
from bnc.backbones.spec import ConversionError

type GraphRunner = Callable[[bytes, list[np.ndarray], list[str]], list[np.ndarray]]
"""Runs a model on each image, and returns each named output stacked over the images."""

_QUANTIZED_OPERATORS = {"Conv", "Relu", "Add", "MaxPool"}
# Each pair is interpolated from the first feature map to the last. Early rounding errors are
# amplified by later layers. Late ones are not, but there a channel that calibration never
# activated must not clip.
_RANGE_HEADROOM = (0.9, 1.4)
_EQUALIZATION_EXPONENT = (0.5, 0.0)
_MIN_RELATIVE_RANGE = 0.1  # Of a channel, relative to the widest channel of its map.
_STEM_SLICE_COUNT = 4
_STEM_HEADROOM = 1.15


def quantize_convolutions(
    traced: TracedGraph, images: list[np.ndarray], run: GraphRunner, *, include_first_block: bool
) -> bytes:
    """Convert a network to int8, except for its stem.

    In smooth regions of an image, early rounding errors form patterns that later layers mistake for
    texture. Networks differ widely in their sensitivity, so the first block is optional.

    Args:
        traced: The float graph.
        images: Preprocessed calibration images.
        run: Executes the calibration graphs.
        include_first_block: Whether to quantize from the first max pooling, not the first addition.

    Returns:
        The serialized model. Every tensor of `traced` that it still computes keeps its name.
    """
    operators = traced.operators
    if include_first_block:
        start = operators.index("MaxPool") + 1
    elif "Add" in operators:
        start = operators.index("Add") + 2
    else:
        start = [index for index, operator in enumerate(operators) if operator == "Conv"][:3][-1]
    stem_output = traced.nodes[start - 1].output[0] if include_first_block else None
    calibration = _Calibration(traced, _measure_feature_maps(traced, images, run))
    return _Quantizer(traced, calibration, stem_output).rewrite_from(start)


class _QuantizedMap(NamedTuple):
    """A uint8 tensor that represents `(name - zero_point) * scale * channel_scales`.

    Attributes:
        name: The tensor's name.
        scale: The quantization step.
        zero_point: The level that represents zero.
        channel_scales: Equalizing factors; shape `(channel_count,)`.
    """

    name: str
    scale: float
    zero_point: np.uint8
    channel_scales: np.ndarray


def _get_fused_output(traced: TracedGraph, node: NodeProto) -> str:
    """Return the output of `node`, or of a ReLU that is its only consumer."""
    return (traced.find_fusable_node(node, "Relu") or node).output[0]


def _measure_feature_maps(
    traced: TracedGraph, images: list[np.ndarray], run: GraphRunner
) -> dict[str, np.ndarray]:
    """Return each quantizable map's minima, maxima and means; shape `(3, images, channels)`."""
    graph, candidates = GraphBuilder("shapes"), []
    for node in traced.nodes:
        graph.nodes.append(node)
        name = node.output[0]
        is_used = any(x.op_type in _QUANTIZED_OPERATORS for x in (node, *traced.consumers[name]))
        if is_used and name == _get_fused_output(traced, node) and name not in traced.weights:
            candidates.append(name)
    # ONNX often cannot infer shapes, so one run reveals which tensors are feature maps.
    values = run(traced.serialize_rewrite(graph, candidates), images[:1], candidates)
    map_names = {
        name
        for name, (value,) in zip(candidates, values, strict=True)
        if value.dtype == np.float32 and value.ndim == 4 and len(value) == 1
    }

    graph, summaries = GraphBuilder("calibration"), {}
    for node in traced.nodes:
        graph.nodes.append(node)
        if (name := node.output[0]) in map_names:
            maximum, mean = graph.add("GlobalMaxPool", name), graph.add("GlobalAveragePool", name)
            if node.op_type == "Relu":
                minimum = graph.add("Sub", maximum, maximum)
            else:
                minimum = graph.add("ReduceMin", name, [2, 3])
            summaries[name] = graph.add("Concat", minimum, maximum, mean, axis=0)
    outputs = list(summaries.values())
    values = run(traced.serialize_rewrite(graph, outputs), images, outputs)
    if not all(np.isfinite(value).all() for value in values):
        raise ConversionError("its activations contain NaN or infinity")
    return {name: x[..., 0, 0].swapaxes(0, 1) for name, x in zip(summaries, values, strict=True)}


class _Calibration:
    """Chooses the quantization parameters of each feature map from its measured ranges.

    Args:
        traced: The float graph.
        statistics: The result of `_measure_feature_maps`.
    """

    def __init__(self, traced: TracedGraph, statistics: dict[str, np.ndarray]) -> None:
        self._traced, self.statistics = traced, statistics
        self.means = {name: values[2].mean(axis=0) for name, values in statistics.items()}
        self._groups = {name: {name} for name in statistics}  # Maps with equal channel scales.
        for node in filter(self.is_scale_preserving, traced.nodes):
            names = *node.input, _get_fused_output(traced, node)
            group = set().union(*(self._groups[name] for name in names))
            self._groups |= dict.fromkeys(group, group)

    def is_scale_preserving(self, node: NodeProto) -> bool:
        # Whether `node` can run in uint8, given equal channel scales on its inputs and output.
        names = {*node.input, _get_fused_output(self._traced, node)}
        if node.op_type not in ("Add", "MaxPool") or not names <= self.means.keys():
            return False
        if node.op_type == "MaxPool":  # It keeps its input's zero point, so cannot fuse a ReLU.
            return names == {*node.input, *node.output}
        return len({len(self.means[name]) for name in names}) == 1

    def compute_parameters(self, name: str) -> tuple[float, np.uint8, np.ndarray]:
        # Return a scale and zero point for the average image, and equalizing channel scales.
        order, group = list(self.means), self._groups[name]
        depth, group_depth = (
            order.index(name) / len(order),
            min(map(order.index, group)) / len(order),
        )
        ranges = np.max([np.abs(self.statistics[x][:2]).max(axis=(0, 1)) for x in group], axis=0)
        relative_ranges = np.maximum(ranges / max(ranges.max(), 1e-9), _MIN_RELATIVE_RANGE)
        exponent = float(np.interp(group_depth, (0, 1), _EQUALIZATION_EXPONENT))
        channel_scales = relative_ranges**exponent
        minima, maxima = self.statistics[name][:2] / channel_scales
        low, high = min(minima.min(axis=1).mean(), 0), max(maxima.max(axis=1).mean(), 1e-9)
        scale = float(np.interp(depth, (0, 1), _RANGE_HEADROOM) * (high - low) / 255)
        return scale, np.uint8(round(255 * -low / (high - low))), channel_scales


class _Quantizer:
    """Emits every tensor in float32, and also in uint8 where possible. Unused ones are pruned.

    Args:
        traced: The float graph.
        calibration: Gives the parameters of each map.
        stem_output: The map to quantize in several slices, if any.
    """

    def __init__(
        self, traced: TracedGraph, calibration: _Calibration, stem_output: str | None
    ) -> None:
        self._traced, self._calibration, self._stem_output = traced, calibration, stem_output
        self._graph = GraphBuilder("int8")
        self._add = self._graph.add
        self._quantized: dict[str, _QuantizedMap] = {}

    def rewrite_from(self, start: int) -> bytes:
        # Quantize the nodes from index `start`, and serialize the model.
        self._graph.nodes += self._traced.nodes[:start]
        for node in self._traced.nodes[start:]:
            if node.output[0] in self._quantized:  # A ReLU, which clipping to uint8 has applied.
                continue
            output = _get_fused_output(self._traced, node)
            if result := output in self._calibration.means and self._quantize_node(node, output):
                self._quantized[output] = result
                values = self._add("DequantizeLinear", *result[:3])
                self._add("Mul", values, result.channel_scales[:, None, None], output=output)
            else:
                self._graph.nodes.append(node)
        return self._traced.serialize_rewrite(self._graph)

    def _quantize_node(self, node: NodeProto, output: str) -> _QuantizedMap | None:
        if self._traced.is_convolution(node) and node.input[0] in self._calibration.means:
            return self._add_convolutions([node], output)
        if not self._calibration.is_scale_preserving(node):
            return None
        if node.op_type == "MaxPool":
            source = self._get_quantized(node.input[0])
            return source._replace(name=self._add("MaxPool", source.name, **read_attributes(node)))
        terms = [self._traced.producers[name] for name in node.input]
        if all(map(self._is_concatenable, terms)):
            return self._add_convolutions(terms, output)
        inputs = (value for name in node.input for value in self._get_quantized(name)[:3])
        parameters = self._calibration.compute_parameters(output)
        total = self._add("QLinearAdd", *inputs, *parameters[:2], domain="com.microsoft")
        return _QuantizedMap(total, *parameters)

    def _is_concatenable(self, node: NodeProto) -> bool:
        """Whether `node` is a pointwise convolution whose input has the zero point 0."""
        if not self._traced.is_convolution(node, pointwise=True):
            return False
        statistics = self._calibration.statistics.get(node.input[0])
        return statistics is not None and statistics[0].min() >= 0

    def _add_convolutions(self, terms: list[NodeProto], output: str) -> _QuantizedMap:
        """Emit a sum of convolutions as one convolution over their concatenated inputs."""
        attributes = read_attributes(terms[0])
        scale, zero_point, channel_scales = self._calibration.compute_parameters(output)
        parts = [(node, *part) for node in terms for part in self._split_input(node)]
        nodes, sources, source_means = zip(*parts, strict=True)
        weight = np.concatenate([self._traced.weights[node.input[1]] for node in nodes], axis=1)
        input_scales = np.concatenate([x.scale * x.channel_scales for x in sources])
        # Give each output channel the values of the input channels in its group.
        group_count = attributes["group"]
        input_scales, input_means = (
            np.repeat(values.reshape(group_count, -1), len(weight) // group_count, axis=0)
            for values in (input_scales, np.concatenate(source_means) / input_scales)
        )
        weight = weight * (input_scales / channel_scales[:, None])[:, :, None, None]
        bias = np.sum([self._traced.get_bias(node) for node in terms], axis=0) / channel_scales
        # The lower bound keeps the quantized bias within int32.
        levels, weight_scales = _quantize_kernels(weight, (np.abs(bias) + scale) / 2**30)
        # Bias correction: cancel the mean output error of the rounded weights.
        errors = weight.sum(axis=(2, 3)) - levels.sum(axis=(2, 3)) * weight_scales[:, None]
        bias = np.rint((bias + (errors * input_means).sum(axis=1)) / weight_scales).astype(np.int32)
        names = [source.name for source in sources]
        joined = self._add("Concat", *names, axis=1) if len(names) > 1 else names[0]
        inputs = joined, 1.0, sources[0].zero_point, levels, weight_scales, np.int8(0)
        result = self._add("QLinearConv", *inputs, scale, zero_point, bias, **attributes)
        return _QuantizedMap(result, scale, zero_point, channel_scales)

    def _split_input(self, node: NodeProto) -> list[tuple[_QuantizedMap, np.ndarray]]:
        """Return maps that sum to a convolution's input, each with its channel means."""
        name = node.input[0]
        if name == self._stem_output:
            return self._stem_slices
        return [(self._get_quantized(name), self._calibration.means[name])]

    @cached_property
    def _stem_slices(self) -> list[tuple[_QuantizedMap, np.ndarray]]:
        """The stem's output needs more than 8 bits, so its range is split over several maps."""
        assert self._stem_output
        name, slices = self._stem_output, []
        scale, zero_point, channel_scales = self._calibration.compute_parameters(name)
        scale *= _STEM_HEADROOM / _STEM_SLICE_COUNT
        width = 255 * scale * channel_scales
        for offset in np.outer(range(_STEM_SLICE_COUNT), width):
            shifted = self._add("Sub", name, offset[:, None, None]) if offset.any() else name
            means = (self._calibration.means[name] - offset).clip(0, width)
            slices.append((self._quantize_map(shifted, scale, zero_point, channel_scales), means))
        return slices

    def _get_quantized(self, name: str) -> _QuantizedMap:
        if name not in self._quantized:
            parameters = self._calibration.compute_parameters(name)
            self._quantized[name] = self._quantize_map(name, *parameters)
        return self._quantized[name]

    def _quantize_map(
        self, name: str, scale: float, zero_point: np.uint8, channel_scales: np.ndarray
    ) -> _QuantizedMap:
        # QuantizeLinear could divide too, but is 50 times slower at it with channels last.
        scaled = self._add("Div", name, (scale * channel_scales)[:, None, None])
        levels = self._add("QuantizeLinear", scaled, 1.0, zero_point)
        return _QuantizedMap(levels, scale, zero_point, channel_scales)


def _quantize_kernels(weight: np.ndarray, min_scales: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return int8 levels that preserve each kernel's sum, and a scale per output channel."""
    columns = weight.transpose(2, 3, 1, 0).reshape(-1, len(weight))
    # 126, not 127, since both weights of a pair may be rounded up.
    scales = np.maximum(compute_column_ranges(columns) / 126, min_scales)
    exact = weight.reshape(*weight.shape[:2], -1) / scales[:, None, None]
    levels = np.rint(exact)
    if exact.shape[2] > 1:  # With the sum preserved, uniform regions accumulate no error.
        residual = np.rint((exact - levels).sum(axis=2, keepdims=True))
        ranks = ((levels - exact) * np.sign(residual)).argsort(axis=2).argsort(axis=2)
        levels += np.sign(residual) * (ranks < np.abs(residual))
    return levels.astype(np.int8).reshape(weight.shape), scales
