"""Adaptation methods by name. To add one, subclass `base.Method` and list it in `_REGISTRY`."""

import importlib
from typing import TYPE_CHECKING

from bnc._utils.runtime import require_torch
from bnc.errors import BncError

if TYPE_CHECKING:
    from bnc.methods.base import Method

# The module, class and constructor arguments. Modules are imported on use, as some need PyTorch.
_REGISTRY: dict[str, tuple[str, str, dict[str, object]]] = {
    "auto": ("auto", "AutoMethod", {}),
    "bnc": ("paper", "BncMethod", {}),
    "cotrained": ("paper", "CotrainedMethod", {}),
    "logistic": ("baselines", "LogisticMethod", {}),
    "no-bn": ("paper", "BncMethod", {"bn2": False}),
    "none": ("baselines", "NoAdaptation", {}),
    "shot": ("shot", "ShotMethod", {}),
}
METHOD_NAMES = tuple(_REGISTRY)
DEFAULT_METHOD = "auto"
NO_ADAPTATION = "none"


def get_method(name: str) -> Method:
    """Construct a method with its default hyperparameters.

    Args:
        name: One of `METHOD_NAMES`.

    Returns:
        The method.

    Raises:
        BncError: If `name` is unknown, or the method needs PyTorch and it is not installed.
        ModuleNotFoundError: If any other dependency of the method is missing.
    """
    if name not in _REGISTRY:
        raise BncError(f"unknown method {name!r}; choose from {', '.join(METHOD_NAMES)}")
    module_name, class_name, arguments = _REGISTRY[name]
    try:
        module = importlib.import_module(f"{__name__}.{module_name}")
    except ModuleNotFoundError:
        require_torch(f"the method {name}")
        raise
    return getattr(module, class_name)(**arguments)
