"""A solution to lab 1. Try the lab first.

Both models guarded what they found, and not what they did not find. That a setting is absent, and
that a group has no other members, are things that the trace relied on too.
"""

import sqlite3

import torch

import minidynamo
from minidynamo.guards.checks import Equal
from minidynamo.guards.sources import Apply, Known
from minidynamo.tracer import registry

# The settings. Leave this part as it is.

database = sqlite3.connect(":memory:")
database.execute("create table settings (name text primary key, value real)")


def put(name, value):
    database.execute("replace into settings values (?, ?)", (name, value))


def remove(name):
    database.execute("delete from settings where name = ?", (name,))


def lookup(name):
    row = database.execute("select value from settings where name = ?", (name,)).fetchone()
    return row[0] if row else None


def names_in(group):
    query = "select name from settings where name like ? order by name"
    return tuple(name for (name,) in database.execute(query, (f"{group}.%",)))


def get(name, default):
    value = lookup(name)
    return default if value is None else value


def get_group(group):
    return tuple(map(lookup, names_in(group)))


# The plug-in. A model runs while tracing, in place of the function that it is registered for.


def model_get(trace, name: str, default: float):
    value = lookup(name)
    trace.guard(Equal(Apply(lookup, Known(name)), value))  # Also if it is None.
    return default if value is None else value


def model_get_group(trace, group: str):
    names = names_in(group)
    trace.guard(Equal(Apply(names_in, Known(group)), names))
    return tuple(model_get(trace, name, 0.0) for name in names)


def install():
    registry.model(get)(model_get)
    registry.model(get_group)(model_get_group)


# The service.


def probabilities(scores):
    for bonus in get_group("bonus"):
        scores = scores + bonus * torch.arange(len(scores))
    return torch.softmax(scores * get("gain", 1.0) / get("temperature", 1.0), 0)


def main():
    install()
    compiled, scores = minidynamo.compile(probabilities), torch.tensor([1.0, 2.0])
    put("bonus.recent", 0.5)
    for name, value in [("gain", 2.0), ("gain", 1.0), ("temperature", 5.0)]:
        put(name, value)
        eager, served = probabilities(scores)[0], compiled(scores)[0]
        remark = "" if torch.isclose(eager, served) else "  <- WRONG"
        print(f"{name} = {value}: eager gives {eager:.3f}, and compiled {served:.3f}{remark}")


if __name__ == "__main__":
    main()
