"""Split an ONNX classifier before its last linear layer, and write it back with a new one.

Nothing here needs PyTorch. The graph may have any opset, since the nodes that are added to it
have kept their signatures since opset 7.
"""

import ast
import json
from contextlib import suppress
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper
from onnx.external_data_helper import ExternalDataInfo, uses_external_data

from bnc._utils.logging import summarize_error
from bnc.backbones.onnx_graph import MAX_ONNX_BYTES, GraphBuilder, declare_tensor, read_attributes
from bnc.backbones.onnx_session import create_session, get_runtime_errors
from bnc.backbones.preprocessing import LUMA, Preprocessing
from bnc.errors import BncError
from bnc.head import Layer

# These operators may follow the last layer, since they do not change the predicted class.
_ACTIVATIONS = {"Softmax", "LogSoftmax", "Sigmoid"}
_LAYOUT_OPERATORS = {"Identity", "Cast", "Dropout", "Flatten", "Reshape", "Squeeze", "Unsqueeze"}
_CLASS_KEYS = ("classes", "names", "labels", "class_names", "id2label")
_MIN_OPSET, _MIN_IR_VERSION = 7, 4
_PREDICTIONS_REMEDY = "import a table of its predictions instead"


@dataclass(frozen=True)
class ImageInput:
    """The one input of a graph.

    Attributes:
        name: The tensor's name.
        dtype: Its element type. A uint8 input takes pixels that are not normalized.
        batch_size: The fixed batch size, or 1 if it is dynamic.
        channel_count: 1 or 3.
        is_channels_first: Whether the channel axis precedes the height and width.
        size: The width and height, or None unless both are fixed.
    """

    name: str
    dtype: np.dtype
    batch_size: int
    channel_count: int
    is_channels_first: bool
    size: tuple[int, int] | None


@dataclass(frozen=True)
class _LastLayer:
    """The nodes of a linear layer.

    Attributes:
        product: A Gemm, MatMul or Conv.
        addition: The Add of its bias, if that is a separate node.
        tail: The nodes between the logits and the graph's outputs.
    """

    product: NodeProto
    addition: NodeProto | None
    tail: tuple[NodeProto, ...]

    @property
    def logits(self) -> str:
        return (self.addition or self.product).output[0]


