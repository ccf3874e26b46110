import errno
import os
from dataclasses import replace

import pytest

import bnc
from bnc._utils.files import atomic_write_directory
from bnc.backbones import resolve_backbone
from bnc.backbones.weights import get_weights_directory
from bnc.errors import BncError


@pytest.fixture
def inaccessible(tmp_path, monkeypatch):
    """Emulate mode 000, which does not apply to the superuser."""
    directory, real_stat = tmp_path / "inaccessible", os.stat
    directory.mkdir()

    def stat(path, **options):
        if str(path).startswith(f"{directory}{os.sep}"):
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return real_stat(path, **options)

    monkeypatch.setattr(os, "stat", stat)
    return directory


@pytest.mark.parametrize("read", [bnc.load, resolve_backbone, bnc.Classifier.from_pretrained])
def test_path_in_an_inaccessible_directory_reports_permission_denied(read, inaccessible):
    with pytest.raises(BncError, match=r"cannot read .*model: Permission denied"):
        read(inaccessible / "model")


@pytest.mark.parametrize("read", [resolve_backbone, bnc.Classifier.from_pretrained])
def test_inaccessible_weights_directory_reports_permission_denied(read, inaccessible):
    with pytest.raises(BncError, match=r"cannot read .*config\.json: Permission denied"):
        read(inaccessible)


def test_inaccessible_saved_backbone_is_not_reported_as_missing(tiny_backbone, inaccessible):
    with pytest.raises(BncError, match="Permission denied"):
        get_weights_directory(
            replace(resolve_backbone(tiny_backbone), location=str(inaccessible / "model"))
        )


@pytest.mark.parametrize("failing_call", [1, 2])
def test_directory_is_kept_if_the_check_fails_before_or_after_the_block(tmp_path, failing_call):
    directory, calls = tmp_path / "out", []
    directory.mkdir()
    (directory / "old").touch()

    def check_directory():
        calls.append(None)
        if len(calls) == failing_call:
            raise BncError("rejected")

    with pytest.raises(BncError), atomic_write_directory(directory, check_directory) as new:
        (new / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "old"]
    with atomic_write_directory(directory, check_directory) as new:
        (new / "new").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "new"]
