"""The model file: one safetensors file, whose keys docs/model-file.md lists."""

import json
import os
import zlib
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from bnc._utils.files import PathLike, check_reachable
from bnc.backbones import Backbone, BackboneSource, Transform, relocate_backbone
from bnc.errors import BncError
from bnc.estimation.accuracy import Estimate
from bnc.head import Head, Layer
from bnc.history import LabelHistory
from bnc.inputs import ClassDescription
from bnc.methods.base import Weights
from bnc.model import Adaptation, AdaptationRecord, Model, OperatingPoint, TrainingRecord
from bnc.origins import CheckpointOrigin, NameOrigin, Origin
from bnc.outputs.overwrite import write_output
from bnc.statistics import DomainStatistics

FORMAT_VERSION = 3

_ORIGINS = {origin.name: origin for origin in Origin.__subclasses__()} | {Origin.name: Origin}


def save_model(model: Model, path: PathLike) -> None:
    """Write a model file atomically.

    Args:
        model: The model.
        path: The file. If it exists, it must be a model file, and have no label that `model` lacks.
    """
    tensors, description = _encode_tensors(model), describe_model(model)
    description["checksum"] = _compute_checksum(description, tensors)
    # One key, because safetensors writes several in no fixed order.
    content = safetensors.numpy.save(tensors, metadata={"bnc": json.dumps(description)})
    with write_output(path, "model") as temporary_path:
        temporary_path.write_bytes(content)
        check_labels_kept(model.history, path)


def check_labels_kept(history: LabelHistory, path: PathLike) -> None:
    """Refuse to replace a model file that holds other labels than those of `history`.

    Args:
        history: The labels of the model that would replace it.
        path: The file, which need not exist.

    Raises:
        BncError: If it has a label that `history` lacks, and did not withdraw.
    """
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            fingerprints = file.get_tensor("learnt.fingerprints")
    except OSError, safetensors.SafetensorError:  # It has no labels, or is not a model file.
        return
    if missing_count := history.count_missing(fingerprints):
        raise BncError(
            f"will not replace {path}: the new model lacks {missing_count} of its "
            f"{len(fingerprints)} labels; give them with --labels, start from it as MODEL, "
            "choose another name or delete it"
        )


def load_model(
    path: PathLike, backbone: BackboneSource | None = None, preprocess: Transform | None = None
) -> Model:
    """Read a model file of any released format.

    Args:
        path: The file.
        backbone: The model's backbone, if it is an `nn.Module` or a directory that has moved.
        preprocess: The transform of an `nn.Module`.

    Returns:
        The model.

    Raises:
        BncError: If the file is not an intact model file, or `backbone` has other weights.
    """
    description, tensors = _read_file(path)
    _migrate_format(description, tensors)
    model = _decode_model(description, tensors)
    if backbone is None:
        return model
    if (relocated := relocate_backbone(model.backbone, backbone, preprocess)) is None:
        name = backbone if isinstance(backbone, str | os.PathLike) else type(backbone).__name__
        raise BncError(f"{path} was trained on other weights than those of {name}")
    return replace(model, backbone=relocated)


def describe_model(model: Model) -> dict[str, Any]:
    """Encode everything but the arrays.

    Args:
        model: The model.

    Returns:
        The file's description without its checksum, as `bnc info --json` prints it.
    """
    training, adaptation, summary = model.training, model.adaptation, None
    if adaptation and adaptation.summary:
        summary = {"date": adaptation.date, **adaptation.summary.to_json()}
        summary["n_measured"] = adaptation.summary.estimate.n_labelled
    return {
        "format_version": FORMAT_VERSION,
        "classes": model.classes.tolist(),
        "backbone": model.backbone and model.backbone.to_dict(),
        "method": training.method,
        "seed": training.seed,
        "adapted_with": adaptation and adaptation.method,
        "columns": model.feature_columns,
        "activations": [layer.activation for layer in model.head.layers],
        "n_labelled": len(model.history),
        "about": {name: entry._asdict() for name, entry in model.descriptions.items()},
        "use_names": training.use_names,
        "training": training.date and {"date": training.date, "n": training.row_count},
        "adaptation": summary,
        "taught_unknown": model.history.has_unknown,
        "origin": model.origin.name,
        "doubt": model.origin.uncertainty,
        "operating_point": model.operating_point and model.operating_point.to_json(),
    }


def _encode_tensors(model: Model) -> Weights:
    history = model.history
    groups: dict[str, Any] = {
        "reference": model.source,
        "state": None if model.method_state is model.source else model.method_state,
        "setting": model.adaptation and model.adaptation.statistics,
        "taught": history.statistics,
        "statistics": model.backbone and model.backbone.statistics,
    }
    if len(history):
        groups["learnt"] = {"fingerprints": history.fingerprints, "classes": history.class_indices}
    if point := model.operating_point:
        used = point.labels
        groups["calibration"] = {"fingerprints": used.fingerprints, "classes": used.class_indices}
    for index, layer in enumerate(model.head.layers):
        groups[f"head.{index}"] = {"weight": layer.weight, "bias": layer.bias}
    tensors = {}
    for prefix, group in groups.items():
        if isinstance(group, DomainStatistics):
            group = {field.name: getattr(group, field.name) for field in fields(group)}
        for name, array in (group or {}).items():
            # safetensors copies an array's buffer, so a transposed one would be scrambled.
            tensors[f"{prefix}.{name}"] = np.asarray(array, order="C")
    return tensors


