"""The building and caching of C."""

import subprocess

import pytest
import torch

from minidynamo.codegen import check_available
from minidynamo.codegen.c import c_library
from minidynamo.codegen.c.c_prelude import PRELUDE
from minidynamo.errors import BackendUnavailableError

pytestmark = pytest.mark.needs("codegen.c")  # And so a compiler.


class TestC:
    SOURCE = "int store(float *x, int threads) { *x = %d; return !threads; }"

    @pytest.fixture
    def builds(self, tmp_path, monkeypatch):
        """The sources that were really built, with an empty cache."""
        monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", str(tmp_path))
        built, build = [], c_library._build
        monkeypatch.setattr(
            c_library, "_build", lambda *args: built.append(args[0]) or build(*args)
        )
        return built

    def run(self, number):
        x = torch.zeros(1)
        c_library.Library(self.SOURCE % number).kernel("store", tensors=1)(x)
        return x.item()

    def test_a_library_is_built_once_for_each_source_compiler_and_processor(
        self, builds, monkeypatch
    ):
        assert [self.run(1), self.run(1), self.run(2), len(builds)] == [1, 1, 2, 2]
        monkeypatch.setenv("CC", f"{c_library.find_compiler()[0]} -DOTHER")
        assert [self.run(1), len(builds)] == [1, 3]
        monkeypatch.setattr(c_library, "_processor", lambda: ["another"])
        assert [self.run(1), self.run(1), len(builds)] == [1, 1, 4]

    def test_a_damaged_entry_is_rebuilt(self, builds, tmp_path):
        self.run(3)
        (library,) = tmp_path.glob("*/*")
        half = library.read_bytes()[:2000]
        library.unlink()  # This process has the old file mapped.
        library.write_bytes(half)
        assert [self.run(3), self.run(3), len(builds)] == [3, 3, 2]

    def test_a_cache_that_cannot_be_written_is_done_without(self, builds, tmp_path, monkeypatch):
        (tmp_path / "file").touch()
        monkeypatch.setenv("MINIDYNAMO_CACHE_DIR", str(tmp_path / "file" / "cache"))
        assert self.run(4) == 4

    def test_a_missing_or_broken_compiler_is_a_clear_error(self, builds, monkeypatch):
        monkeypatch.setenv("CC", "no-such-compiler")
        with pytest.raises(BackendUnavailableError, match="no-such-compiler.*Install gcc or clang"):
            check_available("c")
        monkeypatch.setenv("CC", "false")
        with pytest.raises(BackendUnavailableError, match="cannot build a shared library"):
            self.run(5)

    def test_a_graph_is_one_build_without_warnings(self, checker, builds, tmp_path):
        def function(x, n):
            rows = x.softmax(1) @ x.t(), x.half().log_softmax(0), x.argmax(), x.var(0), x[0, 0] + 1
            return *rows, n // 3, (n.byte() % 5).sign(), (n > 0) & ~(n > 2), n.abs() << 2, n.isnan()

        compiled = checker("c")(
            function, torch.randn(600, 300), torch.arange(9), unfused=["mm"], slack=20
        )
        (source,) = builds
        assert len(compiled.kernels) > 4
        (tmp_path / "prelude.h").write_text(PRELUDE)
        (tmp_path / "kernels.c").write_text(source)
        flags = ["-fopenmp", "-fsyntax-only", "-Wall", "-Wextra", "-Werror"]
        subprocess.run([*c_library.find_compiler(), *flags, tmp_path / "kernels.c"], check=True)
