"""Write a random Python program: a function, its helpers, and a `main` that calls it a few times.

A program is a tree of templates. `<kind>` in a template is replaced by a random template of that
kind, and a line that holds only `<block>` by a few statements. Names have fixed types, so that most
programs get far before they raise. The first template of each kind is the simplest, and is where
Hypothesis shrinks to.
"""

import contextlib
import re
import textwrap

ARGUMENTS = "x, y, n, m, a, b, d, s, o, p"

LEAVES = {
    "tensor": "x; y; x; y; o.weight; p.weight",
    "int": "1; n; m; n; m; 0; 2; -1; 3; G; o.count; p.count; Box.shared; len(a); x.shape[0]",
    "float": "0.5; rate; -1.5",
    "text": "'k'; 'j'; label",
    "list": "a; b; o.items; LOG",
    "dict": "d; d; TABLE; ORDERED; COUNTS; o.table",
    "box": "o; p",
    "value": "n; x; m; y; 1; 2.5; True",
    "test": "n > 1; m; a; FLAG; a is b; o is p; x is y; x.sum() > 0; n == m; 'k' in d",
    "iterable": "range(2); a[:2]; (x, y); (n, m); sorted(s)[:2]; list(d.values())[:2]",
    "generator": "(stream := stream or echo(a, n)); (stream := stream or counted(b))",
    "error": "ValueError; KeyError; Problem; IndexError",
    "caught": "Exception; ValueError; LookupError; Problem; (ZeroDivisionError, KeyError)",
    "operator": "+; -; *",
    "comparison": "<; ==; >=; !=",
    "index": "0; -1; 1; n",
    "int_name": "n; m",
    "tensor_name": "x; y",
    "any_name": "n; m; x; y; a; b; o",
    "break": "graph_break(); print(n); print(x.tolist()); opaque(a); print(len(a), G, o.count)",
}

