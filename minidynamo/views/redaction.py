"""A copy of a record that is fit to be saved: without outside strings and without data.

Views never hide anything. They are handed this copy, in which every text of every event has lost
each string, number and word that the `Vocabulary` does not know. So a new event or view is safe
without a line of its own. Dynamo has no counterpart.
"""

import functools
import re
from collections.abc import Sequence
from dataclasses import fields, is_dataclass
from typing import Any

from torch import fx

from minidynamo.events import Event
from minidynamo.events.tracing import FrameCompiled, Location
from minidynamo.tensors import torch_private
from minidynamo.tracer.breaks import Break
from minidynamo.views import vocabulary
from minidynamo.views.calls import CallStarted
from minidynamo.views.folding import shorten
from minidynamo.views.guard_records import GuardKind, GuardOrigin, GuardRecord
from minidynamo.views.listings import Words, argument, subgraphs, type_of
from minidynamo.views.records import BytecodeLine, ResumeRecord
from minidynamo.views.step_recording import ListedInstruction, SegmentTraced, TracedInstruction
from minidynamo.views.vocabulary import NUMBER, QUOTED, WORD, Vocabulary, our_words, torch_numbers

HIDDEN = "HIDDEN"
"""It stands for a number. Like all that replaces a token, it leaves Python source valid."""
CONTAINERS = (tuple, list, fx.GraphModule)

TOKEN = re.compile(
    rf"""
      (?P<quotation>(?:\#|//)\ (?:backward\ of\ )?[^\n'"]+?:\d+(?::\ |$)(?P<source>.*))
    | (?<!\w)b?(?:
        '(?P<clipped>(?:[^'\n]|\\'){{75,76}}\.\.\.)(?=,\ |\)|$)
      | '(?P<single>(?:[^'\\\n]|\\.)*)(?:'|$)
      | "(?P<double>(?:[^"\\\n]|\\.)*)(?:"|$)
    )
    | \.(?P<path>{WORD}\['\w+'\](?:\.{WORD}\['\w+'\])*)
    | (?P<word>{WORD})
    | (?:(?<![\w)\]])-)?(?P<number>{NUMBER})(?P<suffix>\w*)
    """,
    re.VERBOSE | re.MULTILINE,
)
# The strings by which we spell a device, a dtype, a special float, or a part of torch or a layer.
OUR_STRINGS = re.compile(
    r"(cpu|cuda|mps|xpu|meta)(:\d+)?|(b?float|u?int|complex)\d{1,3}|bool|nan|-?inf|-?0\.0"
    r"|weight|bias|running_mean|running_var|num_batches_tracked|torch\._dynamo|"
)
IN_SIZES = re.compile(
    r"([\w\])]\[[^\[\]]*|(^|== |strides )\([\w, ]*|(^len|\.dim|\.size|\.stride)\((.*\) == )?)$"
)
# Where a guard spells the name of a variable, an attribute or a layer as a string.
NAMESPACE = r"(\bG|__globals__|__builtins__|_modules|_parameters|_buffers)"
BEFORE_A_NAME = re.compile(rf"({NAMESPACE}\[|(lookup|hasattr)\(.*, |\._modules\)\) == \(.*)$")
AFTER_A_NAME = re.compile(rf" (not )?in (vars\(|.*{NAMESPACE}$)")
# These are guarded by their identity, so no guard spells what is read from them.
HOLDERS_OF_TEXT = ("that_Match", "that_Pattern")
EXCEPTION_TEXT = re.compile(r"(?s)((?:Error|Exception|raised|fail|traced).*?: ).+")
FOLDERS = re.compile(r"""(?<=File ")[^"]*[/\\]|(?<![\w/])([A-Za-z]:)?([/\\][^\s/\\'"]+)+[/\\]""")


def redacted(record: Sequence[Event]) -> list[Event]:
    redactor = Redactor()
    redactor.learn(record)
    return [redactor.copy(event) for event in record]


