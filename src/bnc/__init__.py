"""Adapt an image classifier to a new setting from unlabelled images alone."""

import importlib
from typing import TYPE_CHECKING

from bnc.errors import BncError

if TYPE_CHECKING:
    from bnc import nn as nn
    from bnc.classifier import Classifier, load
    from bnc.features.embedding import embed
    from bnc.inputs.dataset import Data

# `nn` is left out, so that `import *` and `help(bnc)` work without torch.
__all__ = ["BncError", "Classifier", "Data", "embed", "load"]
__version__ = "0.2.0"

_LAZY_MODULES = {
    "Classifier": "bnc.classifier",
    "load": "bnc.classifier",
    "embed": "bnc.features.embedding",
    "Data": "bnc.inputs.dataset",
}


def __getattr__(name: str) -> object:
    # Imported on first use, so that `bnc --help` loads neither scikit-learn nor torch.
    if name == "nn":
        return importlib.import_module("bnc.nn")
    if name in _LAZY_MODULES:
        return getattr(importlib.import_module(_LAZY_MODULES[name]), name)
    raise AttributeError(f"module 'bnc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
