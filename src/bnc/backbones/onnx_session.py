"""ONNX Runtime's sessions and errors. The library is imported on first use."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnxruntime import InferenceSession


def create_session(graph: Path | bytes, thread_count: int) -> InferenceSession:
    """Load any graph on the CPU, without logging or telemetry.

    Args:
        graph: An ONNX file, or its content.
        thread_count: The number of threads that one run uses.

    Returns:
        A new session.
    """
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # It may have been imported before bnc.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def get_runtime_errors(*others: type[Exception]) -> tuple[type[Exception], ...]:
    """List ONNX Runtime's errors for a bad graph, which share no base class.

    Args:
        *others: Further types to include.

    Returns:
        The types, for an `except` clause.
    """
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    invalid = errors.InvalidArgument, errors.InvalidGraph, errors.InvalidProtobuf
    return errors.Fail, errors.NotImplemented, errors.RuntimeException, *invalid, *others
