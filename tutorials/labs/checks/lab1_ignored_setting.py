"""The checks for lab 1."""

import random

import torch
from course import expect

import minidynamo


def follow_changes(answers, function, names):
    """Set and remove settings at random. Each state of those in `names` may compile once."""
    x, values = torch.randn(3), [random.randint(2, 9) / 2, 0.0]
    settings, states, story = {}, set(), []
    changes = [("unread", 1.0), (names[0], values[0])]
    changes += [
        (random.choice([*names, "unread"]), random.choice([*values, None])) for _ in range(30)
    ]
    with minidynamo.extend.temporarily(), minidynamo.config.patch(recompile_limit=64):
        answers.install()
        compiled = minidynamo.compile(function, backend="eager", fullgraph=True)
        for name, value in changes:
            if value is None:
                answers.remove(name)
            else:
                answers.put(name, value)
            settings[name] = value
            states.add(tuple(map(settings.get, names)))
            story.append(f"remove({name!r})" if value is None else f"put({name!r}, {value})")
            after = f"after {', '.join(story)}, with a call after each,"
            expect(compiled(x), function(x), f"{after} the result")
            graphs = minidynamo.stats().graphs
            assert 0 < graphs <= len(states), f"{after} {graphs} graphs serve {len(states)} states"


def check_the_symptom(answers):
    get = answers.get
    follow_changes(answers, lambda x: x * get("gain", 1.0) + get("shift", 7.0), ["gain", "shift"])


def check_other_programs(answers):
    def weighted(x):
        for bonus in answers.get_group("bonus"):
            x = 2 * x + bonus
        return x + 1

    follow_changes(answers, weighted, ["bonus.new", "bonus.near"])