class OnnxClassifier:
    """A graph from images to scores, whose last layer is linear.

    `image_input` describes its input, and `layer_name` is the name of its logits.

    Args:
        path: The ONNX file. Any external data is read from beside it.

    Raises:
        BncError: If the file is not such a graph.
    """

    def __init__(self, path: Path) -> None:
        if sum(x.stat().st_size for x in (path, *list_external_files(path))) > MAX_ONNX_BYTES:
            raise BncError(f"{path.name} has over 2 GB of weights; {_PREDICTIONS_REMEDY}")
        self._name, self._model = path.name, _load_model(path, load_external_data=True)
        _sort_nodes(self._model)
        self._metadata = {entry.key: entry.value for entry in self._model.metadata_props}
        self.image_input = self._read_image_input()
        self._variables = {self.image_input.name}  # The tensors that depend on the image.
        for node in self._model.graph.node:
            if self._variables.intersection(_list_inputs(node)):
                self._variables.update(node.output)
        self._layer = self._find_last_layer()
        self.layer_name = self._layer.logits

    @property
    def labels(self) -> object:
        """The class names in the metadata, as a list or by index; or None."""
        for key in (key for key in _CLASS_KEYS if key in self._metadata):
            for parse in (json.loads, ast.literal_eval):  # Ultralytics writes a Python literal.
                with suppress(SyntaxError, TypeError, ValueError):
                    return parse(self._metadata[key])
        return None

    @property
    def preprocessing(self) -> Preprocessing | None:
        """The preprocessing that an export of Ultralytics or of bnc implies; or None."""
        size, unscaled = self.image_input.size, ((0.0,) * 3, (1.0,) * 3)
        with suppress(KeyError, TypeError, ValueError):
            if self._metadata.get("author") == "Ultralytics":
                height, width = json.loads(self._metadata["imgsz"])
                size = size or (width, height)
                return Preprocessing(size, width == height, size, "bilinear", *unscaled)
            fields = json.loads(self._metadata["preprocessing"])
            del fields["decode_side"]
            return Preprocessing.from_dict(fields | {"mean": unscaled[0], "std": unscaled[1]})
        return None

    def read_layer(self, preprocessing: Preprocessing) -> Layer:
        """Evaluate the last layer's parameters, and verify that they reproduce its output.

        Args:
            preprocessing: Gives the input size.

        Returns:
            The layer, in float32.

        Raises:
            BncError: If the graph does not run, or its scores are not those of that layer.
        """
        product, addition = self._layer.product, self._layer.addition
        names = [x for x in (*product.input, *(addition.input if addition else ())) if x]
        values = self._evaluate([*names, self.layer_name], preprocessing)
        features, weight, *biases = (values[x] for x in names if x != product.output[0])
        attributes = read_attributes(product)
        weight = weight.reshape(len(weight), -1).astype(np.float32) * attributes.get("alpha", 1)
        weight = weight.T if _has_output_rows(product) else weight
        logits = values[self.layer_name].reshape(self.image_input.batch_size, -1)
        rows = features.reshape(len(logits), -1)
        is_linear = weight.shape == (rows.shape[1], logits.shape[1])
        if is_linear and all(bias.size in (1, logits.shape[1]) for bias in biases):
            bias = sum((x.ravel() for x in biases), np.zeros(logits.shape[1])).astype(np.float32)
            tolerance = 1e-2 * np.abs(logits).max() + 1e-4  # The graph may compute in float16.
            if np.allclose(rows @ weight + bias, logits, rtol=0, atol=tolerance):
                return Layer(weight, bias)
        raise self._build_layer_error()

    def has_sigmoid(self) -> bool:
        """Detect independent scores.

        Returns:
            Whether a sigmoid follows the last layer.
        """
        return any(node.op_type == "Sigmoid" for node in self._layer.tail)

    def build_feature_graph(self, preprocessing: Preprocessing) -> bytes:
        """Normalize the input, and cut the graph at the input of its last layer.

        Args:
            preprocessing: Gives the input size, mean and standard deviation.

        Returns:
            A serialized model from `pixels` to `features`, as `prepare_graph` describes it.
        """
        image, graph = self.image_input, GraphBuilder("imported")
        values = graph.add("Cast", "pixels", to=onnx.TensorProto.FLOAT)
        if image.channel_count == 1:
            values = graph.add("MatMul", values, np.array(LUMA)[:, None])
        if image.dtype != np.uint8:
            values = graph.add("Sub", values, 255 * np.array(preprocessing.mean, float))
            values = graph.add("Div", values, 255 * np.array(preprocessing.std, float))
        elif image.channel_count == 1:
            values = graph.add("Add", values, 0.5)  # The cast truncates.
        if image.is_channels_first:
            values = graph.add("Transpose", values, perm=[0, 3, 1, 2])
        if image.batch_size > 1:
            values = graph.add("Tile", values, [image.batch_size, 1, 1, 1])
        element_type = helper.np_dtype_to_tensor_dtype(image.dtype)
        graph.add("Cast", values, output=f"model/{image.name}", to=element_type)

        model = self._extract_model([self._layer.product.input[0]])
        body = onnx.compose.add_prefix_graph(model.graph, "model/", inplace=True)
        graph.nodes += body.node
        graph.constants += body.initializer
        values = graph.add("Cast", body.output[0].name, to=onnx.TensorProto.FLOAT)
        values = graph.add("Reshape", values, [image.batch_size, -1])
        graph.add("Gather", values, [0], output="features")
        pixels = declare_tensor("pixels", np.uint8, [1, *preprocessing.crop[::-1], 3])
        features = declare_tensor("features", np.float32, [1, "feature_count"])
        model.graph.CopyFrom(graph.build_model(pixels, [features]).graph)
        return model.SerializeToString()

    def replace_layer(
        self, layer: Layer, classes: list[str], preprocessing: Preprocessing
    ) -> bytes:
        """Give the graph another last layer. This object is then no longer usable.

        Args:
            layer: The new layer, which may have another number of outputs.
            classes: The names of the classes, for the metadata.
            preprocessing: Gives the input size.

        Returns:
            The serialized model, with the same inputs and outputs and no external data.
        """
        graph, last, product = self._model.graph, self._layer, self._layer.product
        tail_outputs = [node.output[0] for node in last.tail]
        values = self._evaluate([product.input[1], last.logits, *tail_outputs], preprocessing)
        original = values[product.input[1]]
        old_count = values[last.logits].size // self.image_input.batch_size
        weight, bias = layer.weight, layer.bias
        if _has_output_rows(product):
            weight = weight.T.reshape(len(bias), *original.shape[1:])

        def add_constant(value: np.ndarray) -> str:
            names = {tensor.name for tensor in graph.initializer}  # It may be an earlier export.
            name = next(x for i in range(len(names) + 1) if (x := f"bnc/{i}") not in names)
            graph.initializer.append(numpy_helper.from_array(value, name))
            return name

        weight_name, bias_name = (add_constant(x.astype(original.dtype)) for x in (weight, bias))
        del product.input[1:]
        product.input.append(weight_name)
        if product.op_type != "MatMul":
            product.input.append(bias_name)
            for attribute in (x for x in product.attribute if x.name in ("alpha", "beta")):
                attribute.f = 1
            if last.addition:
                last.addition.op_type, last.addition.input[:] = "Identity", product.output
        elif last.addition:
            last.addition.input[:] = product.output[0], bias_name
        else:
            inputs = [f"{last.logits}/product", bias_name]
            addition = helper.make_node("Add", inputs, [last.logits])
            product.output[0] = inputs[0]
            graph.node.insert(list(graph.node).index(product) + 1, addition)
        if len(bias) != old_count:
            for node in (node for node in last.tail if node.op_type == "Reshape"):
                sizes = [len(bias) if x == old_count else x for x in values[node.output[0]].shape]
                node.input[1] = add_constant(np.array([-1, *sizes[1:]], np.int64))
            for output in (x for x in graph.output if x.name in values):
                for dimension in output.type.tensor_type.shape.dim[1:]:
                    if dimension.dim_value == old_count:
                        dimension.dim_value = len(bias)
            del graph.value_info[:]
        self._write_class_names(classes)
        _prune_graph(self._model)
        return self._model.SerializeToString()

    def _read_image_input(self) -> ImageInput:
        graph = self._model.graph
        constants = {tensor.name for tensor in graph.initializer}
        inputs = [value for value in graph.input if value.name not in constants]
        if len(inputs) != 1:
            raise BncError(f"{self._name} has {len(inputs)} inputs, not 1; {_PREDICTIONS_REMEDY}")
        tensor = inputs[0].type.tensor_type
        shape = [max(dimension.dim_value, 0) for dimension in tensor.shape.dim]
        dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else None
        axes = [axis for axis in (1, 3) if len(shape) == 4 and shape[axis] in (1, 3)]
        if len(shape) == 4 and not any(shape[1:]):  # Optimum declares every axis as dynamic.
            axes = [x for x in (1, 3) if "channel" in tensor.shape.dim[x].dim_param.lower()]
        if len(axes) != 1 or dtype not in (np.uint8, np.float16, np.float32, np.float64):
            raise BncError(
                f"the input of {self._name} is {dtype} of shape {[x or '?' for x in shape]}, not a "
                f"batch of images with 1 or 3 channels, first or last; {_PREDICTIONS_REMEDY}"
            )
        height, width = shape[2:] if axes == [1] else shape[1:3]
        size = (width, height) if width and height else None
        channel_count = shape[axes[0]] or 3
        return ImageInput(inputs[0].name, dtype, shape[0] or 1, channel_count, axes == [1], size)

    def _find_last_layer(self) -> _LastLayer:
        """Walk back from each output. An embedding that feeds another layer is not the last."""
        graph = self._model.graph
        producers = {name: node for node in graph.node for name in node.output}
        layers: dict[str, _LastLayer] = {}
        for output in graph.output:
            node, tail, addition = producers.get(output.name), [], None
            while node and node.op_type in _ACTIVATIONS | _LAYOUT_OPERATORS:
                tail.append(node)
                node = producers.get(node.input[0])
            if node and node.op_type == "Add":
                operands = self._variables.intersection(node.input)
                addition, node = node, producers.get(operands.pop()) if len(operands) == 1 else None
            is_product = node and node.op_type in ("Gemm", "MatMul", "Conv")
            if node and is_product and self._variables.isdisjoint(node.input[1:]):
                tail += layers[node.output[0]].tail if node.output[0] in layers else ()
                layers[node.output[0]] = _LastLayer(node, addition, tuple(tail))
        inner = _find_ancestors(graph.node, [layer.product.input[0] for layer in layers.values()])
        last = [layer for name, layer in layers.items() if name not in inner]
        if len(last) > 1:
            raise BncError(
                f"{self._name} ends in {len(last)} linear layers; export it with only the output "
                f"that holds the class scores, or {_PREDICTIONS_REMEDY}"
            )
        if not last:
            raise self._build_layer_error()
        return last[0]

    def _build_layer_error(self) -> BncError:
        operators = " ".join(node.op_type for node in self._model.graph.node)
        is_quantized = "Quantize" in operators or "QLinear" in operators
        remedy = f"{'import it as it was before quantization, or ' * is_quantized}"
        return BncError(
            f"the scores of {self._name} do not come from one linear layer; "
            f"{remedy}{_PREDICTIONS_REMEDY}"
        )

    def _extract_model(self, names: list[str]) -> ModelProto:
        """Return a copy of the model that computes only the tensors `names`."""
        model = ModelProto()
        model.CopyFrom(self._model)
        del model.graph.output[:], model.graph.value_info[:]
        model.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(names))
        _prune_graph(model)
        return model

    def _evaluate(self, names: list[str], preprocessing: Preprocessing) -> dict[str, np.ndarray]:
        """Compute tensors for a batch of noise."""
        image, model = self.image_input, self._extract_model(names)
        shape = image.batch_size, *preprocessing.crop[::-1], image.channel_count
        noise = np.random.default_rng(0).uniform(0, 255 if image.dtype == np.uint8 else 1, shape)
        batch = (noise.transpose(0, 3, 1, 2) if image.is_channels_first else noise).astype(
            image.dtype
        )
        try:
            values = create_session(model.SerializeToString(), 1).run(None, {image.name: batch})
        except get_runtime_errors() as error:
            reason = f"{'×'.join(map(str, preprocessing.crop))} pixels: {summarize_error(error)}"
            raise BncError(f"cannot run {self._name} on an image of {reason}") from error
        return {x.name: value for x, value in zip(model.graph.output, values, strict=True)}

    def _write_class_names(self, classes: list[str]) -> None:
        """Update each entry that names the classes in its own notation, or else add one."""
        by_index = dict(enumerate(classes))
        for key in self._metadata.keys() & _CLASS_KEYS or ["classes"]:
            text = self._metadata.get(key, "[]").lstrip()
            if text.startswith("{"):
                self._metadata[key] = (json.dumps if text.startswith('{"') else repr)(by_index)
            else:
                self._metadata[key] = json.dumps(classes)
        helper.set_model_props(self._model, self._metadata)


