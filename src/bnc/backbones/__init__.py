"""Frozen networks that compute features from images. Importing this package loads no runtime."""

import os

from bnc.backbones.loading import relocate_backbone, resolve_backbone
from bnc.backbones.preprocessing import Preprocessing
from bnc.backbones.spec import (
    CATALOGUE,
    DEFAULT_BACKBONE,
    PRECISIONS,
    Backbone,
    BackboneSource,
    RuntimeConfig,
    Transform,
    View,
    infer_view_widths,
)

__all__ = [
    "CATALOGUE",
    "DEFAULT_BACKBONE",
    "PRECISIONS",
    "Backbone",
    "BackboneSource",
    "Preprocessing",
    "RuntimeConfig",
    "Transform",
    "View",
    "infer_view_widths",
    "relocate_backbone",
    "resolve_backbone",
]

# Both libraries send telemetry by default, and read these variables when they are imported.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