def _decode_model(description: dict[str, Any], tensors: Weights) -> Model:
    layers = (
        Layer(**_select_group(tensors, f"head.{index}"), activation=activation)
        for index, activation in enumerate(description["activations"])
    )
    backbone = description["backbone"] and Backbone.from_dict(description["backbone"])
    if batch_norm := _select_group(tensors, "statistics"):
        backbone = backbone.replace_statistics(batch_norm)
    source = _decode_statistics(tensors, "reference")
    assert source
    origin, weights = _ORIGINS[description["origin"]](None, tuple(description["doubt"])), None
    if isinstance(origin, NameOrigin | CheckpointOrigin):
        origin = replace(origin, initial=_decode_statistics(tensors, "state") or source)
    else:
        weights = _select_group(tensors, "state") or None
    training = description["training"] or {"date": None, "n": 0}
    history = LabelHistory(
        statistics=_decode_statistics(tensors, "taught"), has_unknown=description["taught_unknown"]
    )
    if entries := _select_group(tensors, "learnt"):
        history = replace(
            history, fingerprints=entries["fingerprints"], class_indices=entries["classes"]
        )
    return Model(
        classes=np.array(description["classes"]),
        backbone=backbone,
        head=Head(tuple(layers)),
        source=source,
        training=TrainingRecord(
            method=description["method"],
            seed=description["seed"],
            use_names=description["use_names"],
            weights=weights,
            row_count=training["n"],
            date=training["date"],
        ),
        origin=origin,
        descriptions={name: ClassDescription(**x) for name, x in description["about"].items()},
        feature_columns=description["columns"],
        adaptation=_decode_adaptation(description, tensors),
        history=history,
        operating_point=_decode_operating_point(description["operating_point"], tensors),
    )


def _decode_operating_point(
    record: dict[str, Any] | None, tensors: Weights
) -> OperatingPoint | None:
    if not record:
        return None
    labels = LabelHistory(tensors["calibration.fingerprints"], tensors["calibration.classes"])
    return OperatingPoint(labels=labels, **{k: v for k, v in record.items() if k != "n_labelled"})


def _decode_adaptation(description: dict[str, Any], tensors: Weights) -> AdaptationRecord | None:
    method, record = description["adapted_with"], description["adaptation"]
    if not record:
        return method and AdaptationRecord(method, None, None, None)
    low, high = record["estimated_range"]
    estimate = Estimate(
        record["estimated_accuracy"],
        low,
        high,
        record["shift"],
        record["n_measured"],
        record["out_of_scope"],
    )
    values = {
        field.name: record[field.name] for field in fields(Adaptation) if field.name in record
    }
    summary = Adaptation(estimate=estimate, **values)
    return AdaptationRecord(method, _decode_statistics(tensors, "setting"), summary, record["date"])


def _decode_statistics(tensors: Weights, prefix: str) -> DomainStatistics | None:
    group = _select_group(tensors, prefix)
    values: dict[str, Any] = {name: x if x.ndim else x.item() for name, x in group.items()}
    return DomainStatistics(**values) if values else None


def _select_group(tensors: Weights, prefix: str) -> Weights:
    start = f"{prefix}."
    return {key.removeprefix(start): x for key, x in tensors.items() if key.startswith(start)}


def _migrate_format(description: dict[str, Any], tensors: Weights) -> None:
    """Convert the contents of a file of any released format to the current one, in place."""
    if description["format_version"] == 1:
        description |= {"use_names": True, "origin": "images", "about": {}, "doubt": (0.0, 0.0)}
        description |= {"training": None, "adaptation": None, "taught_unknown": False}
    description.setdefault("operating_point", None)
    if (fingerprints := tensors.get("learnt.fingerprints")) is not None:  # It may lack file sizes.
        padding = (0, 0), (0, 3 - fingerprints.shape[1])
        tensors["learnt.fingerprints"] = np.pad(fingerprints, padding)


def _read_file(path: PathLike) -> tuple[dict[str, Any], Weights]:
    """Return the description and the arrays, exactly as they were written."""
    check_reachable(path)
    if not Path(path).is_file():
        problem = "is a directory, not a model file" if Path(path).is_dir() else "does not exist"
        raise BncError(f"{path} {problem}")
    with Path(path).open("rb") as raw:
        start = raw.read(9)
    try:
        with safetensors.safe_open(path, framework="numpy") as file:
            description, names = _parse_description(path, file.metadata() or {}), file.keys()
            tensors = {name: file.get_tensor(name) for name in names}
    except (safetensors.SafetensorError, TypeError) as error:
        # The format starts with an eight-byte length, followed by a JSON object.
        if start[8:] == b"{" or not start[2:8].strip(b"\0"):
            raise BncError(f"{path} is truncated or damaged: copy it again") from error
        raise BncError(f"{path} is not a bnc model, nor any safetensors file") from error
    if description.pop("checksum", None) != _compute_checksum(description, tensors):
        raise BncError(f"{path} is damaged or was edited, as its checksum shows: copy it again")
    return description, tensors


def _parse_description(path: PathLike, metadata: dict[str, str]) -> dict[str, Any]:
    if "bnc" not in metadata:
        raise BncError(f"{path} is a safetensors file, but not a bnc model")
    try:
        description = json.loads(metadata["bnc"])
        version = int(description["format_version"])
    except (KeyError, TypeError, ValueError) as error:
        raise BncError(f"{path} is damaged: its description cannot be parsed") from error
    if version > FORMAT_VERSION:
        raise BncError(
            f"{path} has the newer format {version}, and this bnc reads up to {FORMAT_VERSION}: "
            "upgrade bnc-adapt"
        )
    return description


def _compute_checksum(description: dict[str, Any], tensors: Weights) -> int:
    """Cover the values too, since no check of shapes would detect a changed weight."""
    layout = {name: [array.dtype.name, array.shape] for name, array in tensors.items()}
    checksum = zlib.crc32(json.dumps([description, layout], sort_keys=True).encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return checksum
