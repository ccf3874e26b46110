"""Format paths and commands for a page. A report may be shared, so it has no absolute path."""

# Paths stay strings here: constructing a Path for each of a million rows takes seconds.
# ruff: noqa: PTH100, PTH117, PTH120

import os
import re
import shlex
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from bnc._utils.files import PathLike


@dataclass(frozen=True)
class Invocation:
    """The command-line arguments that named the model and the data. Empty for a library call.

    Attributes:
        model_file: The `MODEL` argument.
        data: The `DATA` arguments.
        options: The options needed to read the same data again.
    """

    model_file: PathLike | None = None
    data: Sequence[PathLike] = ()
    options: Sequence[str] = ()


class PathFormatter:
    """Makes paths relative to a base directory, normally the working directory.

    A relative path through the file system's root would reveal the absolute path. In that case the
    base is the common directory of the model and the data, if they have one.

    Args:
        invocation: The command-line arguments.
        row_paths: The path of every row.

    Attributes:
        uses_working_directory: Whether the base is the working directory.
        model_path: The model file relative to the base, or None.
        model_name: The model file's name, or None.
    """

    uses_working_directory: bool
    model_path: str | None
    model_name: str | None

    def __init__(self, invocation: Invocation, row_paths: Sequence[str]) -> None:
        self._invocation, model_file = invocation, invocation.model_file
        arguments = filter(None, [model_file, *invocation.data])
        directories = {os.path.dirname(os.path.abspath(path)) for path in arguments}
        self._base = working_directory = str(Path.cwd())
        if not _share_top_level([working_directory, *directories]) and _share_top_level(
            directories
        ):
            self._base = os.path.commonpath(directories)
        self.uses_working_directory = self._base == working_directory
        self.model_path = self._format_argument(model_file) if model_file else None
        self.model_name = Path(model_file).name if model_file else None

        # Rows under another top-level directory are relative to their common directory's parent.
        groups: dict[str, list[str]] = {}
        for directory in map(os.path.abspath, set(map(os.path.dirname, row_paths))):
            groups.setdefault(_get_top_level(directory), []).append(directory)
        self._bases = {top: os.path.dirname(os.path.commonpath(groups[top])) for top in groups}
        self._bases[_get_top_level(self._base)] = self._base

    @property
    def base_directory(self) -> Path:
        """The directory that paths are relative to, and that commands run in."""
        return Path(self._base)

    @property
    def data_name(self) -> str | None:
        """A short description of the `DATA` arguments, or None if there are none."""
        if not (data := self._invocation.data):
            return None
        name = self._format_argument(data[0])
        if name.startswith(os.curdir):
            name = Path(data[0]).resolve().name
        return f"{name} and {len(data) - 1:,} more" if data[1:] else name

    def format_row_path(self, path: str) -> str:
        """Format a row's path for the page and for a labels file.

        Args:
            path: A file's path, or the identifier of a row of features.

        Returns:
            A relative path, or the identifier unchanged.
        """
        is_relative = not os.path.isabs(path) and not path.startswith(os.pardir)
        if is_relative and (self.uses_working_directory or not os.path.lexists(path)):
            return path
        absolute = os.path.abspath(path)
        return os.path.relpath(absolute, self._bases.get(_get_top_level(absolute), self._base))

    def format_adapt_command(self, output_suffix: str, options: Sequence[str] = ()) -> str | None:
        """Build a `bnc adapt` command for the same model and data.

        Args:
            output_suffix: The text that the output's name adds to the model's, or numbers.
            options: Further options.

        Returns:
            The quoted command, to run in the base directory; None for a library call.
        """
        if not self.model_path or not self._invocation.data:
            return None
        data = [*map(self._format_argument, self._invocation.data), *self._invocation.options]
        stem = Path(self.model_path).stem.lstrip("-")
        if match := re.fullmatch(r"(.+)-(adapted|labelled)(?:-(\d+))?", stem):  # A later round.
            stem = match[1]
            output_suffix += f"-{int(match[3] or 1) + 1}" if match[2] == output_suffix else ""
        output = f"{stem}-{output_suffix}.safetensors"
        return shlex.join(["bnc", "adapt", self.model_path, *data, *options, "-o", output])

    def _format_argument(self, path: PathLike) -> str:
        try:
            relative = os.path.relpath(Path(path).expanduser(), self._base)
        except ValueError:  # `path` is on another Windows drive.
            relative = Path(path).name
        return f"./{relative}" if relative.startswith("-") else relative


def _get_top_level(absolute_path: str) -> str:
    return str(Path(*Path(absolute_path).parts[:2]))


def _share_top_level(directories: Collection[str]) -> bool:
    return len(set(map(_get_top_level, directories))) == 1
