"""An output replaces only an earlier output of its own kind."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from PIL import Image

from bnc._utils.files import make_temporary_path
from bnc.benchmark.tables import write_results
from bnc.errors import BncError
from bnc.export import export_onnx
from bnc.inputs.dataset import Dataset
from bnc.outputs.overwrite import check_output, write_output
from bnc.outputs.tables import write_features, write_labels, write_predictions
from bnc.serialization import load_model, save_model

MODEL = load_model(Path(__file__).parents[1] / "fixtures/format-1-auto.safetensors")
RESULT = {"source": "a", "target": "b", "method": "none", "scenario": "full", "seed": 0, "draw": 0}
RESULT |= {"n": 1, "accuracy": 1.0, "calibration_error": 0.0}
ROWS = Dataset(["a"], features=np.ones((1, 2), np.float32), backbone={"name": "tiny"})


def write_example_predictions(file, top_k=1):
    rows = np.array([[0.75, 0.25], [np.nan, np.nan], [0, 1]])
    write_predictions(file, ["a.png", "b.png", "c.png"], rows, ["cat", "dog"], top_k=top_k)


WRITERS = {
    "model": (lambda file: save_model(MODEL, file), [".safetensors"]),
    "predictions": (write_example_predictions, [".csv", ".tsv", ".jsonl", ".parquet"]),
    "label form": (lambda file: write_labels(file, ["a.png"], [None]), [".csv", ".tsv"]),
    "features": (lambda file: write_features(file, ROWS), [".npz", ".parquet"]),
    "export": (lambda file: export_onnx(MODEL, file), [".onnx"]),
    "benchmark results": (lambda file: write_results(file, [RESULT]), [".csv", ".json"]),
}
OUTPUTS = [(kind, "out" + suffix) for kind, (_, suffixes) in WRITERS.items() for suffix in suffixes]


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BNC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)


def delete_records():
    """Emulate a file from an earlier version, or from another machine."""
    shutil.rmtree("cache", ignore_errors=True)


@pytest.mark.parametrize(("kind", "file"), OUTPUTS)
def test_output_is_replaced_only_by_its_own_kind(kind, file):
    Path(file).touch()
    for _ in range(2):
        WRITERS[kind][0](file)
    delete_records()
    check_output(file, kind=kind)
    for other in {*WRITERS, "report"} - {kind}:
        with pytest.raises(BncError, match=f"will not replace {file}: it is not"):
            check_output(file, kind=other)
    Path(file).chmod(0o444)
    with pytest.raises(BncError, match="read-only"):
        check_output(file, kind=kind)


@pytest.mark.parametrize(("kind", "file"), [pair for pair in OUTPUTS if pair[0] != "export"])
def test_no_writer_replaces_a_user_file(kind, file):
    Image.new("RGB", (8, 8)).save("photo.jpg")
    Path("typed.csv").write_text("path,label\na.png,cat\nb.png,\n")
    Path("other.json").write_text('[{"accuracy": 1}]')
    np.savez("other.npz", X=np.ones((1, 2)), y=[0], paths=["a"])
    pq.write_table(pa.table({"path": ["a"], "features": [[1.0]]}), "other.parquet")
    safetensors.numpy.save_file({"w": np.ones(1)}, "other.safetensors", {"format": "pt"})
    for user_file in [Path("photo.jpg"), Path("typed.csv"), *Path().glob("other.*")]:
        shutil.copyfile(user_file, file)
        with pytest.raises(BncError, match="will not replace"):
            WRITERS[kind][0](file)
        assert Path(file).read_bytes() == user_file.read_bytes()
    assert not list(Path().glob(".*"))


@pytest.mark.parametrize("edited", ["p.csv", "copy.csv"])
def test_predictions_with_a_corrected_label_are_kept(edited):
    write_example_predictions("p.csv")
    Path(edited).write_text(Path("p.csv").read_text().replace("cat", "dog"))
    with pytest.raises(BncError, match="were edited"):
        write_example_predictions(edited)


@pytest.mark.parametrize(
    ("old", "new"),
    [(b"\n", b"\r\n"), (b"b.png,", b"b.png,cat"), (b"a.png,cat", b"a.png,dog"), (b"1.0", b"1")],
)
def test_edits_are_detected_without_a_record(old, new):
    write_example_predictions("p.csv", top_k=2)
    delete_records()
    check_output("p.csv", kind="predictions")
    Path("p.csv").write_bytes(Path("p.csv").read_bytes().replace(old, new))
    with pytest.raises(BncError, match="will not replace"):
        write_example_predictions("p.csv")


def test_file_created_during_the_write_is_kept():
    with pytest.raises(BncError, match="not a bnc report"):  # noqa: SIM117
        with write_output("r.html", "report") as temporary:
            temporary.write_text("<title>bnc report</title>")
            Path("r.html").write_text("<title>Mine</title>")
    assert "Mine" in Path("r.html").read_text()


@pytest.mark.skipif(os.name != "posix", reason="asks whether a process is alive")
def test_temporary_files_are_removed_only_for_dead_processes(tmp_path):
    program = f"""
import signal
from bnc._utils.files import atomic_write
with atomic_write("m.onnx") as temporary:
    temporary.write_text("half")
    signal.raise_signal({int(signal.SIGKILL)})
"""
    subprocess.run([sys.executable, "-c", program])
    assert len(list(tmp_path.glob(".*"))) == 1
    kept = {make_temporary_path(tmp_path), tmp_path / ".bnc-notes", tmp_path / ".mine.partial"}
    for file in kept:
        file.touch()
    save_model(MODEL, "m.safetensors")
    assert set(tmp_path.glob(".*")) == kept


@pytest.mark.parametrize(
    "content", ["path,label\na.png,,cat\n", "path;label\na.png;cat\n", "path,label\na.png,0\n"]
)
def test_label_form_with_any_filled_cell_is_kept(content):
    Path("form.csv").write_text(content)
    with pytest.raises(BncError, match="not a blank form"):
        write_labels("form.csv", ["a.png"], [None])


def test_blank_form_saved_by_a_spreadsheet_is_replaced():
    Path("form.csv").write_bytes(b"\xef\xbb\xbfpath;label\r\na.png;\r\n")
    write_labels("form.csv", ["b.png"], [None])
    assert Path("form.csv").read_text() == "path,label\nb.png,\n"
