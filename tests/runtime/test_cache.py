"""Compiled code is loaded only from a private cache, and only if it is intact."""

import os
import tempfile
from pathlib import Path

import pytest
import torch

from gpusim.runtime import code_cache
from gpusim.runtime.kernels import cpu
from gpusim.runtime.kernels.kernel import map_kernel


@pytest.fixture
def builds(tmp_path, monkeypatch):
    """Returns a function that runs a kernel as a new process would, and says how many it built."""
    monkeypatch.setenv(code_cache.VARIABLE, str(tmp_path))
    build, built = cpu._build, []
    monkeypatch.setattr(cpu, "_build", lambda text: built.append(text) or build(text))

    def run():
        built.clear()
        code_cache._private.cache_clear()
        assert map_kernel(lambda x: (x * 2,))(torch.ones(4))[0].tolist() == [2] * 4
        return len(built)

    return run


@pytest.mark.parametrize("damage", [lambda data: data[:100], lambda data: b"", lambda data: data[:-9] + b"\1" * 9])
def test_a_kernel_is_built_once_and_again_when_it_is_damaged(builds, tmp_path, damage):
    assert [builds(), builds()] == [1, 0]
    (path,) = (tmp_path / "gpusim").iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert [builds(), builds()] == [1, 0]


def test_nothing_is_loaded_that_others_could_have_written(builds, tmp_path, caplog, monkeypatch):
    builds()
    next((tmp_path / "gpusim").iterdir()).chmod(0o666)
    assert builds() == 1 and not caplog.records
    (tmp_path / "gpusim").chmod(0o777)
    assert builds() == 1 and "other users can write" in caplog.text
    (tmp_path / "gpusim").chmod(0o700)
    assert builds() == 0
    monkeypatch.setattr(os, "getuid", lambda: tmp_path.stat().st_uid + 1)
    assert builds() == 1


def test_the_default_cache_is_the_user_s_own_even_after_torch_has_named_its_own(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv(code_cache.VARIABLE, str(Path(tempfile.gettempdir(), "torchinductor_me")))
    assert (
        code_cache.cache_folder() == tmp_path / "gpusim" and code_cache.cache_folder().stat().st_mode & 0o777 == 0o700
    )


def test_with_nowhere_to_write_it_still_runs(builds, tmp_path, caplog):
    (tmp_path / "gpusim").touch()
    assert builds() == 1 and "compiled code is not kept" in caplog.text


def test_a_library_s_damaged_file_is_removed_before_it_can_be_loaded(tmp_path, monkeypatch):
    monkeypatch.setenv(code_cache.VARIABLE, str(tmp_path))
    folder = Path(code_cache.library_folder("library"))
    folder.mkdir()
    for name in ("damaged.so", "intact.so"):
        (folder / name).write_text("code")
    code_cache._record(folder, folder.with_suffix(".json"))  # A run does this as it ends.
    (folder / "damaged.so").write_text("co")
    code_cache._checked.cache_clear()
    assert [path.name for path in Path(code_cache.library_folder("library")).iterdir()] == ["intact.so"]
