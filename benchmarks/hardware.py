"""Describe the machine that a table is measured on."""

import platform
import re
from pathlib import Path

from bnc._utils.runtime import count_available_cores

# The first that a CPU has decides how fast int8 is, and how it rounds.
_INSTRUCTION_SETS = {"avx512_vnni": "AVX-512 VNNI", "avx_vnni": "AVX-VNNI", "avx2": "AVX2"}


def describe_hardware() -> str:
    """Return a description such as "2 cores of AMD EPYC with AVX2"."""
    model = _read_cpu_field("model name") or platform.processor() or platform.machine()
    description = f"{count_available_cores()} cores of {model}"
    if flag := _find_instruction_set():
        description += f" with {_INSTRUCTION_SETS[flag]}"
    return description


def get_cpu_family() -> str:
    """Return "vnni", "avx2" or else the architecture. Each family has its own timing tables."""
    return (_find_instruction_set() or platform.machine()).rpartition("_")[2]


def get_python_version() -> str:
    """Return the major and minor version."""
    return ".".join(platform.python_version_tuple()[:2])


def _find_instruction_set() -> str | None:
    flags = _read_cpu_field("flags").split()
    return next((flag for flag in _INSTRUCTION_SETS if flag in flags), None)


def _read_cpu_field(name: str) -> str:
    file = Path("/proc/cpuinfo")
    match = file.exists() and re.search(rf"^{name}\s*: (.*)", file.read_text(), re.MULTILINE)
    return match[1] if match else ""