BRANCHES = {
    "tensor": """
        (<tensor> <operator> <tensor>); (<tensor> <operator> <value>); <tensor>.relu(); (-<tensor>)
        <tensor>.clone(); <tensor>[:]; <tensor>.flip(0); <tensor>.add_(1); <tensor>.contiguous()
        torch.where(<tensor> > 0, <tensor>, 1.0); (<tensor> * <float>); <box>(<tensor>)
        <tensor>[torch.tensor([0, <int>, 1])]; (<tensor> if <test> else <tensor>); noisy(<tensor>)
        torch.stack([<tensor>, <tensor>]).sum(0); (<tensor> + torch.rand(3)); (<box> + <tensor>)
        scale(<tensor>, by=<int>); scale(*[<tensor>], **{'by': <int>}); LAYER(<tensor>)
        <tensor>.double(); <tensor>.detach(); <tensor>.view(-1); torch.full((3,), <int> * 1.0)
        (<tensor> / <float>); <tensor>.data; <tensor>[:1].repeat(3); <tensor>.roll(<int>)""",
    "int": """
        (<int> + <int>); (<int> - <int>); (<int> * 2); (<int> // <int>); (<int> % <int>)
        max(<int>, <int>); abs(<int>); len(<list>); len(<dict>); len(s); len(<text>); int(<test>)
        int(<tensor>.sum().sign().item()); <box>.doubled; <box>.bump(); tick(); noisy(<int>)
        (<int> and <int>); (<int> or <int>); (<int_name> := <int>); checked(<int>); int(<float>)
        sum(1 for item in <iterable> if <test>); depth(<int> % 3); getattr(<box>, 'extra', 4)
        (<int> >> 1); (<int> & <int>); (-<int>); divmod(<int>, <int>)[1]; round(<float>)
        (<int> % 3) ** 2; min(<int>, <int>, key=noisy); remember(<value>); len(QUEUE); SLOTS.first
        <tensor>.numel(); <list>.count(<int>); len(vars(<box>)); <text>.find('z')
        sum(s); PROXY.count""",
    "float": """
        (<float> + <int>); (<int> / <int>); (<float> * 0.5); float(<int>); (<float> % <float>); -0.0
        <tensor>.mean().item(); math.sqrt(<int>); max(<float>, <float>); (<float> // <int>)""",
    "text": """
        f'v{n}{m:2}'; str(<int>); (<text> + 'z'); ('%s' % <int>); type(<value>).__name__
        repr(sys.exc_info()[1]); next(iter(<dict>), 'k'); <text>[:<int>]; '-'.join(<dict>)[:5]
        '{:.1f}'.format(<float>); repr((<int>, <text>)); <text>.upper()""",
    "list": """
        [<value>, <value>]; []; list(<iterable>); <list>[1:3]; <list>[::-1][:3]; noisy(<list>)
        [<value> for item in <iterable>]; [item + <value> for item in <iterable> if <test>]
        [*<iterable>, <value>]; <box>.items; (<list> or <list>); (<list>[:2] + <list>[:2])
        copy.copy(<list>); (<list>[:1] * 2); sorted(<iterable>, key=lambda item: <int>); list(QUEUE)
        [each() for each in [lambda: item for item in <iterable>]]; <list>[<int>:<int>]""",
    "dict": """
        {<text>: <value>}; dict(<dict>); {**<dict>, <text>: <value>}; (<dict> | <dict>)
        {str(key): item for key, item in enumerate(<iterable>)}; dict(k=<value>); <dict>.copy()
        dict(zip(<dict>, <iterable>)); dict.fromkeys('kj', <value>); <box>.table""",
    "box": """
        Box(<tensor>, <list>); Child(<tensor>, <list>); noisy(<box>); (o if <test> else p)
        copy.copy(<box>); (<box> or <box>); type(<box>)(<tensor>, <list>)""",
    "value": """
        <int>; <tensor>; <int>; <tensor>; <float>; <list>[<index>]; <list>.pop(); <dict>[<text>]
        <dict>.get(<text>, 0); <dict>.setdefault(<text>, <value>); <dict>.pop(<text>, 1)
        helper(<arguments>); sum(<iterable>); next(iter(<iterable>), 0); next(iter(stream), 0)
        (lambda item=<value>: item + <value>)(); functools.partial(scale, by=<int>)(<value>)
        next(iter(stream), 0); QUEUE.popleft(); <box>[<index>]; Pair(<value>, <value>).second
        Point(<value>).moved(<value>).across; functools.reduce(operator.add, <iterable>, 0)
        (<value> <operator> <value>); (<value> if <test> else <value>); logged(<value>)""",
    "test": """
        <int> <comparison> <int>; 0 <comparison> <int> <comparison> 3; (not <test>); <int> in s
        (<test> and <test>); (<test> or <test>); <tensor>.sum() <comparison> <int>
        isinstance(<value>, int); <text> in <dict>; <list> is <list>; hasattr(<box>, 'extra')
        any(<test> for item in <iterable>); <tensor> is <tensor>; torch.is_grad_enabled()
        bool(<box>); <float> <comparison> <int>; (n, m) <comparison> (<int>, <int>); s <= {1, 2}
        <list> == <list>; <dict> is <dict>; <dict>.keys() == <dict>.keys(); type(n) is bool""",
    "iterable": """
        range(<int> % 3); tuple(<list>[:2]); reversed(<list>[:2]); produce(<arguments>)
        (item + <value> for item in <iterable>); map(noisy, <iterable>); counted(<list>)
        itertools.islice(<list>, 3); itertools.chain(<iterable>, [<value>]); <tensor>[:2]
        filter(lambda item: <test>, <iterable>); itertools.islice(<dict>.values(), 3); stream
        itertools.islice(<box>, 2); itertools.accumulate(<iterable>); Pair(<value>, <value>)
        (item for item, _ in zip(<list>, range(3))); Countdown(<int> % 3); produce(<arguments>)""",
}

