"""The identity of a backbone, the options that it runs with, and the named backbones."""

import hashlib
import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from PIL import Image

from bnc._utils.arrays import compute_norms, sample_indices
from bnc._utils.files import PathLike
from bnc.backbones.preprocessing import Preprocessing
from bnc.errors import BncError

if TYPE_CHECKING:
    from torch import Tensor, nn

type BackboneSource = PathLike | nn.Module | Backbone
"""A catalogue name, a timm name, a directory of weights, or a module."""
type Transform = Callable[[Image.Image], Tensor | np.ndarray]
"""Converts one image to the input of a caller's module."""
type Pooling = Literal["pooler", "class_token", "mean_token", "mean_map"]

PRECISIONS = ("auto", "int8", "fp16", "fp32")
DEFAULT_BACKBONE = "siglip-base"

_CENTRE_MARGIN = 2 / 7  # The fraction of a grid's side that "centre" omits at each edge.
_NORM_SAMPLE_SIZE = 64
_NORM_TOLERANCE = 2e-3  # Rounding to float16 changes a norm by at most 5e-4 of its value.


class ConversionError(BncError):
    """The network runs in PyTorch, but cannot be converted to the requested ONNX graph."""


@dataclass(frozen=True)
class RuntimeConfig:
    """How a backbone runs.

    Attributes:
        precision: One of `PRECISIONS`. "auto" is int8 on a CPU and fp16 on a GPU, but fp32 for an
            imported classifier, and for a module on a CPU.
        device: "cpu", a PyTorch device such as "cuda:1", or "auto" for a GPU if one works.
    """

    precision: str = "auto"
    device: str = "auto"


@dataclass(frozen=True)
class View:
    """A range of a feature row's columns: the pooled output, or an average over an inner layer.

    Attributes:
        region: "pooled" for the network's output, or else the positions that are averaged.
        width: The number of columns.
        depth: The layer, counted from 1; 0 for the pooled output. In a transformer, it is a block
            before the last, whose patch tokens are layer-normalized with no scale or shift. In a
            ResNet, it is a stage.
    """

    region: Literal["pooled", "centre", "mean"]
    width: int
    depth: int = 0

    def compute_span(self, side: int) -> slice:
        """Locate the region in a square grid of positions.

        Args:
            side: The number of rows of the grid.

        Returns:
            The rows to average, which are also the columns.
        """
        margin = round(side * _CENTRE_MARGIN) if self.region == "centre" else 0
        return slice(margin, side - margin)