def list_external_files(path: Path) -> list[Path]:
    """Find the files in which a graph stores its weights.

    Args:
        path: The ONNX file.

    Returns:
        Their paths, sorted. Empty if the graph is self-contained.

    Raises:
        BncError: If the file is not valid ONNX, or one of those files is missing.
    """
    tensors = _load_model(path, load_external_data=False).graph.initializer
    names = sorted({ExternalDataInfo(x).location for x in tensors if uses_external_data(x)})
    for name in names:
        if (
            Path(name).is_absolute()
            or ".." in Path(name).parts
            or not (path.parent / name).is_file()
        ):
            raise BncError(f"{path} keeps its weights in {name}, which is not in its directory")
    return [path.parent / name for name in names]


def _load_model(path: Path, *, load_external_data: bool) -> ModelProto:
    try:
        model = onnx.load(path, format="protobuf", load_external_data=load_external_data)
    except (DecodeError, ValueError, onnx.checker.ValidationError) as error:
        raise BncError(f"{path} is truncated or not ONNX: {summarize_error(error)}") from error
    opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)
    if not model.graph.node or not opset:
        raise BncError(f"{path} is truncated or not ONNX: it has no graph")
    if opset < _MIN_OPSET:
        raise BncError(f"{path} has opset {opset}; export it again with {_MIN_OPSET} or later")
    model.ir_version = max(model.ir_version, _MIN_IR_VERSION)  # Before, weights had to be inputs.
    return model


