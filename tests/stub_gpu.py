"""Triton's real argument binder and compiler, with no GPU. Its interpreter skips both."""

import ptx
import triton
from triton.backends.compiler import GPUTarget

from minidynamo.codegen.triton import triton_launch


class StubDriver:
    """A T4, which is the oldest GPU that a student is likely to be given."""

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 75, 32)


class StubGpu:
    """Compiles each launch. Then the interpreter runs it, or with `emulates`, its PTX is run."""

    def __init__(self, monkeypatch):
        self.emulates = False
        self.launches = []
        """The grid, the constants and what Triton compiled, of each."""
        self._interpret = triton_launch._interpret
        monkeypatch.setattr(triton.runtime.driver, "_active", StubDriver())
        monkeypatch.setattr(triton_launch, "_interpret", self.launch)

    def launch(self, kernel, grid, arguments, constants):
        options = constants | triton_launch.GPU_OPTIONS
        built = kernel.run(*arguments, grid=grid, warmup=True, **options)
        assert built.asm["cubin"]
        self.launches.append((grid, constants, built))
        if self.emulates:
            ptx.emulate(built, grid, arguments)
        else:
            self._interpret(kernel, grid, arguments, constants)
