"""Functions that between them use the whole language. Each takes a number and a log."""

import contextlib
import dataclasses
import sys

from harness import collect

PROGRAMS = []
program = collect(PROGRAMS)
counter = 0


class Manager:
    def __init__(self, log, swallow=False):
        self.log, self.swallow = log, swallow

    def __enter__(self):
        self.log.append("enter")
        return self

    def __exit__(self, kind, error, traceback):
        self.log.append(("exit", kind and kind.__name__))
        return self.swallow


@dataclasses.dataclass
class Point:
    x: int
    y: int


def fail(n):
    raise ValueError(n)


def gather(*args, **kwargs):
    return args, kwargs


@program
def loops(n, log):
    total = 0
    for i in range(n):
        if i == 1:
            continue
        for j in (1, 2):
            total += i * j
            if total > 4:
                break
        else:
            log.append("no break")
    while n > 0 and total is not None:
        n -= 1
    else:
        log.append(n)
    return total


@program
def endless_from_the_start(n, log):
    while True:
        n -= 1
        if n < 0:
            return n


@program
def comprehensions(n, log):
    i = "outer"
    squares = [i * i for i in range(n) if i != 1]
    table = {k: [k + m for m in range(2)] for k in squares}
    late = [lambda: k for k in range(2)]
    return i, table, {k % 2 for k in squares}, [f() for f in late], sum(x for x in squares)


@program
def comprehension_that_raises(n, log):
    k = "kept"
    try:
        return gather(1, [6 // (n - k) for k in range(4)])
    except ZeroDivisionError:
        return k


@program
def handlers(n, log):
    try:
        try:
            if n > 1:
                fail(n)
        except KeyError:
            log.append("wrong")
        except (TypeError, ValueError) as error:
            log.append(sys.exception() is error)
            if n > 2:
                raise RuntimeError("again") from error
        else:
            log.append("else")
        finally:
            log.append("finally")
    except LookupError:
        log.append("wrong")
    return sys.exception()


@program
def raise_again(n, log):
    for i in range(2):
        try:
            return 1 // (n - n)
        except ZeroDivisionError:
            if i:
                raise
        finally:
            log.append(i)
            if n == 0:
                continue


@program
def exception_groups(n, log):
    try:
        raise ExceptionGroup("many", [ValueError(1), KeyError(2), OSError(3)][: n + 1])
    except* ValueError as group:
        log.append(len(group.exceptions))
    except* KeyError:
        raise TypeError("new")


@program
def managers(n, log):
    with Manager(log) as outer, Manager(log, swallow=n == 2):
        if n > 1:
            fail(n)
        if n == 0:
            return outer.swallow
    with contextlib.suppress(KeyError):
        {}[n]
    return "end"


@program
def patterns(n, log):
    for subject in ([n, 2, 3], {"k": n, "other": 1}, Point(n, 0), "text", None):
        match subject:
            case [0, *rest] | [1, *rest]:
                log.append(rest)
            case {"k": int(found), **others} if found:
                log.append(others)
            case Point(x, y=0):
                log.append(x)
            case None:
                log.append("none")
            case _:
                log.append("other")


@program
def closures(n, log):
    def bump(by=1, *, twice: bool = False) -> int:
        nonlocal n
        n += by * (1 + twice)
        return n

    gone = 1
    peek = lambda: gone
    log.append((bump(), bump(2, twice=True), peek(), bump.__annotations__))
    del gone
    return n if n < 7 else peek()


def with_free_variables():
    seen = []

    def free_variables(n, log):
        nonlocal seen
        seen = [*seen[-1:], n][-1:]
        return [seen[0] + k for k in (1, 2)]

    return free_variables


program(with_free_variables())


class Base:
    def method(self, n, log):
        return [n]


class Child(Base):
    def method(self, n, log):
        first = super().method(n + 1, log)
        return first, super(Child, self).method(n, log), (lambda: self)().__class__.__name__


class Plain(Base):
    def method(self, n, log):
        log.append(n)
        return super().method(n, log)


PROGRAMS += [Child().method, Plain().method]


@program
def strings(n, log):
    width = n + 3
    return f"{n!r:>{width}}|{log}|{n / 3:.2f}|{'é'!a}{n=}" + "%d" % n


@program
def star_calls(n, log):
    first, *middle, last = range(n + 2)
    (a, b), c = (first, last), middle
    options = {"x": 1, **{"y": n}}
    return gather(a, *c, b, key=1, **options), gather(*c), gather(**options), (*c, 1), {*c, 9}


@program
def operators(n, log):
    box = [0, 1, 2, 3]
    box[1:n] = [-n, +n, ~n]
    box[0] += n**2
    del box[-1], box[:1]
    a, b = box[::2], box[n:]
    a, b = b, a
    return a, b, 0 < n <= 2, not n, n and a, n or b, n in box, n is not None, (m := n) + m


@program
def variables(n, log):
    global counter
    counter = n
    import os.path
    from math import pi

    class Local:
        value = n

    Local.other = counter
    del Local.value
    if n:
        maybe = os.sep
    assert n < 3, "too big"
    return maybe, Local.other, pi


@program
def generators(n, log):
    def numbers():
        try:
            yield from range(n)
            yield 9
        finally:
            log.append("closed")

    for each in numbers():
        if each == 1:
            break
    log.append("after")
    return any(k > 1 for k in numbers()), tuple(k for k in range(n))