def _sort_nodes(model: ModelProto) -> None:
    """Restore the topological order, which ONNX Runtime's float16 converter does not keep."""
    nodes = list(model.graph.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    sources = [[producers[x] for x in _list_inputs(node) if x in producers] for node in nodes]
    if any(source >= index for index, indices in enumerate(sources) for source in indices):
        with suppress(CycleError):  # ONNX Runtime reports it.
            order = TopologicalSorter(dict(enumerate(sources))).static_order()
            model.graph.node.extend([nodes[index] for index in order])
            del model.graph.node[: len(nodes)]


def _has_output_rows(product: NodeProto) -> bool:
    """Return whether the first axis of the node's weight is that of its outputs."""
    return product.op_type == "Conv" or bool(read_attributes(product).get("transB"))


def _list_inputs(node: NodeProto) -> list[str]:
    """Include the tensors that the subgraphs of If, Loop and Scan read from the outer scope."""
    inner_nodes = (inner for attribute in node.attribute for inner in attribute.g.node)
    return [*node.input, *(name for inner in inner_nodes for name in _list_inputs(inner))]


def _find_ancestors(nodes: list[NodeProto], names: list[str]) -> set[str]:
    """Return `names` and every tensor that they depend on."""
    required = set(names)
    for node in reversed(nodes):
        if required.intersection(node.output):
            required.update(filter(None, _list_inputs(node)))
    return required


def _prune_graph(model: ModelProto) -> None:
    """Delete the nodes, weights and declarations that no output depends on."""
    graph = model.graph
    required = _find_ancestors(graph.node, [output.name for output in graph.output])
    for index in reversed(range(len(graph.node))):
        if required.isdisjoint(graph.node[index].output):
            del graph.node[index]
    for entries in graph.initializer, graph.input, graph.value_info:
        for index in reversed(range(len(entries))):
            if entries[index].name not in required:
                del entries[index]
