"""Int8 graphs for SigLIP, DINOv2 and plain ViTs, built from their weights without calibration.

Transformers quantize badly because a few channels are far larger than the rest. Rotating the
residual stream spreads those over all channels, at no run-time cost since the rotation folds into
the weights (QuaRot; Ashkboos et al., 2024). A layer norm's output is then close to a standard
normal for any input, so one fixed scale suits it. Other inputs get a scale per token.

Each format's weights are first read into a `_VisionTransformer`, from which `_Builder` emits nodes.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from onnx import TensorProto
from safetensors import SafetensorError, safe_open

from bnc._utils.logging import summarize_error
from bnc.backbones.onnx_graph import GraphBuilder, declare_tensor
from bnc.backbones.preprocessing import Preprocessing
from bnc.backbones.spec import ConversionError, View
from bnc.backbones.weights import WEIGHTS_FILE, read_config, wrap_load_errors
from bnc.errors import BncError
from bnc.head import Layer

_NORMAL_SCALE = 4.5 / 127  # Clips about one in 100,000 values of a standard normal.
_TEXT_FLOAT_BLOCK_COUNT = 2  # Nearly half of the text tower's int8 error would arise in these.
# transformers omits default values from a config.
_CONFIG_DEFAULTS: dict[str, Any] = {"num_hidden_layers": 12, "num_attention_heads": 12}


def build_image_graph(
    directory: Path, preprocessing: Preprocessing, views: Sequence[View]
) -> bytes:
    """Build the graph from one image's uint8 `pixels` to its `features`.

    Args:
        directory: A timm or transformers model.
        preprocessing: Gives the input size, and the normalization to fold into the first layer.
        views: The layout of `features`, as in `Backbone.views`.

    Returns:
        The serialized model.

    Raises:
        ConversionError: If the architecture is not supported, or has non-standard weights.
    """
    model = _read_vision_transformer(directory, preprocessing.crop)
    graph = _Builder(model.encoder)
    tokens = graph.add_patch_embedding("pixels", model, preprocessing)
    block_outputs = graph.add_blocks(tokens, last_token=None if model.pooling else 0)
    tokens = graph.add_norm(block_outputs[-1])
    if model.pooling:
        features = graph.add_attention_pooling(tokens, model.pooling)
    else:
        features = graph.add_linear(tokens, graph.output_layer)
    if views:
        features = graph.add_views(features, block_outputs, views[1:], len(model.positions))
    width, height = preprocessing.crop
    pixels = declare_tensor("pixels", np.uint8, [1, height, width, 3])
    graph.add("Identity", features, output="features")
    outputs = [declare_tensor("features", np.float32, [1, graph.width * max(len(views), 1)])]
    return graph.build_model(pixels, outputs).SerializeToString()


def build_text_graph(directory: Path) -> bytes:
    """Build the graph from one text's `tokens`, padded to full length, to its `features`.

    Args:
        directory: A SigLIP model.

    Returns:
        The serialized model.
    """
    file = _WeightsFile(directory)
    config = _CONFIG_DEFAULTS | read_config(directory)["text_config"]
    vocabulary = file.read("text_model.embeddings.token_embedding.weight")
    positions = file.read("text_model.embeddings.position_embedding.weight")
    projection = file.read_linear("text_model.head")
    encoder = _read_siglip_encoder(file, config, "text_model", "final_layer_norm")
    graph = _Builder(encoder, _TEXT_FLOAT_BLOCK_COUNT)
    tokens = graph.add("Gather", vocabulary.astype(np.float16), "tokens")
    tokens = graph.add("Cast", tokens, to=TensorProto.FLOAT)
    tokens = graph.add_linear(tokens, Layer(graph.rotation, positions @ graph.rotation))
    last = graph.add_norm(graph.add_blocks(tokens, last_token=len(positions) - 1)[-1])
    features = graph.add_linear(graph.add_linear(last, graph.output_layer), projection)
    graph.add("Identity", features, output="features")
    return graph.build_model(
        declare_tensor("tokens", np.int64, [len(positions)]),
        [declare_tensor("features", np.float32, [1, len(projection.bias)])],
    ).SerializeToString()


class _Block(NamedTuple):
    """A transformer block, with its layer norms' and layer scales' parameters folded in.

    Attributes:
        query: Includes the first norm.
        key: Includes the first norm.
        value: Includes the first norm.
        projection: Attention's output layer, with any layer scale.
        mlp_input: Includes the second norm.
        mlp_output: Includes any layer scale.
    """

    query: Layer
    key: Layer
    value: Layer
    projection: Layer
    mlp_input: Layer
    mlp_output: Layer


@dataclass(frozen=True)
class _Encoder:
    blocks: list[_Block]
    final_norm: tuple[np.ndarray, np.ndarray]
    head_count: int
    gelu_approximation: str = "none"
    epsilon: float = 1e-6


@dataclass(frozen=True)
class _VisionTransformer:
    patch_embedding: tuple[np.ndarray, np.ndarray]  # A convolution's kernel and bias.
    positions: np.ndarray  # One row per patch.
    prefix_tokens: np.ndarray | None  # The class token and any others, with positions added.
    encoder: _Encoder
    pooling: _Block | None = None  # SigLIP's, whose one query is `query.bias`.


class _Builder(GraphBuilder):
    """Emits a transformer. Tokens are the rows of a matrix, in the rotated basis.

    Args:
        encoder: The weights.
        float_block_count: The number of initial blocks that stay in float32.
    """

    def __init__(self, encoder: _Encoder, float_block_count: int = 0) -> None:
        super().__init__("backbone")
        self._encoder, self._float_block_count = encoder, float_block_count
        self._is_float_block = False
        scale, shift = encoder.final_norm
        self.width, self._head_width = len(scale), len(scale) // encoder.head_count
        self.rotation = _make_rotation(self.width)
        heads = np.eye(encoder.head_count, dtype="f")
        self._head_rotation = np.kron(heads, _make_rotation(self._head_width))
        # Undoes the rotation, and applies the final norm's scale and shift.
        self.output_layer = Layer(self.rotation.T * scale, shift)

    def add_patch_embedding(
        self, pixels: str, model: _VisionTransformer, preprocessing: Preprocessing
    ) -> str:
        kernel, bias = model.patch_embedding
        weight = kernel.transpose(2, 3, 1, 0).reshape(-1, len(kernel))
        mean = np.resize(np.array(preprocessing.mean, "f"), len(weight))
        std = np.resize(np.array(preprocessing.std, "f"), len(weight))
        layer = _fold_input(Layer(weight, bias + model.positions), 1 / (255 * std), -mean / std)

        side, (width, height) = kernel.shape[-1], preprocessing.crop
        grid = self.add("Reshape", pixels, [height // side, side, width // side, side * 3])
        grid = self.add("Transpose", grid, perm=[0, 2, 1, 3])
        patches = self.add("Reshape", grid, [-1, side * side * 3])
        patches = self.add("Cast", patches, to=TensorProto.FLOAT)
        tokens = self.add_linear(patches, _rotate_output(layer, self.rotation))
        if model.prefix_tokens is None:
            return tokens
        return self.add("Concat", model.prefix_tokens @ self.rotation, tokens, axis=0)

    def add_blocks(self, tokens: str, last_token: int | None) -> list[str]:
        # Return every block's output. Given `last_token`, the last computes only that row.
        outputs = []
        for index, block in enumerate(self._encoder.blocks):
            self._is_float_block = index < self._float_block_count
            is_last = block is self._encoder.blocks[-1]
            tokens = self._add_attention(tokens, block, last_token if is_last else None)
            hidden = self._add_input_layer(self._add_block_norm(tokens), block.mlp_input)
            hidden = self.add("Gelu", hidden, approximate=self._encoder.gelu_approximation)
            tokens = self._add_residual(tokens, hidden, block.mlp_output, follows_gelu=True)
            outputs.append(tokens)
        return outputs

    def add_attention_pooling(self, tokens: str, block: _Block) -> str:
        # This block outputs one token, so it is cheap in float32.
        key, value = (
            _rotate_input(_fold_input(layer, *self._encoder.final_norm), self.rotation)
            for layer in (block.key, block.value)
        )
        # With one constant query, each head can weight the tokens first and project only their sum.
        shape = self.width, self._encoder.head_count, self._head_width
        queries = (key.weight * block.query.bias).reshape(shape).sum(2) * self._head_width**-0.5
        attention = self.add("Softmax", self.add("Transpose", self.add("MatMul", tokens, queries)))
        sums = self.add("Unsqueeze", self.add("MatMul", attention, tokens), [1])
        pooled = self.add("MatMul", sums, value.weight.reshape(shape).transpose(1, 0, 2))
        pooled = self.add("Add", self.add("Reshape", pooled, [1, self.width]), value.bias)
        pooled = self.add_linear(pooled, block.projection)
        hidden = self.add_linear(self.add_norm(pooled), block.mlp_input)
        hidden = self.add("Gelu", hidden, approximate=self._encoder.gelu_approximation)
        return self.add("Add", pooled, self.add_linear(hidden, block.mlp_output))

    def add_views(
        self, pooled: str, block_outputs: list[str], inner_views: Sequence[View], patch_count: int
    ) -> str:
        # Return `pooled` followed by each view, in the original basis and at the norm of `pooled`.
        side, grids, means = math.isqrt(patch_count), {}, []
        for view in inner_views:
            if view.depth not in grids:
                end = np.iinfo(np.int64).max
                patches = self.add("Slice", block_outputs[view.depth - 1], [-patch_count], [end])
                grids[view.depth] = self.add("Reshape", self.add_norm(patches), [side, side, -1])
            span = view.compute_span(side)
            region = self.add("Slice", grids[view.depth], [span.start] * 2, [span.stop] * 2)
            means.append(self.add("ReduceMean", region, [0, 1]))
        rows = self.add("MatMul", self.add("Concat", *means, axis=1), self.rotation.T)
        rows = self.add("Mul", self.add("LpNormalization", rows), self.add("ReduceL2", pooled))
        return self.add("Concat", pooled, self.add("Reshape", rows, [1, -1]), axis=1)

    def add_norm(self, tokens: str) -> str:
        ones = np.ones(self.width)
        return self.add("LayerNormalization", tokens, ones, epsilon=self._encoder.epsilon)

    def _add_attention(self, tokens: str, block: _Block, row: int | None) -> str:
        normed = query_input = self._add_block_norm(tokens)
        if row is not None:
            tokens, query_input = (self.add("Slice", x, [row], [row + 1]) for x in (tokens, normed))
        query_layer = _scale_output(block.query, self._head_width**-0.5)
        query = self._add_input_layer(query_input, query_layer)
        key = self._add_input_layer(normed, block.key)
        value = self._add_input_layer(normed, _rotate_output(block.value, self._head_rotation))
        query, key = self._split_heads(query, [1, 0, 2]), self._split_heads(key, [1, 2, 0])
        attention = self.add("Softmax", self.add("MatMul", query, key))
        heads = self.add("MatMul", attention, self._split_heads(value, [1, 0, 2]))
        merged = self.add("Reshape", self.add("Transpose", heads, perm=[1, 0, 2]), [-1, self.width])
        projection = _rotate_input(block.projection, self._head_rotation)
        return self._add_residual(tokens, merged, projection, follows_gelu=False)

    def _split_heads(self, rows: str, permutation: list[int]) -> str:
        split = self.add("Reshape", rows, [-1, self._encoder.head_count, self._head_width])
        return self.add("Transpose", split, perm=permutation)

    def _add_block_norm(self, tokens: str) -> str:
        if self._is_float_block:
            return self.add_norm(tokens)
        return self.add("QuantizeLinear", self.add_norm(tokens), _NORMAL_SCALE, np.uint8(128))

    def _add_input_layer(self, normed: str, layer: Layer) -> str:
        """Apply a layer to the output of `_add_block_norm`."""
        layer = _rotate_input(layer, self.rotation)
        if self._is_float_block:
            return self.add_linear(normed, layer)
        return self.add_int8_matmul(normed, _NORMAL_SCALE, 128, layer.weight, layer.bias)

    def _add_residual(self, tokens: str, rows: str, layer: Layer, *, follows_gelu: bool) -> str:
        """Add `layer(rows)` to the residual stream."""
        layer = _rotate_output(layer, self.rotation)
        if self._is_float_block:
            return self.add("Add", tokens, self.add_linear(rows, layer))
        update = self.add_dynamic_int8_linear(rows, layer, follows_gelu=follows_gelu)
        return self.add("Add", tokens, update)


def _make_rotation(width: int) -> np.ndarray:
    """Return a fixed random rotation that preserves the all-ones vector, and so layer norm."""
    columns = np.random.default_rng(0).normal(size=(2, width, width))
    columns[:, :, 0] = 1
    first, second = np.linalg.qr(columns).Q
    return (first @ second.T).astype(np.float32)


def _fold_input(layer: Layer, scale: np.ndarray, shift: np.ndarray) -> Layer:
    """Return the layer that computes `layer(x * scale + shift)`."""
    return Layer(scale[:, None] * layer.weight, shift @ layer.weight + layer.bias)


def _scale_output(layer: Layer, scale: np.ndarray | float) -> Layer:
    return Layer(layer.weight * scale, layer.bias * scale)


def _rotate_output(layer: Layer, rotation: np.ndarray) -> Layer:
    return Layer(layer.weight @ rotation, layer.bias @ rotation)


def _rotate_input(layer: Layer, rotation: np.ndarray) -> Layer:
    """Return the same function of inputs that have been rotated."""
    return Layer(rotation.T @ layer.weight, layer.bias)


class _BlockNames(NamedTuple):
    """The names of a block's weights in one format.

    Attributes:
        norms: The layer norms before attention and before the MLP.
        qkv: Three layers, or one fused layer.
        projection: Attention's output layer.
        mlp: The MLP's two layers.
        layer_scale: A template for the numbers 1 and 2. These weights are optional.
    """

    norms: tuple[str, str]
    qkv: Sequence[str]
    projection: str
    mlp: tuple[str, str] = "mlp.fc1", "mlp.fc2"
    layer_scale: str = ""


_QKV = [f"attention.attention.{name}" for name in ("query", "key", "value")]
_SIGLIP_NAMES = _BlockNames(
    ("layer_norm1", "layer_norm2"), [f"self_attn.{x}_proj" for x in "qkv"], "self_attn.out_proj"
)
_DINOV2_NAMES = _BlockNames(
    ("norm1", "norm2"), _QKV, "attention.output.dense", layer_scale="layer_scale{}.lambda1"
)
_VIT_NAMES = _BlockNames(
    ("layernorm_before", "layernorm_after"),
    _QKV,
    "attention.output.dense",
    ("intermediate.dense", "output.dense"),
)
_TIMM_NAMES = _BlockNames(("norm1", "norm2"), ["attn.qkv"], "attn.proj", layer_scale="ls{}.gamma")


class _WeightsFile:
    """Reads float32 arrays from safetensors, and tracks which have not been read.

    Args:
        directory: Contains the weights file.
    """

    def __init__(self, directory: Path) -> None:
        self.path = directory / WEIGHTS_FILE
        if not self.path.exists():
            raise ConversionError(f"the weights in {directory} are sharded")
        try:
            self._tensors = safe_open(self.path, "np")
        except SafetensorError as error:
            reason = f"{summarize_error(error)}; download {WEIGHTS_FILE} again"
            raise BncError(f"cannot load the backbone in {directory}: {reason}") from error
        self.unread_names = set(self._tensors.keys())

    def read(self, name: str) -> np.ndarray:
        self.unread_names.discard(name)
        try:
            return self._tensors.get_tensor(name).astype(np.float32, copy=False)
        except (SafetensorError, TypeError) as error:  # It is missing, or NumPy lacks its type.
            raise ConversionError(f"cannot read {name} in {self.path}") from error

    def read_parameters(self, module: str) -> tuple[np.ndarray, np.ndarray]:
        return self.read(f"{module}.weight"), self.read(f"{module}.bias")

    def read_linear(self, module: str, norm: str | None = None) -> Layer:
        # Read a linear layer, with the scale and shift of a preceding `norm` folded in.
        weight, bias = self.read_parameters(module)
        layer = Layer(weight.T, bias)
        return _fold_input(layer, *self.read_parameters(norm)) if norm else layer

    def read_blocks(self, prefix: str, block_count: int, names: _BlockNames) -> list[_Block]:
        return [self._read_block(f"{prefix}.{index}.", names) for index in range(block_count)]

    def _read_block(self, prefix: str, names: _BlockNames) -> _Block:
        qkv = [self.read_linear(prefix + name, prefix + names.norms[0]) for name in names.qkv]
        query, key, value = qkv if len(qkv) == 3 else _split_qkv(qkv[0])
        projection = self.read_linear(prefix + names.projection)
        mlp_input = self.read_linear(prefix + names.mlp[0], prefix + names.norms[1])
        mlp_output = self.read_linear(prefix + names.mlp[1])
        layer_scale = prefix + names.layer_scale
        if layer_scale.format(1) in self.unread_names:
            projection = _scale_output(projection, self.read(layer_scale.format(1)))
            mlp_output = _scale_output(mlp_output, self.read(layer_scale.format(2)))
        return _Block(query, key, value, projection, mlp_input, mlp_output)


def _split_qkv(fused: Layer) -> list[Layer]:
    return list(map(Layer, np.hsplit(fused.weight, 3), np.split(fused.bias, 3), strict=True))


def _read_vision_transformer(directory: Path, crop: tuple[int, int]) -> _VisionTransformer:
    file, config = _WeightsFile(directory), _CONFIG_DEFAULTS | read_config(directory)
    model_type = config.get("model_type")
    if model_type == "siglip":
        return _read_siglip(file, _CONFIG_DEFAULTS | config.get("vision_config", {}))
    if model_type == "dinov2":
        return _read_dinov2(file, config, crop)
    if model_type in ("vit", "deit") and config.get("hidden_act", "gelu") == "gelu":
        return _read_transformers_vit(file, config)
    if "architecture" in config:
        return _read_timm_vit(file, directory)
    raise ConversionError(f"{directory} does not contain a supported transformer")


def _read_siglip_encoder(
    file: _WeightsFile, config: dict[str, Any], tower: str, final_norm: str
) -> _Encoder:
    blocks = file.read_blocks(f"{tower}.encoder.layers", config["num_hidden_layers"], _SIGLIP_NAMES)
    norm = file.read_parameters(f"{tower}.{final_norm}")
    return _Encoder(blocks, norm, config["num_attention_heads"], "tanh")


def _read_siglip(file: _WeightsFile, config: dict[str, Any]) -> _VisionTransformer:
    head = "vision_model.head"
    weight, bias = (file.read(f"{head}.attention.in_proj_{name}") for name in ("weight", "bias"))
    query, key, value = _split_qkv(Layer(weight.T, bias))
    probe = file.read(f"{head}.probe").ravel()
    pooling = _Block(
        _fold_input(query, np.zeros_like(probe), probe),
        key,
        value,
        file.read_linear(f"{head}.attention.out_proj"),
        file.read_linear(f"{head}.mlp.fc1", f"{head}.layernorm"),
        file.read_linear(f"{head}.mlp.fc2"),
    )
    patch_embedding = file.read_parameters("vision_model.embeddings.patch_embedding")
    positions = file.read("vision_model.embeddings.position_embedding.weight")
    encoder = _read_siglip_encoder(file, config, "vision_model", "post_layernorm")
    return _VisionTransformer(patch_embedding, positions, None, encoder, pooling)


def _read_dinov2(
    file: _WeightsFile, config: dict[str, Any], crop: tuple[int, int]
) -> _VisionTransformer:
    positions = file.read("embeddings.position_embeddings")[0]
    trained_side, patch_side = round((len(positions) - 1) ** 0.5), config.get("patch_size", 14)
    grid = positions[1:].reshape(trained_side, trained_side, -1)
    grid = _resize_bicubic(grid, crop[1] // patch_side, crop[0] // patch_side)
    blocks = file.read_blocks("encoder.layer", config["num_hidden_layers"], _DINOV2_NAMES)
    encoder = _Encoder(blocks, file.read_parameters("layernorm"), config["num_attention_heads"])
    patch_embedding = file.read_parameters("embeddings.patch_embeddings.projection")
    class_token = file.read("embeddings.cls_token")[0] + positions[0]
    return _VisionTransformer(patch_embedding, np.concatenate(grid), class_token, encoder)


def _read_transformers_vit(file: _WeightsFile, config: dict[str, Any]) -> _VisionTransformer:
    # A classifier nests the encoder under its model type.
    root = "" if "layernorm.weight" in file.unread_names else f"{config['model_type']}."
    blocks = file.read_blocks(f"{root}encoder.layer", config["num_hidden_layers"], _VIT_NAMES)
    kinds = ["cls", "distillation"] if config["model_type"] == "deit" else ["cls"]
    tokens = np.concatenate([file.read(f"{root}embeddings.{kind}_token")[0] for kind in kinds])
    if any(block.query.weight.shape[1] != tokens.shape[1] for block in blocks):
        raise ConversionError("its attention width differs from its hidden size")
    positions = file.read(f"{root}embeddings.position_embeddings")[0]
    norm, epsilon = file.read_parameters(f"{root}layernorm"), config.get("layer_norm_eps", 1e-12)
    encoder = _Encoder(blocks, norm, config["num_attention_heads"], epsilon=epsilon)
    patch_embedding = file.read_parameters(f"{root}embeddings.patch_embeddings.projection")
    tokens = tokens + positions[: len(kinds)]
    return _VisionTransformer(patch_embedding, positions[len(kinds) :], tokens, encoder)


def _read_timm_vit(file: _WeightsFile, directory: Path) -> _VisionTransformer:
    from bnc.backbones.networks import load_timm_model

    class_token, positions = file.read("cls_token")[0], file.read("pos_embed")[0]
    with wrap_load_errors(directory):
        network = load_timm_model(directory)  # Its config has little more than its name.
    is_standard = type(network).__name__ == "VisionTransformer" and all(
        type(block).__name__ == "Block" and "GELU" in {type(x).__name__ for x in block.modules()}
        for block in network.blocks
    )
    if not is_standard or network.global_pool != "token":
        raise ConversionError(f"{directory} is not a standard ViT that pools its class token")
    if not network.no_embed_class:
        class_token, positions = class_token + positions[0], positions[1:]
    blocks, first = file.read_blocks("blocks", len(network.blocks), _TIMM_NAMES), network.blocks[0]
    norm = file.read_parameters("norm")
    encoder = _Encoder(blocks, norm, first.attn.num_heads, epsilon=first.norm1.eps)
    patch_embedding = file.read_parameters("patch_embed.proj")
    # Unread weights belong to steps that the graph would omit.
    if unread_names := [name for name in file.unread_names if not name.startswith("head.")]:
        raise ConversionError(f"{unread_names[0]} in {file.path} is not part of a standard ViT")
    return _VisionTransformer(patch_embedding, positions, class_token, encoder)


def _resize_bicubic(grid: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize the first two of three axes as PyTorch does: unaligned corners, no antialiasing."""
    a = -0.75  # The free parameter of Keys' cubic kernel. Pillow's is -0.5.
    for size in width, height:
        grid = grid.swapaxes(0, 1)
        centres = (np.arange(size) + 0.5) * len(grid) / size - 0.5
        rows = np.zeros((size, *grid.shape[1:]), np.float32)
        # PyTorch's order and rounding on x86. Int8 would amplify a difference in the last bit.
        for offset in (0, -1, 1, 2):
            taps = np.floor(centres).astype(int) + offset
            x = np.abs(taps - centres)[:, None, None]
            near, far = ((a + 2) * x - (a + 3)) * x * x + 1, (((x - 5) * x + 8) * x - 4) * a
            terms = np.where(x <= 1, near, far) * grid[taps.clip(0, len(grid) - 1)]
            rows = (rows + terms).astype(np.float32)
        grid = rows
    return grid
