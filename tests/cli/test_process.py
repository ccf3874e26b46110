"""Behaviour that needs a subprocess: imports, signals, pipes and shell completion."""

import os
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

LIST_IMPORTS = "import atexit, sys; atexit.register(lambda: print(*sys.modules, file=sys.stderr))"
HEAVY_MODULES = {
    "torch",
    "sklearn",
    "scipy",
    "timm",
    "transformers",
    "pyarrow",
    "matplotlib",
    "ray",
}


def test_help_imports_no_heavy_library(process):
    imported = set(process("--help", LIST_IMPORTS, check=True).stderr.split())
    assert "typer" in imported
    assert not imported & {*HEAVY_MODULES, "numpy", "PIL", "onnxruntime"}


def test_predicting_a_new_image_imports_only_the_runtime(process):
    result = process("predict studio.model photos/field/red/0.png -k 2", LIST_IMPORTS, check=True)
    assert ",red," in result.stdout
    assert not set(result.stderr.split()) & HEAVY_MODULES


@pytest.mark.parametrize(
    "line", ["train day.npz -o new.model", "adapt day.model night.npz -o new.model"]
)
def test_auto_on_features_imports_neither_torch_nor_scikit_learn(process, line):
    imported = set(process(line, LIST_IMPORTS, check=True).stderr.split())
    assert imported & HEAVY_MODULES == {"scipy"}


def test_a_message_appears_once_even_if_a_dependency_sets_up_logging(process):
    result = process("info missing", "import logging; logging.basicConfig()")
    assert (result.returncode, result.stderr) == (2, "error: missing does not exist\n")


@pytest.mark.parametrize("line", ["predict day.model night.npz", "info day.model"])
def test_a_closed_pipe_prints_no_error(process, line):
    reader, writer = os.pipe()
    os.close(reader)
    result = process(line, stdout=writer)
    os.close(writer)
    assert (result.returncode, result.stderr) == (1, "")


@pytest.mark.parametrize(
    ("sent", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -signal.SIGKILL)]
)
def test_a_signal_during_writing_prints_no_error_and_keeps_the_old_output(process, sent, status):
    Path("out.csv").touch()
    send_signal = f"import os, signal; os.fsync = lambda _: signal.raise_signal({int(sent)})"
    # A test run started in the background inherits an ignored SIGINT.
    send_signal += "; signal.signal(signal.SIGINT, signal.default_int_handler)"
    result = process("predict day.model night.npz -o out.csv", send_signal)
    assert (result.returncode, result.stderr) == (status, "")
    assert Path("out.csv").read_text() == ""


@pytest.mark.parametrize("command", ["predict", "adapt"])
def test_a_full_disk_leaves_the_old_output_and_nothing_else(process, working_directory, command):
    Path("out.csv").touch()
    before = set(working_directory.iterdir())
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    result = process(f"{command} day.model night.npz -o out.csv", limit_file_size)
    assert result.returncode == 2
    assert result.stderr.splitlines()[-1] == "error: cannot write out.csv: File too large"
    assert (Path("out.csv").read_text(), set(working_directory.iterdir())) == ("", before)


def test_a_write_error_on_standard_output_prints_one_line(process):
    limit_file_size = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))"
    with Path("out.txt").open("w") as file:
        result = process("info day.model", limit_file_size, stdout=file)
    assert (result.returncode, result.stderr) == (2, "error: File too large\n")


def test_any_class_name_prints_in_any_locale(process, bnc, tiny_backbone):
    Path("photos/studio/red").rename("photos/studio/猫")
    bnc(f"train photos/studio -o out.model --backbone {tiny_backbone}")
    result = process("info out.model", env=os.environ | {"PYTHONIOENCODING": "ascii"}, check=True)
    assert r"\u732b" in result.stdout


@pytest.mark.parametrize(
    ("prefix", "completion"),
    [
        ("bnc pre", "predict"),
        ("bnc adapt --unk", "--unknown"),
        ("bnc train x --method co", "cotrained"),
        ("bnc embed x --backbone res", "resnet50"),
        ("bnc predict a b --precision in", "int8"),
    ],
)
def test_bash_completes_commands_options_and_names(prefix, completion):
    script = f"""
        eval "$(bnc --show-completion; :)"
        COMP_WORDS=({prefix}) COMP_CWORD={len(prefix.split()) - 1}
        _bnc_completion bnc
        echo "${{COMPREPLY[@]}}"
    """
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    result = subprocess.run(
        ["bash", "-c", script], env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert result.stdout.split() == [completion], result.stderr


@pytest.mark.parametrize("module", ["typer", "bnc.cli.model_commands", "numpy"])
def test_sigint_during_start_up_prints_no_error(process, module):
    interrupt = f"""
import signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)
class Interrupting:
    def find_spec(self, name, *_):
        try:
            name == {module!r} and signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            raise ImportError("initialization failed")  # As a compiled module reports it.
sys.meta_path.insert(0, Interrupting())
"""
    result = process("predict day.model night.npz", interrupt)
    assert (result.returncode, result.stderr) == (130, "")


def test_a_terminated_run_leaves_no_partial_file(process, working_directory):
    before = set(working_directory.iterdir())
    send_signal = "import os, signal; os.fsync = lambda _: signal.raise_signal(signal.SIGTERM)"
    result = process("predict day.model night.npz -o out.csv", send_signal)
    assert (result.returncode, result.stderr, set(working_directory.iterdir())) == (143, "", before)


@pytest.mark.parametrize(
    "error",
    [
        MemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 9 bytes"),
        Exception("[ONNXRuntimeError] : 6 : RUNTIME_EXCEPTION : std::bad_alloc"),
        ImportError("libblas.so: failed to map segment from shared object"),
    ],
)
def test_an_out_of_memory_error_prints_one_line(bnc, monkeypatch, error):
    def raise_error(*_, **__):
        raise error

    monkeypatch.setattr("bnc.head.Head.compute_probabilities", raise_error)
    (line,) = bnc("predict day.model night.npz", 2).err.splitlines()
    assert line.startswith("error: ran out of memory")