@dataclass(frozen=True)
class Backbone:
    """A frozen network. Backbones with the same pooled output are equal, whatever their path.

    Attributes:
        name: The name shown to the user.
        source: Where the weights come from: "state_dict" and "onnx" are an imported classifier's
            file. The values are part of the model file format.
        location: The hub repository, or the local directory or file. Empty for a module.
        revision: A commit of that repository, or otherwise a hash of the weights.
        preprocessing: None for a module, which has `transform` instead.
        has_text_tower: Whether it also embeds texts, in the space of its image features.
        module: A private copy of the caller's module. Not serialized.
        transform: The preprocessing of `module`. Not serialized.
        pooling: The output of a transformers model that is used as features. None selects the
            pooler if there is one and otherwise the first token, which is correct for the
            catalogue and for model files written by bnc 0.1.
        last_layer: For an imported classifier, the name of the layer whose input is the features.
            In ONNX, it is the name of that layer's output.
        architecture: For a state dict, a timm name or "torchvision/NAME".
        statistics: Batch norm buffers, by name, that override the network's own.
        statistics_digest: The SHA-256 of `statistics`, or None if there are none.
        views: The layout of a feature row: the pooled output, then inner views that are each
            scaled to its L2 norm. Empty if a row is the pooled output alone. Equality and `key`
            ignore it.
    """

    name: str = field(compare=False)
    source: Literal["hub", "folder", "module", "state_dict", "onnx"]
    location: str = field(compare=False)
    revision: str
    preprocessing: Preprocessing | None
    has_text_tower: bool = False
    module: nn.Module | None = field(default=None, compare=False, repr=False)
    transform: Transform | None = field(default=None, compare=False, repr=False)
    pooling: Pooling | None = None
    last_layer: str | None = None
    architecture: str | None = None
    statistics: Mapping[str, np.ndarray] = field(default_factory=dict, compare=False, repr=False)
    statistics_digest: str | None = None
    views: tuple[View, ...] = field(default=(), compare=False)

    @property
    def view_widths(self) -> tuple[int, ...]:
        """The width of each view, starting with the pooled output. Empty without views."""
        return tuple(view.width for view in self.views)

    @property
    def is_file(self) -> bool:
        """Whether `location` is one file."""
        return self.source in ("state_dict", "onnx")

    @property
    def key(self) -> str:
        """The prefix of this backbone's cache entries: a readable name and a hash."""
        parts = [self.revision, self.to_dict()["preprocessing"], self.pooling]
        if self.last_layer:
            parts += [self.last_layer, self.statistics_digest]
        if self.architecture:
            parts += [self.architecture]
        identity = json.dumps(parts, sort_keys=True)
        label = "".join(c if c.isalnum() or c in ".-" else "_" for c in self.name[-40:])
        return f"{label}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"

    @property
    def decode_side(self) -> int | None:
        """The minimum side at which JPEGs are decoded, or None for their full size.

        An imported classifier gets the full size, as it does in its own library.
        """
        if self.preprocessing is None or self.last_layer:
            return None
        # The margin leaves the last step of downscaling to the interpolation filter.
        return round(1.4 * max(self.preprocessing.resize))

    def drop_views(self) -> Backbone:
        """Restrict the features to the pooled output.

        Returns:
            An equal backbone without views.
        """
        return replace(self, views=())

    def restore_views(self) -> Backbone:
        """Undo `drop_views` for a catalogue backbone, which has one graph and one set of vectors.

        Returns:
            An equal backbone, with the catalogue's views if this one has none.
        """
        entry = None if self.views else find_catalogue_entry(self)
        return replace(self, views=entry.backbone.views) if entry else self

    def replace_statistics(self, statistics: Mapping[str, np.ndarray]) -> Backbone:
        """Override the batch norm buffers.

        Args:
            statistics: Buffers by name. An empty mapping restores the network's own.

        Returns:
            A backbone whose `key` depends on `statistics`, so that no stale cache entry is used.
        """
        buffers = {name: np.array(statistics[name], "<f4") for name in sorted(statistics)}
        content = b"".join(name.encode() + values.tobytes() for name, values in buffers.items())
        digest = hashlib.sha256(content).hexdigest() if buffers else None
        return replace(self, statistics=buffers, statistics_digest=digest)

    def check_has_module(self) -> None:
        """Check that a module backbone has its module, which deserialization does not restore.

        Raises:
            BncError: If the module is missing.
        """
        if self.source == "module" and self.module is None:
            raise BncError(
                f"the backbone is your own nn.Module ({self.name}), which files do not store; "
                "pass it and its transform again: bnc.load(path, backbone=..., preprocess=...). "
                "For the command, save the module as a state dict or ONNX, and `bnc import` that"
            )

    def to_dict(self) -> dict[str, Any]:
        """Serialize the identity.

        Returns:
            JSON values for every field but `module`, `transform` and `statistics`.
        """
        names = ["name", "source", "location", "revision", "preprocessing"]
        names += ["has_text_tower", "pooling"]
        if self.architecture:
            names += ["architecture"]
        if self.last_layer:
            names += ["last_layer", "statistics_digest"]
        if self.views:
            names += ["views"]
        return json.loads(json.dumps({name: getattr(self, name) for name in names}, default=asdict))

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Backbone:
        """Deserialize an identity.

        Args:
            fields: The result of `to_dict`.

        Returns:
            The backbone, without a module or statistics.

        Raises:
            BncError: If a field is missing or unknown.
        """
        try:
            preprocessing = fields["preprocessing"]
            if preprocessing is not None:
                preprocessing = Preprocessing.from_dict(preprocessing)
            views = tuple(View(**view) for view in fields.get("views", ()))
            return cls(**{**fields, "preprocessing": preprocessing, "views": views})
        except (AttributeError, KeyError, TypeError) as error:
            raise BncError(f"the description of the backbone is damaged: {error}") from error