STATEMENTS = """
    <tensor_name> = <tensor>; <int_name> = <int>; <break>; <tensor_name> = <tensor>; <break>
    <tensor_name> += <value>; <int_name> += <int>; <tensor>.mul_(2); <tensor>[<index>] = <int>
    x, y = y, x; n, m = m, <int>; a, b = b, a; a = <list>; b = <list>; d = <dict>; o = <box>
    <list>.append(<value>); <list>.extend([<value>]); <list>[<index>] = <value>; <list>.reverse()
    <list>.insert(<index>, <value>); del <list>[<index>]; a += [<value>]; <list>[:1] = <list>[:2]
    <list>[<index>] += <int>; <list>.clear(); item, *b = <iterable>; <value>; item = <value>
    <dict>[<text>] = <value>; del <dict>[<text>]; <dict>.update(<dict>); <dict>.popitem()
    s.add(<int>); s.discard(<int>); s.remove(<int>); s |= {<int>, 1}; s = s & {<int>, 2}
    <box>.count = <int>; <box>.count += 1; <box>.weight = <tensor>; <box>.items = <list>
    <box>.extra = <int>; del <box>.extra; Box.shared = <int>; G = <int>; G += 1; LOG.append(item)
    label = <text>; rate = <float>; assert <test>, <text>; x = x + item; print(<text>, <int>)
    stream = iter(<iterable>); helper(<arguments>); KEPT.append(<box>); KEPT.append(<list>)
    KEPT.append(lambda: (<any_name>, item)); del <any_name>; item = next(iter(stream), 0)
    stream = produce(<arguments>); stream = echo(<list>, <value>); item = <generator>.send(<value>)
    <generator>.close(); <generator>.throw(<error>); QUEUE.append(<value>); QUEUE.rotate(<int>)
    PROXY.count = <int>; SLOTS.first = <int>; del SLOTS.first; COUNTS[<text>] += <value>
    ORDERED.move_to_end(<text>); <dict>.clear(); <box>.table = <dict>; <box>[<index>] = <value>
    vars(<box>)['count'] = <int>; <list>.sort(key=lambda item: <int>); <list>.remove(<int>)
    LAYER.train(bool(<test>)); LAYER.total = <tensor>; torch.set_grad_enabled(bool(<test>))
    <tensor>[1:] += <value>; <tensor>.copy_(<tensor>); n = m = <int>; KEPT.append(<dict>)"""

COMPOUNDS = [
    "if <test>:\n    <block>",
    "if <test>:\n    <block>\nelse:\n    <block>",
    "if <test>:\n    <leave>",
    "for item in <iterable>:\n    <loop>",
    "for item in <iterable>:\n    <loop>\nelse:\n    <block>",
    "for m, item in enumerate(<iterable>):\n    <loop>",
    "for item, m in zip(<iterable>, range(2)):\n    <loop>",
    "turns$ = 0\nwhile turns$ < 2 and <test>:\n    turns$ += 1\n    <loop>",
    "try:\n    <block>\nexcept <caught>:\n    <block>",
    "try:\n    <block>\n    <leave>\nexcept <caught> as kept:\n    <block>\n    KEPT.append(kept)",
    "try:\n    <block>\nexcept <caught>:\n    <block>\n    raise\nelse:\n    <block>",
    "try:\n    <block>\nexcept <caught> as error:\n    raise <error>(<text>) from error",
    "try:\n    <block>\nfinally:\n    <block>",
    "try:\n    <leave>\nfinally:\n    <block>",
    "with Scope(<list>, swallow=<test>) as m:\n    <block>",
    "with Scope(<list>, swallow=True):\n    <block>\n    <leave>",
    "with bumped(<box>):\n    <block>",
    "with torch.no_grad():\n    <block>",
    "with contextlib.suppress(<error>):\n    <block>",
    "def inner$():\n    nonlocal $NAMES\n    global G\n    <function>\n<block>\ninner$()",
    "match <box>:\n    case Child(count=0 | 1):\n        <block>\n"
    "    case Box(count=m):\n        <block>",
    "try:\n    <block>\nexcept:\n    <block>\nfinally:\n    <leave>",
    "with bumped(<box>), Scope(<list>, swallow=<test>):\n    <block>\n    <leave>",
    "with contextlib.ExitStack() as exits$:\n    exits$.callback(tick)\n    <block>",
    "for label, _ in zip(<dict>, range(3)):\n    <loop>",
    "match <list>:\n    case []:\n        <block>\n    case [item, *_] if <test>:\n        <block>",
]

CHANGES = """
    pass; n += 1; m = <index>; a.append(n); a.clear(); b = a; b = [x, 1]; y = x; y = x[:]; p = o
    x = x + 1; x.detach().neg_()
    x = x.double(); o.items = a; o.weight = x; o.count += 1; o.extra = 2
    p = Child(y, b); d['j'] = y; d.pop('k', 0); d = TABLE; a = LOG; s.add(n); G += 1; n = True
    FLAG = not FLAG; Box.shared += 1; Box.bump = lambda self: 7; scale.__defaults__ = (5,); tick()
    TABLE['k'] = 4; LOG.clear(); n = -n; n += 1; n, m = m + 2, n; n, m = n + 3, m - 1; n += 2
    x = torch.arange(6.0)[::2]; x, y = torch.ones(4), torch.arange(4.0); o.table = d; m = 2.5
    d = ORDERED; COUNTS.clear(); QUEUE.append(n); LAYER.eval(); p.__class__ = Child; o = p
    x = x.detach().clone().requires_grad_(); y = x.flip(0); a[:1] = [n]; o.count = n; G = n"""


