"""Write down the ATen ops that run on fake tensors, as a functional graph (PyTorch: `make_fx`).

The recorder sits below autocast and autograd, so casts and backward ops reach it as ordinary
ops. An op that writes is recorded as its functional twin; `aliases.py` keeps track of the rest.
But a write to a part of an input stays as it is: the twin would give the whole tensor, and
storing that would undo what another thread or process has written to the other parts.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from minidynamo.lowering import aliases, graphs
from minidynamo.lowering.aliases import Alias, Memory, ViewOp
from minidynamo.lowering.graphs import AtenGraphBuilder, CannotLower, NeedsPlugin, metadata_of
from minidynamo.plugins import Table
from minidynamo.tensors import FakeMode, FakeTensor, Storage, effects, hint_of, operators
from minidynamo.tensors.fake_tensor import same
from minidynamo.tensors.operators import aten, map_values, tensors_in, values_in

TWINS: Table[str, Callable[..., Any]] = Table("functional twins")
"""For an op that writes, `twin(builder, *args)`: it appends nodes for the op's new results and
then for what it writes, and returns them, or None if it cannot. Most ops need no entry."""

# Below this many bytes, copying a new tensor costs less than cutting the graph to write into it.
_BIG = 1 << 16
# They overwrite their first argument without reading it.
_OVERWRITES = {"copy_", "fill_", "zero_"}


class Recorder:
    def __init__(self, mode: FakeMode, write_in_place: bool = True) -> None:
        self.mode = mode
        self.builder = AtenGraphBuilder(mode)
        self.write_in_place = write_in_place
        """Whether a small write into a big new tensor may be left as the in-place op that it is."""
        self.wrote_new_tensor_in_place = False
        self.constants: dict[Node, torch.Tensor] = {}
        self.inference_modes_of_writes: set[bool] = set()
        self._aliases: dict[int, Alias] = {}
        self._last_written: dict[Storage, Memory] = {}
        self._unstored: dict[Memory, None] = {}
        """The inputs whose new contents have been computed, but not stored in them."""

    def add_input(self, name: str, value: Any) -> Node:
        if not isinstance(value, FakeTensor):
            return self.builder.placeholder(name, value)
        node = self.builder.placeholder(name, value.metadata)
        self._new_memory(value, node).placeholder = node
        return node

    def alias_of(self, fake: Any) -> Alias:
        if id(fake) not in self._aliases:
            raise CannotLower("it uses a tensor that is neither an input nor computed from one")
        alias = self._aliases[id(fake)]
        if self._last_written.get(fake.fake_storage, alias.memory) is not alias.memory:
            raise CannotLower("it writes through a view that autograd does not know of")
        return alias

    def read(self, value: Any) -> Any:
        """The node that holds the current value of a tensor. Other values pass through."""
        if isinstance(value, FakeTensor):
            return aliases.read(self.builder, self.alias_of(value))
        return value

    def _new_memory(self, fake: FakeTensor, contents: Node) -> Memory:
        memory = Memory(fake, contents)
        self._aliases[id(fake)] = Alias(fake, fake.metadata, memory)
        if fake.fake_storage in self._last_written:
            self._last_written[fake.fake_storage] = memory
        return memory

    # What the fake mode calls

    def constant(self, fake: FakeTensor, real: torch.Tensor) -> None:
        if real.dim() == 0:
            options = {"dtype": real.dtype, "device": real.device}
            node = self.builder.call(aten.scalar_tensor.default, real.item(), **options)
        else:
            source = self.builder.placeholder("constant", fake.metadata)
            self.constants[source] = real
            node = self.builder.call(aten.clone.default, source)  # Each call gets its own.
        self._new_memory(fake, node)

    def run_op(self, op: Any, args: Any, kwargs: Any) -> Any:
        result = self.mode.run_op(op, args, kwargs)
        if operators.changes_layout(op):
            self._record_layout_change(op, args, kwargs)
        elif op is aten.detach.default and self._is_straight_from_factory(args[0]):
            self._exchange_root(args[0], result)
        elif operators.is_view(op) and not _passes_for_new(op, args[0]):
            self._record_view(op, args, kwargs, result)
        elif op is aten.copy_.default and self._stores_itself(*args[:2]):
            pass
        elif written := operators.written_tensors(op, args, kwargs):
            self._record_write(op, args, kwargs, written, result)
        else:
            self._record_computation(op, args, kwargs, result)
        return result

    def _stores_itself(self, target: FakeTensor, source: Any) -> bool:
        """`x[i] += y` adds in place, and then assigns `x[i]` to itself."""
        if not isinstance(source, FakeTensor) or source.metadata.key != target.metadata.key:
            return False
        memory = self.alias_of(target).memory
        return memory.is_written and memory is self.alias_of(source).memory

    def _is_straight_from_factory(self, fake: FakeTensor) -> bool:
        memory = self.alias_of(fake).memory
        is_untouched = not (memory.has_views or memory.is_written or fake.requires_grad)
        return is_untouched and operators.is_factory(graphs.op_behind(memory.contents))

    def _exchange_root(self, made: FakeTensor, detached: FakeTensor) -> None:
        """`torch.zeros` detaches what its op made. A write gives the history to that second one."""
        self._new_memory(detached, self.read(made))
        self._record_view(aten.detach.default, (detached,), {}, made)

    # The kinds of op

    def _record_computation(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors_in(args)):
            self.accept_gradient(op, args, kwargs, result)
        args, kwargs = map_values(self.read, (args, kwargs))
        if operators.is_view(op):
            nodes = self.builder.call(op, *args, **kwargs)
        else:
            nodes = self.builder.record(op, args, kwargs, map_values(self._plain_copy, result))
        for fake, node in zip(values_in(result), values_in(nodes), strict=True):
            if isinstance(fake, FakeTensor):
                self._new_memory(fake, node)

    def accept_gradient(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Autograd will differentiate this op, so it is no use recording any further."""
        raise NeedsPlugin("gradients")

    def _plain_copy(self, fake: Any) -> Any:
        """A value for a node: no later write and no autograd history will change it."""
        is_tensor = isinstance(fake, FakeTensor)
        return FakeTensor(self.mode, fake.metadata, Storage()) if is_tensor else fake

    def _record_view(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        parent = self.alias_of(args[0])
        parent.memory.has_views = True
        tags = dict(self.builder.tags)
        view_op = ViewOp(parent, op, args[1:], kwargs, tags, torch.is_grad_enabled())
        for index, fake in enumerate(tensors_in(result)):
            place = None if fake is result else index
            alias = Alias(fake, fake.metadata, parent.memory, view_op, place)
            view_op.results.append(alias)
            self._aliases[id(fake)] = alias

    def _record_layout_change(self, op: Any, args: Any, kwargs: Any) -> None:
        """After `x.squeeze_()`, `x` is a view of what it was, or all that is left of it."""
        memory = self.alias_of(args[0]).memory
        is_alone = not memory.has_views and memory.placeholder is None
        self._record_view(operators.functional_twin(op), args, kwargs, args[0])
        if is_alone:
            self._new_memory(args[0], self.read(args[0]))

    def _record_write(self, op: Any, args: Any, kwargs: Any, written: Any, result: Any) -> None:
        for fake in written:
            alias = self.alias_of(fake)
            now, before = fake.metadata, alias.metadata
            if now.rank != before.rank or now.size != before.size:
                self._new_memory(fake, self.builder.empty_like(now))  # `out=` resized it.
            if alias.memory.placeholder is not None:
                self.inference_modes_of_writes.add(torch.is_inference_mode_enabled())
        targets = [self.alias_of(fake) for fake in written]
        self._last_written |= {each.fake.fake_storage: each.memory for each in targets}
        fresh = [each for each in tensors_in(result) if not any(each is fake for fake in written)]
        stays = any(self._stays_in_place(op, each) for each in targets)
        if stays or not (nodes := self._call_twin(op, args, kwargs, targets)):
            self._record_in_place(op, args, kwargs, targets, result)
            return
        values = list(filter(None, values_in(nodes)))
        for fake, node in zip(fresh, values, strict=False):
            self._new_memory(fake, node)
        for target, node in zip(targets, values[len(fresh) :], strict=True):
            if metadata_of(node).dtype != target.metadata.dtype:
                node = self.builder.call(aten._to_copy.default, node, dtype=target.metadata.dtype)
            aliases.write(self.builder, target, node)
            if target.memory.placeholder is not None:
                self._unstored[target.memory] = None

    def store(self, memory: Memory) -> None:
        """Copy the new contents of an input into it."""
        target, value, tags = memory.placeholder, memory.contents, self.builder.tags
        assert target is not None
        place = {"stack_trace": value.stack_trace, "modules": value.meta.get("modules", ())}
        self.builder.tags = tags | place
        self.builder.record(aten.copy_.default, (target, value), {}, target.meta["val"])
        self.builder.tags = tags

    def _call_twin(self, op: Any, args: Any, kwargs: Any, targets: list[Alias]) -> Any:
        """Append the functional op that computes exactly what `op` writes, if there is one."""
        first, outs = targets[0].metadata, operators.out_names(op)
        if special := TWINS.find(str(op)):
            return special(self.builder, *map(self.read, args), **map_values(self.read, kwargs))
        twin = operators.functional_twin(op)
        if twin is None or 0 < len(outs) < len(targets):
            return None
        if effects.is_random(op, args, kwargs) and not first.is_contiguous():
            return None  # Which element gets which number depends on the layout.
        if outs and torch.Tag.pointwise not in twin.tags:
            if any(each.dtype != first.dtype for each in tensors_in(args)):
                return None  # `sum(x, out=y)` adds up in the dtype of `y`.
        kwargs = {name: each for name, each in kwargs.items() if name not in outs}
        args, kwargs = map_values(self.read, (args, kwargs))
        if operators.name_of(op) in _OVERWRITES:
            args = (self.builder.empty_like(first.compacted()), *args[1:])
        return self.builder.call(twin, *args, **kwargs)

    def _stays_in_place(self, op: Any, target: Alias) -> bool:
        memory, part = target.memory, target.metadata
        whole = memory.root.metadata
        if memory.placeholder is not None and not self.builder.tags.get("backward"):
            is_whole = same(part.numel, whole.numel) and part.dtype == whole.dtype
            return not is_whole or operators.name_of(op) in effects.SELECTIVE
        # A few large parts of a new tensor are better fused with what computes them.
        is_small = 16 * hint_of(part.numel) <= hint_of(whole.numel)
        return self.write_in_place and is_small and graphs.bytes_of(memory.contents) >= _BIG

    def _record_in_place(self, op: Any, args: Any, kwargs: Any, targets: Any, result: Any) -> None:
        """Keep the op as it is. It will run by itself, between two compiled graphs."""
        if any(target.memory.placeholder is not None for target in targets):
            self._store_earlier_writes()
        for memory in (target.memory for target in targets):
            memory.is_written = memory.is_written_in_place = True
            if memory.placeholder is None:
                self.wrote_new_tensor_in_place = True
                graphs.mark(memory.contents, "exposed")
        args, kwargs = map_values(self.read, (args, kwargs))
        self.builder.tags["stretch"] += 1
        self.builder.tags["in_place"] = True
        nodes = self.builder.record(op, args, kwargs, map_values(self._plain_copy, result))
        del self.builder.tags["in_place"]
        self.builder.tags["stretch"] += 1
        for fake, node in zip(values_in(result), values_in(nodes), strict=True):
            if fake is not None and id(fake) not in self._aliases:
                self._new_memory(fake, node)

    def _store_earlier_writes(self) -> None:
        """Whoever sees `ready[0] = 1` must also see the data that was written before it."""
        for memory in self._unstored:
            assert memory.placeholder is not None
            self.store(memory)
            memory.contents, memory.is_written_in_place = memory.placeholder, True
        self._unstored.clear()


def _passes_for_new(op: Any, source: FakeTensor) -> bool:
    """`matmul` and others reshape a result that nobody else holds. To autograd it is no view."""
    return op is aten._unsafe_view.default and not source.fake_storage.is_input
