"""Read and write the files of `torch.save` without running any code that they name.

PyTorch's weights-only loader rejects a whole checkpoint for one NumPy scalar or `Namespace` among
its hyperparameters. Each such object is loaded as an inert placeholder instead, and saved again
as it was. Importing this module imports torch.
"""

import copyreg
import io
import pickle
import re
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace
from typing import ClassVar, Self

import torch

from bnc._utils.logging import silence_libraries, summarize_error
from bnc._utils.runtime import is_out_of_memory
from bnc.errors import BncError

_DATA_CONSTRUCTOR = re.compile(
    r"(pathlib(\._local)?\.\w*Path|datetime\.\w+|collections\.defaultdict|decimal\.Decimal"
    r"|builtins\.(range|slice|frozenset|bytes)"
    r"|numpy\.(dtype|_?core\.multiarray\.(scalar|_reconstruct)))"
)
_REMEDY = "save only its weights, with torch.save(model.state_dict(), file)"


def load_pickle(path: Path) -> object:
    """Load a file with PyTorch's weights-only unpickler, on the CPU.

    Args:
        path: A file that `torch.save` wrote.

    Returns:
        Its tensors and containers, with a placeholder for an object of any other class.

    Raises:
        BncError: If it is another kind of file, a whole module, or a pickle that calls a function.
    """
    try:
        with silence_libraries():
            is_archive = zipfile.is_zipfile(path)  # `torch.load` diagnoses any other file.
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path) if is_archive else []
            placeholders = [(_define_placeholder(name), name) for name in names]
            with torch.serialization.safe_globals(placeholders), path.open("rb") as file:
                content = torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # The unpickler has no single error type.
        if isinstance(error, PermissionError) or is_out_of_memory(error):
            raise
        raise BncError(f"cannot load {path}: {_describe_error(error)}") from error
    if isinstance(content, _Placeholder):
        raise BncError(f"{path} is a pickled {content.global_name}, which needs code; {_REMEDY}")
    return content


def dump_pickle(content: object) -> bytes:
    """Serialize a checkpoint, in which each placeholder becomes the object that it stands for.

    Args:
        content: The result of `load_pickle`, perhaps modified.

    Returns:
        The file's content. `torch.save` itself would report a full disk as an internal error.
    """
    buffer = io.BytesIO()
    torch.save(content, buffer, pickle_module=SimpleNamespace(__name__="pickle", Pickler=_Pickler))
    return buffer.getvalue()


def _describe_error(error: Exception) -> str:
    """Replace PyTorch's messages, which advise turning the weights-only loader off."""
    if isinstance(error, BncError):
        return str(error)
    if "TorchScript" in str(error):
        return f"it is TorchScript, which is code; export it to ONNX, or {_REMEDY}"
    if "not in the zipfile format" in str(error):
        return (
            "it is a bare pickle, as before PyTorch 1.6, which cannot be loaded without running "
            "code; if you trust it, load it with weights_only=False and torch.save it again"
        )
    if match := re.search(r"GLOBAL (\S+)", str(error)):
        return f"it is a pickle that can run code, through {match[1]}; {_REMEDY}"
    if isinstance(error, pickle.UnpicklingError):
        return f"it is not a PyTorch file that loads without running code; {_REMEDY}"
    return f"it is truncated, or not a PyTorch file ({summarize_error(error).split('. ')[0]})"


class _Placeholder:
    """Records the arguments and state with which a pickle would build an object.

    A call is rejected if it could have an effect when an export is later loaded in full.

    Attributes:
        global_name: The module and name of the class or function that it stands for.
    """

    global_name: ClassVar[str]
    _arguments: tuple[object, ...]
    _state: object = None
    _was_called = False

    def __new__(cls, *arguments: object) -> Self:
        instance = super().__new__(cls)
        instance._arguments = arguments
        return instance

    def __init__(self, *_: object) -> None:
        package, name = self.global_name.partition(".")[0], self.global_name.rpartition(".")[2]
        is_user_class = package not in sys.stdlib_module_names and name[:1].isupper()  # An enum.
        if not is_user_class and not _DATA_CONSTRUCTOR.fullmatch(self.global_name):
            raise BncError(f"it is a pickle that would run {self.global_name}; {_REMEDY}")
        self._was_called = True

    def __setstate__(self, state: object) -> None:
        self._state = state

    def __reduce__(self) -> tuple[object, ...]:
        if self._was_called:
            return type(self), self._arguments, self._state
        return copyreg.__newobj__, (type(self), *self._arguments), self._state  # type: ignore[attr-defined]


def _define_placeholder(global_name: str) -> type[_Placeholder]:
    return type("Placeholder", (_Placeholder,), {"global_name": global_name})


class _Pickler(pickle._Pickler):
    """Writes the original name of a placeholder's class, without importing that class."""

    def save_global(self, value: object, name: str | None = None) -> None:
        if isinstance(value, type) and issubclass(value, _Placeholder):
            module, _, class_name = value.global_name.rpartition(".")
            self.write(pickle.GLOBAL + f"{module}\n{class_name}\n".encode())  # type: ignore[attr-defined]
        else:
            super().save_global(value, name)  # type: ignore[misc]