class Redactor:
    def __init__(self) -> None:
        self.known = Vocabulary()
        self.hides_words = self.hides_numbers = False
        """Whatever the tracer reads from outside is guarded. So until a guard has something to
        hide, all the names and numbers in generated code come from the source and from sizes."""
        self.secrets: set[str] = set()
        """The parts of what guards hide. A key may turn up again in a generated name."""
        self.data: set[float] = set()
        """The numbers that were guarded on after a tensor's data was read."""
        self.has_read_data = False
        self.aliases: dict[str, int] = {}
        self.spellings: dict[str, str] = {}
        """How guards spell each module's path. Both must lose the same keys, and stay alike."""
        self.copies: dict[int, tuple[Any, Any]] = {}
        self.text = functools.cache(self.hide)

    def learn(self, record: Sequence[Event]) -> None:
        for event in record:
            self.known.learn(event)
        # A call's story goes on past later events, which may tell that it read data.
        for event in sorted(record, key=lambda each: isinstance(each, CallStarted)):
            for failure in vocabulary.failures_of(event):
                self.learn_secrets(failure.guard, failure.new)
            if isinstance(event, FrameCompiled):
                for guard in event.guards:
                    self.learn_secrets(guard)
                cause = event.graph_break
                self.has_read_data |= bool(cause and cause.kind == Break.TENSOR_DATA.name)
        self.copies.clear()
        self.text.cache_clear()

    def learn_secrets(self, guard: GuardRecord, *values: str) -> None:
        is_of_a_layer = guard.in_library and "._modules[" in guard.expression
        is_of_torch = is_of_a_layer or guard.origin is GuardOrigin.STATE
        is_value = guard.kind in (GuardKind.VALUE, GuardKind.CONDITION)
        is_data = self.has_read_data and is_value and not is_of_torch
        if is_data and not vocabulary.is_about_sizes(guard):
            self.data.update(*map(vocabulary.numbers_in, (guard.expected, *values)))
        self.hides_numbers |= guard.expected in HOLDERS_OF_TEXT
        self.learn_hidden_tokens(guard.expression)
        self.spellings |= {shorten(x): x for x in guard.path if "._modules['" in x}

    def learn_hidden_tokens(self, text: str) -> None:
        for token in TOKEN.finditer(text):
            is_hidden = self.replace(token, is_strict=True) != token[0]
            if is_hidden and token["path"]:
                self.learn_hidden_tokens(token["path"])
            elif is_hidden:
                self.hides_numbers |= token["single"] not in our_words()  # Such as 'mean'.
                self.hides_words = True
                self.secrets.update(re.findall(r"[^\W_]{2,}", token[0].lower()))

    def copy(self, part: Any) -> Any:
        """Of an event, or of anything in one. What is shared stays shared."""
        if isinstance(part, str):
            return self.text(part, False)
        # Views take only the file's name and its source from a location.
        if isinstance(part, Location) or not (isinstance(part, CONTAINERS) or is_dataclass(part)):
            return part
        if id(part) not in self.copies:
            self.copies[id(part)] = part, self.copy_parts(part)
        return self.copies[id(part)][1]

    def copy_parts(self, part: Any) -> Any:
        if isinstance(part, fx.GraphModule):
            return self.graph(part)
        if type(part) in (tuple, list):
            return type(part)(map(self.copy, part))
        names = getattr(part, "_fields", None) or [each.name for each in fields(part)]
        return type(part)(**{name: self.field(part, name) for name in names})

    def field(self, owner: Any, name: str) -> Any:
        value = getattr(owner, name)
        match owner, name:
            case SegmentTraced(), "steps":
                return tuple(map(self.step, value))
            case SegmentTraced(), "end":
                return self.step(value)
            case (ResumeRecord(), "source") | (_, "remedy" | "stack_trace"):
                return value
            case GuardRecord(kind=GuardKind.ALIASING), "expected" if value.endswith(" others"):
                return value
            case ListedInstruction() | BytecodeLine(), "argument" if "CONST" not in owner.name:
                return re.sub(WORD, lambda found: self.text(found[0]), value)
            case GuardRecord(), "expression" | "expected":
                return self.text(value, is_strict=self.has_read_data)
            case _, "old" | "new" | "condition":
                return self.text(value, is_strict=True)
            case _, "reason":  # It may tell of a value on which no guard was kept.
                value = FOLDERS.sub("", EXCEPTION_TEXT.sub(rf"\1{HIDDEN}", value))
                return self.text(value, is_strict=True)
        return self.copy(value)

    def step(self, step: TracedInstruction) -> TracedInstruction:
        """A model has tens of thousands, with few texts."""
        state = step.stack, step.slots, step.modules, step.node_names, step.guards
        texts = (self.text(each, self.has_read_data) for each in state)
        return TracedInstruction(self.copy(step.listing), step.at, step.depth, *texts)

    def graph(self, module: fx.GraphModule) -> fx.GraphModule:
        """A graph to be listed and drawn. It has words in place of examples, and cannot run."""
        copy = torch_private.forgetful(fx.GraphModule({}, fx.Graph()))
        copy.meta["subgraph"] = self.text(module.meta.get("subgraph", ""))
        nodes: dict[fx.Node, fx.Node] = {}

        def operand(value: Any) -> Any:
            if isinstance(value, fx.Node):
                return nodes[value]
            words = self.text(argument(value))
            return value if words == argument(value) else Words(words)

        for node in module.graph.nodes:
            target = self.copy(node.target)
            args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), operand)
            new = nodes[node] = copy.graph.create_node(node.op, target, args, dict(kwargs))
            new.name = self.text(node.name)
            for key, value in node.meta.items():
                if key in ("val", "example_value"):
                    new.meta[key] = Words(self.text(type_of(node)))
                elif key in ("source", "modules", "captured", "backward", "accumulates"):
                    new.meta[key] = self.copy(value)
            new.stack_trace = node.stack_trace
        for name, child in subgraphs(module).items():
            copy.add_module(self.text(name), self.copy(child))
        return copy

    def hide(self, text: str | tuple[Any, ...], is_strict: bool = False) -> Any:
        """`is_strict` is for a text that tells a value itself, rather than what came of it."""
        if isinstance(text, tuple):
            return tuple(self.text(each, is_strict) for each in text)
        if self.spellings.get(text, text) != text:
            return shorten(self.text(self.spellings[text], is_strict))
        return TOKEN.sub(lambda token: self.replace(token, is_strict), text)

    def replace(self, token: re.Match[str], is_strict: bool) -> str:
        if token["quotation"]:
            is_source = token["source"][:QUOTED] in self.known.beginnings
            return token[0] if is_source else token[0][0] + self.text(token[0][1:], is_strict)
        if token["path"]:  # A model's guards share most of these, so the cache has them.
            return "." + self.text(token["path"], is_strict)
        if token["word"]:
            return self.word(token[0]) if is_strict or self.hides_words else token[0]
        if token["number"]:
            is_checked = is_strict or self.hides_numbers
            return HIDDEN if is_checked and not self.shows_number(token, is_strict) else token[0]
        if token["double"] is not None and "'" not in token["double"]:  # Then no `repr` made it.
            return token[0].replace(token["double"], self.text(token["double"], is_strict))
        content = token["single"] or token["double"] or token["clipped"] or ""
        if self.shows_string(token, content):
            return token[0]
        # Numbering the characters of a text would only put it in cipher.
        return f"'<hidden {self.alias(content)}>'" if len(content) > 2 else "'<hidden>'"

    def shows_string(self, token: re.Match[str], content: str) -> bool:
        if content in self.known.strings or OUR_STRINGS.fullmatch(content):
            return True
        is_special = content.startswith("_") and content in our_words()
        if len(content) > 1 and (is_special or content in self.known.names):
            return True
        if BEFORE_A_NAME.search(before(token)) or AFTER_A_NAME.match(token.string, token.end()):
            is_layer = content.isdigit() and len(content) <= 3
            return is_layer or content in self.known.names or content in our_words()
        return False

    def shows_number(self, token: re.Match[str], is_strict: bool) -> bool:
        value = vocabulary.value_of(token["number"])
        is_size_or_index = IN_SIZES.search(before(token))
        if token["suffix"] not in ("", "f", "j", "u"):
            return False
        if value in self.data and not (is_size_or_index and value < 10):
            return value in self.known.literals and not is_strict
        if value in self.known.literals or value in self.known.sizes or value in torch_numbers():
            return True
        if is_size_or_index and type(value) is int and value < 100:
            return token["number"] not in self.secrets
        return value < 10 and value == float(f"{value:.0e}")  # Such as 3, 0.5 and 1e-05.

    def word(self, word: str) -> str:
        """A generated name keeps its beginning, up to the first piece that is not known."""
        if word in self.known.names or word.removesuffix("f") in our_words() or word in our_words():
            return word
        pieces = word.split("_")
        for count, piece in enumerate(pieces):
            if not self.shows_piece(piece.lower()):
                return "_".join([*pieces[:count], f"hidden{self.alias(word)}"])
        return word

    def shows_piece(self, piece: str) -> bool:
        stem = piece.rstrip("0123456789")
        if piece in self.known.names or (piece == stem and stem in self.known.pieces):
            return True
        is_known = stem in self.known.pieces or stem in vocabulary.our_pieces()
        return is_known and len(piece) - len(stem) <= 4 and piece not in self.secrets

    def alias(self, text: str) -> int:
        return self.aliases.setdefault(text, len(self.aliases) + 1)


def before(token: re.Match[str]) -> str:
    return token.string[max(token.start() - 200, 0) : token.start()]
