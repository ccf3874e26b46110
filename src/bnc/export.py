"""Export a model to a form that runs without bnc: an ONNX file, a checkpoint or a module."""

import json
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from bnc._utils.files import PathLike, atomic_write_directory
from bnc._utils.logging import logger
from bnc._utils.runtime import MODEL_LIBRARIES, require_torch
from bnc.backbones import Backbone, RuntimeConfig
from bnc.backbones.checkpoint import (
    Checkpoint,
    build_classifier,
    save_checkpoint,
    save_checkpoint_file,
)
from bnc.backbones.extractor import create_extractor
from bnc.backbones.onnx_runtime import prepare_graph
from bnc.backbones.preprocessing import BLANK_IMAGE
from bnc.backbones.weights import hash_file
from bnc.errors import BncError
from bnc.head import LEAKY_SLOPE
from bnc.inputs.names import format_truncated_list
from bnc.outputs.overwrite import check_output, write_output

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch import nn

    from bnc.backbones.onnx_graph import GraphBuilder
    from bnc.model import Model

_MAX_JPEG_SIDE = 65_535  # As `decode_side`, it makes every JPEG decode at full size.
_MIN_OPSET = 13  # From this one, the operators that `export_onnx` adds have their present form.
_MANIFEST_FILE = ".bnc-export"
"""Maps each exported file to its hash, so that only an unmodified export is ever replaced."""


def export_onnx(model: Model, path: PathLike, precision: str = "auto") -> None:
    """Write one graph from `pixels`, or without a backbone from `features`, to `probabilities`.

    Args:
        model: The model to export.
        path: The output file, with the suffix `.onnx`.
        precision: The backbone's precision on a CPU: "auto", "int8" or "fp32".

    Raises:
        BncError: If `path` cannot be written, or the backbone cannot be converted.
    """
    check_output(path, "export", (".onnx",))
    import onnx

    from bnc.backbones.onnx_graph import GraphBuilder, declare_tensor

    graph, converted = GraphBuilder("classifier"), None
    if model.backbone is None:
        graph_input = declare_tensor("features", np.float32, ["batch", model.head.feature_count])
        values = graph_input.name
    else:
        converted = _upgrade_opset(
            onnx.load_from_string(_convert_backbone(model.backbone, precision))
        )
        body = converted.graph
        graph_input = onnx.ValueInfoProto(name="pixels", type=body.input[0].type)
        graph_input.type.tensor_type.shape.dim[0].dim_param = "batch"
        # Scan runs the body on one image at a time, so no output depends on the rest of the batch.
        body = onnx.compose.add_prefix_graph(body, "image/", inplace=True)
        images = graph.add("Unsqueeze", graph_input.name, [1])
        values = graph.add("Squeeze", graph.add("Scan", images, body=body, num_scan_inputs=1), [1])
        values = _add_view_selection(graph, values, model.backbone)
    for layer in model.head.layers:
        if layer.activation == "leaky_relu":
            values = graph.add("LeakyRelu", values, alpha=LEAKY_SLOPE)
        elif layer.activation == "unit_length":
            values = graph.add("LpNormalization", values)
        values = graph.add_linear(values, layer)
    graph.add("Softmax", values, output="probabilities")
    output = declare_tensor("probabilities", np.float32, ["batch", model.head.output_count])
    onnx_model = graph.build_model(graph_input, [output])
    if converted and model.backbone and model.backbone.source == "onnx":
        onnx_model.ir_version = max(onnx_model.ir_version, converted.ir_version)
        del onnx_model.opset_import[:]
        onnx_model.opset_import.extend(converted.opset_import)
        onnx_model.functions.extend(converted.functions)
    onnx.helper.set_model_props(onnx_model, _build_metadata(model))
    with write_output(path, "export") as temporary:
        temporary.write_bytes(onnx_model.SerializeToString())


def export_checkpoint(model: Model, path: PathLike) -> None:
    """Atomically write an imported classifier, as adapted, in its original format.

    Args:
        model: A model that was imported from a checkpoint and still runs on that network.
        path: A file for a model that was imported from one, and otherwise a directory. It may be
            empty, or an earlier export that is unmodified.

    Raises:
        BncError: If the model is of another kind, or `path` must not be replaced.
    """
    checkpoint, directory = _get_checkpoint(model), Path(path).resolve()
    if checkpoint.backbone.is_file:
        _export_file(checkpoint, Path(path))
        return

    def check_directory() -> None:
        if reason := _find_overwrite_conflict(directory, checkpoint.backbone):
            raise BncError(f"will not replace {directory}: {reason}; choose another path")

    with atomic_write_directory(path, check_directory) as temporary:
        save_checkpoint(checkpoint, temporary)
        (temporary / _MANIFEST_FILE).write_text(json.dumps(_compute_manifest(temporary)))


