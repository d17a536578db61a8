"""What a kernel is called and what it takes, which is the same on every target."""

from dataclasses import dataclass

from minidynamo.codegen.loops import Buffer, Kernel
from minidynamo.codegen.sizes import Size
from minidynamo.tensors.expressions import Expr, Symbol


def _has_safe_name(size: Expr) -> bool:
    """Sizes are named by us. Other symbols have the user's names, which a kernel may use itself."""
    return isinstance(size, Symbol) and size.is_size


@dataclass(frozen=True)
class Signature:
    name: str
    buffers: list[Buffer]

    numbers: dict[Expr, str]
    """The run-time numbers and their parameters. The wrapper does all arithmetic on them, so that
    it has Python's meaning, whatever the language of the kernel."""

    @staticmethod
    def of(kernel: Kernel, name: str) -> "Signature":
        found: list[Size] = [*kernel.sizes]
        for index in kernel.indices():
            found += [step for _, step in index.terms] + [index.offset]
        found += [kernel.body[number].detail for number in kernel.numbers_of("argument")]
        numbers = {
            size: str(size) if _has_safe_name(size) else f"n{place}"
            for place, size in enumerate(dict.fromkeys(n for n in found if isinstance(n, Expr)))
        }
        return Signature(name, kernel.buffers("load", "store"), numbers)

    @property
    def parameters(self) -> list[str]:
        return [buffer.name for buffer in self.buffers] + list(self.numbers.values())

    def spell(self, size: Size) -> str:
        return self.numbers[size] if isinstance(size, Expr) else str(size)