@dataclass(frozen=True)
class CatalogueEntry:
    """A backbone with a short name, pinned to one revision of its weights.

    Attributes:
        backbone: Its identity.
        feature_count: The width of its pooled output.
        download_mb: The size of its weights, in megabytes.
        licence: The SPDX identifier of the weights' licence.
        summary: One line for `bnc backbones`.
        needs_torch: Whether its int8 graph is traced, which requires the extra `torch`.
    """

    backbone: Backbone
    feature_count: int
    download_mb: int
    licence: str
    summary: str
    needs_torch: bool = False


def find_catalogue_entry(backbone: Backbone) -> CatalogueEntry | None:
    """Look a backbone up by identity.

    Args:
        backbone: Any backbone.

    Returns:
        The entry whose backbone equals it, or None.
    """
    return next((entry for entry in _ENTRIES if entry.backbone == backbone), None)


def infer_view_widths(features: np.ndarray) -> tuple[int, ...]:
    """Recognize the rows of a catalogue backbone in an array that has no record of its backbone.

    Args:
        features: Shape `(row_count, feature_count)`.

    Returns:
        The `view_widths` that sum to `feature_count` and split each of a sample of rows into parts
        of equal norm, or `()` if the catalogue has none.
    """
    for widths in (entry.backbone.view_widths for entry in CATALOGUE.values()):
        if widths and features.shape[1:] == (sum(widths),):
            rows = features[sample_indices(len(features), _NORM_SAMPLE_SIZE, seed=0)]
            parts = np.hsplit(rows.astype(np.float64), np.cumsum(widths[:-1]))
            norms = np.hstack([compute_norms(part) for part in parts])
            if rows.any() and np.allclose(norms, norms[:, :1], rtol=_NORM_TOLERANCE, atol=0):
                return widths
    return ()


def _build_transformer_views(width: int) -> tuple[View, ...]:
    inner_views = View("centre", width, 7), View("centre", width, 10), View("mean", width, 10)
    return View("pooled", width), *inner_views


_RESNET_VIEWS = View("pooled", 2048), View("centre", 1024, 3), View("mean", 1024, 3)
_IMAGENET_MEAN, _IMAGENET_STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_ENTRIES = (
    CatalogueEntry(
        Backbone(
            "siglip-base",
            "hub",
            "google/siglip-base-patch16-224",
            "7fd15f0689c79d79e38b1c2e2e2370a7bf2761ed",
            Preprocessing((224, 224), False, (224, 224), "bicubic", (0.5,) * 3, (0.5,) * 3),
            has_text_tower=True,
            views=_build_transformer_views(768),
        ),
        feature_count=768,
        download_mb=813,
        licence="Apache-2.0",
        summary="the most accurate; also reads class names",
    ),
    CatalogueEntry(
        Backbone(
            "dinov2-small",
            "hub",
            "facebook/dinov2-small",
            "ed25f3a31f01632728cabb09d1542f84ab7b0056",
            Preprocessing((256, 256), True, (224, 224), "bicubic", _IMAGENET_MEAN, _IMAGENET_STD),
            views=_build_transformer_views(384),
        ),
        feature_count=384,
        download_mb=88,
        licence="Apache-2.0",
        summary="a small download, and faster",
    ),
    CatalogueEntry(
        Backbone(
            "resnet50",
            "hub",
            "timm/resnet50.tv_in1k",
            "78f3ecfdb38e06d9b8397f662e7ab8fee96026fa",
            Preprocessing((256, 256), True, (224, 224), "bilinear", _IMAGENET_MEAN, _IMAGENET_STD),
            views=_RESNET_VIEWS,
        ),
        feature_count=2048,
        download_mb=102,
        licence="BSD-3-Clause",
        summary="the fastest; the paper's (needs the extra `torch`)",
        needs_torch=True,
    ),
)
CATALOGUE = {entry.backbone.name: entry for entry in _ENTRIES}