def split(text):
    return [each.strip() for each in re.split(r"[;\n]", text) if each.strip()]


LEAVES = {kind: split(text) for kind, text in LEAVES.items()} | {"arguments": [ARGUMENTS]}
BRANCHES = {kind: split(text) for kind, text in BRANCHES.items()}
STATEMENTS, CHANGES = split(STATEMENTS), split(CHANGES)


class Writer:
    def __init__(self, random):
        self.random = random
        self.names = 0
        self.budget = 0
        self.may_call = set()

    def choose(self, templates):
        """One template, but none that calls a function from inside itself."""
        template = self.random.choice(templates)
        calls = {name for name in ("helper(", "produce(") if name in template}
        return template if calls <= self.may_call else templates[0]

    def fill(self, template, depth=0):
        def expand(match):
            kind = match[1]
            branch = kind in BRANCHES and depth < 3 and self.random.randrange(2 + 2 * depth) == 1
            return self.fill(self.choose((BRANCHES if branch else LEAVES)[kind]), depth + 1)

        return re.sub(r"<(\w+)>", expand, template)

    def block(self, exits, size):
        """Statements. `exits` are the ways to leave this place, and to pause in a generator."""
        return "\n".join(self.statement(exits) for _ in range(self.random.randint(1, size)))

    def statement(self, exits):
        self.budget -= 1
        if "yield <value>" in exits and self.random.randrange(3) == 1:
            return self.fill(self.choose(["yield <value>", "yield from <iterable>"]))
        if self.random.randrange(8) == 1:
            return self.fill("<break>")
        if self.budget <= 0 or self.random.randrange(5) < 3:
            return self.fill(self.choose(STATEMENTS))
        self.names += 1
        template = self.choose(COMPOUNDS).replace("$NAMES", f"{ARGUMENTS}, {LOCALS}")
        lines = []
        for line in template.replace("$", str(self.names)).splitlines():
            match line.strip():
                case "<block>":
                    text = self.block(exits, 2)
                case "<loop>":
                    text = self.block([*exits, "break", "continue"], 2)
                case "<function>":
                    text = self.block(EXITS, 2)
                case "<leave>":
                    text = self.fill(self.choose(exits))
                case plain:
                    text = self.fill(plain)
            lines.append(textwrap.indent(text, " " * (len(line) - len(line.lstrip()))))
        return "\n".join(lines)

    def function(self, name, first, last, exits, size):
        self.budget = size + 1
        body = ["global G", first, SET_LOCALS, self.block(exits, size), self.fill(last)]
        return f"def {name}({ARGUMENTS}):\n" + textwrap.indent("\n".join(body), "    ")

    def program(self, size):
        self.may_call = {"helper(", "produce("}
        results = "return <value>, <tensor>, <any_name>, <any_name>"
        parts = [self.function("function", "KEPT.append(x + 1)", results, EXITS, size)]
        self.may_call = {"produce("}
        if "helper(" in parts[0]:
            parts.append(self.function("helper", "", "return <value>", EXITS, 2))
        self.may_call = set()
        if any("produce(" in part for part in parts):
            parts.append(self.function("produce", "", "yield n", [*EXITS, "yield <value>"], 2))
        lines = ["global G, FLAG", f"{ARGUMENTS} = arguments()"]
        for _ in range(self.random.randint(2, max(size, 2))):
            lines += [self.fill(self.choose(CHANGES)), f"call({ARGUMENTS})"]
        parts.append(f"DYNAMIC = {self.choose(['None', 'None', 'True', 'False'])}")
        parts.append("def main(call):\n" + textwrap.indent("\n".join(lines), "    "))
        return "\n\n".join(parts) + "\n"


EXITS = ["return <value>", "raise <error>(<int>)"]
LOCALS = "item, label, rate, stream"
SET_LOCALS = f"{LOCALS} = 0, 'k', 0.25, ()"


def write_program(random, size=4):
    """`size` is the most statements at the top of its function, and the most calls of that."""
    while True:
        source = Writer(random).program(size)
        with contextlib.suppress(SyntaxError):  # Python forbids `:=` in parts of a comprehension.
            if ":=" not in source or compile(source, "<program>", "exec"):
                return source
