import errno
import os
import shutil

import pytest
import torch

from minidynamo import BackendUnavailableError
from minidynamo.codegen.c import c_cache, c_library

pytestmark = pytest.mark.skipif(
    os.name != "posix" or not shutil.which("cc"), reason="needs a C compiler and file modes"
)

SOURCE = "int store(float *x, int threads) { *x = %d; return 0; }"


def run(number):
    x = torch.zeros(1)
    c_library.Library(SOURCE % number).kernel("store", tensors=1)(x)
    return x.item()


@pytest.fixture
def entry(tmp_path, monkeypatch):
    """The entry for `run(1)`, in which lies the library of `run(2)`."""
    monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", str(tmp_path / "above" / "cache"))
    run(1)
    (ours,) = tmp_path.rglob("*.so")
    ours.unlink()
    run(2)
    (theirs,) = tmp_path.rglob("*.so")
    theirs.rename(ours.parent / theirs.name)
    assert run(1) == 2
    return ours.parent


@pytest.mark.parametrize("levels_up, mode", [(0, 0o770), (1, 0o707), (1, 0o1777), (2, 0o777)])
def test_nothing_is_loaded_from_a_folder_that_others_can_write(entry, levels_up, mode):
    folder = (entry, *entry.parents)[levels_up]
    folder.chmod(mode)
    with pytest.warns(RuntimeWarning, match=f"other users can write to {folder}\\."):
        assert run(1) == 1
    assert len([*entry.iterdir()]) == 1


def test_a_library_that_others_can_write_is_built_again(entry):
    next(entry.iterdir()).chmod(0o666)
    assert run(1) == 1


def test_a_sticky_folder_may_hold_the_cache(entry):
    entry.parents[1].chmod(0o1777)
    assert run(1) == 2


def test_a_full_disk_leaves_no_file(tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(os, "replace", fail)
    assert run(3) == 3
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("typed", ["~/kernels", ' "~/kernels" ', "$HOME/kernels"])
def test_the_folder_as_people_type_it(tmp_path, monkeypatch, typed):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", typed)
    assert c_cache.entry_for(0).parent == tmp_path.resolve() / "kernels"


def test_the_default_folder_is_the_users_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", " ")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    folder = c_cache.entry_for(0).parent
    assert folder.name == "minidynamo" and folder.is_relative_to(tmp_path.resolve())


def test_the_compiler_as_people_type_it(tmp_path, monkeypatch):
    (tmp_path / "my cc").symlink_to(shutil.which("cc"))
    monkeypatch.setenv("HOME", str(tmp_path))
    for typed, meant in (
        ("~/my cc", (str(tmp_path / "my cc"),)),
        (f"'{tmp_path}/my cc' -O1", (str(tmp_path / "my cc"), "-O1")),
        (' "cc -O1" ', (shutil.which("cc"), "-O1")),
    ):
        monkeypatch.setenv("CC", typed)
        assert c_library.find_compiler() == meant
    monkeypatch.setenv("CC", "cc '")
    with pytest.raises(BackendUnavailableError, match="CC is .* No closing quotation"):
        c_library.find_compiler()