def build_module(model: Model) -> nn.Module:
    """Rebuild an imported classifier, as adapted, in PyTorch.

    Args:
        model: A model that was imported from a checkpoint and still runs on that network.

    Returns:
        A new module of the original class, in evaluation mode.

    Raises:
        BncError: If the model is of another kind.
    """
    checkpoint = _get_checkpoint(model)
    if checkpoint.backbone.source == "onnx":
        raise BncError("an ONNX graph cannot become a module; export it with checkpoint=True")
    return build_classifier(checkpoint)


def _export_file(checkpoint: Checkpoint, path: Path) -> None:
    original = Path(checkpoint.backbone.location)
    if path.exists() and original.exists() and path.samefile(original):
        raise BncError(f"will not replace {path}: the model's own weights are there")
    # Loaders select these two formats by the suffix.
    if path.suffix and {path.suffix, original.suffix} & {".onnx", ".safetensors"}:
        check_output(path, "checkpoint", (original.suffix.lower(),))
    check_output(path, "checkpoint")
    with write_output(path, "checkpoint") as temporary:
        save_checkpoint_file(checkpoint, temporary)
    logger.info("The classes, in order, are %s", format_truncated_list(checkpoint.classes or []))


def _upgrade_opset(model: ModelProto) -> ModelProto:
    """Convert an imported graph that is too old to share a file with the head."""
    from onnx.version_converter import convert_version

    if all(x.version >= _MIN_OPSET for x in model.opset_import if x.domain in ("", "ai.onnx")):
        return model
    try:
        return convert_version(model, _MIN_OPSET)
    except RuntimeError as error:
        reason = f"cannot convert the imported graph to opset {_MIN_OPSET}"
        raise BncError(f"{reason}; export it with --checkpoint instead") from error


def _convert_backbone(backbone: Backbone, precision: str) -> bytes:
    """Return the ONNX graph that embeds one image."""
    extractor = create_extractor(backbone, RuntimeConfig(precision, "cpu"))
    if backbone.source != "module":
        return prepare_graph(extractor.backbone, extractor.precision).read_bytes()
    from bnc.backbones.networks import load_network
    from bnc.backbones.torch_runtime import trace_network

    example = np.asarray(extractor.preprocess_image(BLANK_IMAGE))
    return trace_network(backbone.name, load_network(backbone), example)


def _add_view_selection(graph: GraphBuilder, rows: str, backbone: Backbone) -> str:
    """Match `embed_images`, which drops the inner views or rounds them to float16."""
    from onnx import TensorProto

    widths = backbone.restore_views().view_widths
    if not widths:
        return rows
    pooled = graph.add("Slice", rows, [0], [widths[0]], [1])
    if not backbone.views:
        return pooled
    inner = graph.add("Slice", rows, [widths[0]], [sum(widths)], [1])
    inner = graph.add("Cast", inner, to=TensorProto.FLOAT16)
    return graph.add("Concat", pooled, graph.add("Cast", inner, to=TensorProto.FLOAT), axis=1)


def _build_metadata(model: Model) -> dict[str, str]:
    metadata: dict[str, object] = {"classes": model.output_labels.tolist()}
    if backbone := model.backbone:
        metadata["backbone"] = backbone.name
        if backbone.preprocessing:
            fields = asdict(backbone.preprocessing)
            del fields["mean"], fields["std"]  # The graph normalizes.
            fields["decode_side"] = backbone.decode_side or _MAX_JPEG_SIDE
            metadata["preprocessing"] = fields
    elif model.feature_columns:
        metadata["columns"] = list(model.feature_columns)
    return {key: json.dumps(value) for key, value in metadata.items()}


def _get_checkpoint(model: Model) -> Checkpoint:
    backbone, (layer, *other_layers) = model.backbone, model.head.layers
    if not backbone or not backbone.last_layer or other_layers or layer.activation != "identity":
        raise BncError(
            "only an imported checkpoint that runs on its own network can be exported as a "
            "checkpoint or module; export this model to ONNX instead"
        )
    backbone.check_has_module()
    if backbone.source != "onnx":
        libraries = () if backbone.source == "module" else MODEL_LIBRARIES
        require_torch("exporting a checkpoint", *libraries)
    descriptions = {name: x.description for name, x in model.descriptions.items() if x.description}
    return Checkpoint(backbone, layer, list(map(str, model.output_labels)), descriptions)


def _find_overwrite_conflict(directory: Path, backbone: Backbone) -> str | None:
    """Return the reason why `directory` must not be replaced, if there is one."""
    if not directory.exists():
        return None
    if str(directory) == backbone.location:
        return "the model's own weights are there"
    if directory == Path.cwd():
        return "it is the working directory"
    if directory.is_dir() and not any(directory.iterdir()):
        return None
    with suppress(OSError, ValueError):
        if json.loads((directory / _MANIFEST_FILE).read_bytes()) == _compute_manifest(directory):
            return None
    return "it is not an untouched export"


def _compute_manifest(directory: Path) -> dict[str, str]:
    paths = (path for path in directory.iterdir() if path.name != _MANIFEST_FILE)
    return {path.name: hash_file(path).hex() for path in paths}
