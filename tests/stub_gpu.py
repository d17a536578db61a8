"""Triton's real argument binder and compiler, with no GPU. Its interpreter skips both."""

import ptx
import torch
import triton
from triton.backends.compiler import GPUTarget

from minidynamo.codegen.triton import triton_launch


class StubDriver:
    """A T4, which is the oldest GPU that a student is likely to be given. It runs nothing."""

    def __init__(self):
        self.utils = self
        self.started = []
        """Each kernel that it was told to run, with its grid and its arguments."""

    def get_current_device(self):
        return -1  # That of a tensor on the CPU.

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 75, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 2**16}

    def load_binary(self, name, binary, shared, device):
        return None, binary, 0, 0, 1024

    def launcher_cls(self, source, metadata):
        def run(x, y, z, stream, binary, packed, described, on_enter, on_exit, *arguments):
            plain = [each.data_ptr() if torch.is_tensor(each) else each for each in arguments]
            self.started.append((binary, (x, y, z), packed, plain))

        return run


class StubGpu:
    """Compiles each launch. Then the interpreter runs it, or with `emulates`, its PTX is run."""

    def __init__(self, monkeypatch):
        self.emulates = False
        self.launches = []
        """The grid, the constants and what Triton compiled, of each."""
        self._interpret, self._driver = triton_launch._interpret, StubDriver()
        monkeypatch.setattr(triton.runtime.driver, "_active", self._driver)
        monkeypatch.setattr(triton_launch, "_interpret", self.launch)

    def launch(self, kernel, grid, arguments, constants):
        """Our short cut must hand the driver just what Triton's own launch does."""
        triton_launch._launch_on_gpu(kernel, grid, arguments, constants)
        built = kernel.original[grid](*arguments, **constants, **triton_launch.GPU_OPTIONS)
        assert built.asm["cubin"]
        assert self._driver.started.pop() == self._driver.started.pop()
        self.launches.append((grid, constants, built))
        if self.emulates:
            ptx.emulate(built, grid, arguments)
        else:
            self._interpret(kernel, grid, arguments, constants)
