import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import samples

from bnc import Classifier, cli


@pytest.fixture(scope="session")
def template_directory(tmp_path_factory, tiny_backbone):
    directory = tmp_path_factory.mktemp("prepared")
    Classifier(tiny_backbone).fit(samples.write_photos(directory)[0]).save(
        directory / "studio.model"
    )
    X, y, target = samples.make_features()
    np.savez(directory / "day.npz", X=X, y=y)
    np.savez(directory / "night.npz", X=target, y=y)
    Classifier().fit(X, y).save(directory / "day.model")
    return directory


@pytest.fixture(autouse=True)
def working_directory(template_directory, tmp_path, monkeypatch):
    """A working directory with photos, feature files, and a model trained on each."""
    shutil.copytree(template_directory, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def bnc(capsys):
    """Runs a command line in this process, checks its exit status and returns what it printed."""

    def run_command(line, status=0):
        capsys.readouterr()
        actual, printed = cli.run(shlex.split(line)), capsys.readouterr()
        assert actual == status, printed.err
        return printed

    return run_command


@pytest.fixture
def process():
    """Runs a command line in a process of its own, after the Python in `before`."""

    def run_process(line, before="", **options):
        program = f"{before}\nfrom bnc.cli import main\nmain()"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        return subprocess.run([sys.executable, "-c", program, *shlex.split(line)], **options)

    return run_process
