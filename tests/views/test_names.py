"""Guards, graphs, kernels and the reasons for recompiling use the names that the user wrote."""

import functools

import pytest
import torch
from torch import nn

import minidynamo
from minidynamo.errors import RecompileLimitWarning


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.query_projection_weight = 2, nn.Parameter(torch.ones(4))

    def forward(self, tokens):
        return (tokens * self.query_projection_weight).relu() * self.scale


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        layers = nn.ModuleList(nn.ModuleDict({"self_attention": Attention()}) for _ in range(2))
        self.language_model = nn.ModuleDict({"decoder_layers": layers})

    def forward(self, tokens, mask=None):
        for layer in self.language_model["decoder_layers"]:
            tokens = layer["self_attention"](tokens)
        return tokens if mask is None else tokens * mask[0]


def test_a_modules_inputs_go_by_their_parameters():
    model, x = Model(), torch.ones(4)
    story = minidynamo.explain(model, backend="numpy")(x, mask=[x + 1])
    story.again(x.double(), mask=[x + 1])
    assert story.recompiles[0].failures[0].subject == "tokens.dtype"
    assert "mask[0]: Tensor float32[4]" in str(story) and "mask_0" in story.text("kernels")
    for text in (str(story), story.text("guards"), story.text("calls")):
        assert "args[0]" not in text and "kwargs['mask']" not in text


def test_no_two_inputs_get_one_name():
    def double(x):
        return x * 2

    def function(*args):
        return double(*args[:1]) + double(*args[1:])

    story = minidynamo.explain(function)(torch.ones(2), torch.ones(1))
    story.again(torch.ones(2), torch.ones(1).double())
    assert story.recompiles[0].failures[0].subject == "args[1].dtype"
    assert story.result.tolist() == [4, 4]


def test_a_decorated_training_step_names_its_model():
    def step(model, batch):
        return model(batch).sum()

    wrapped = functools.wraps(step)(lambda *args, **kwargs: step(*args, **kwargs))
    story = minidynamo.explain(wrapped, backend="numpy")(Model(), torch.ones(4))
    assert "batch: Tensor" in str(story) and "args[" not in story.text("guards")
    assert story.kernels[0].origins[0].modules[0] == ("model", "Model")


def test_a_long_path_is_spelled_out():
    story = minidynamo.explain(Model(), backend="numpy")(torch.ones(4))
    path = "self.language_model.decoder_layers[1].self_attention.query_projection_weight"
    name = path.replace("[1].", "_1_").replace(".", "_")
    assert f"{path}.dtype == torch.float32" in story.text("guards")
    assert all(name in story.text(stage) for stage in ("graph", "aten", "kernels", "rewritten"))


def test_the_limits_warning_spells_a_path_as_the_user_does():
    model = Model()
    compiled = minidynamo.compile(model, dynamic=False)
    path = r"8 x self\.language_model\.decoder_layers\[1\]\.self_attention\.scale"
    with pytest.warns(RecompileLimitWarning, match=path):
        for scale in range(9):
            model.language_model["decoder_layers"][1]["self_attention"].scale = scale
            compiled(torch.ones(4))


class Cache:
    def __init__(self):
        self.keys, self.pos = [], 0


def decode(x, cache=None):
    if cache is None:
        return x + 1
    cache.keys.append(x)
    cache.pos += 1
    return sum(cache.keys) * cache.pos


def test_a_recompile_names_what_changed_since_the_nearest_entry():
    compiled, cache = minidynamo.compile(decode, backend="eager"), Cache()
    with minidynamo.watch() as calls, pytest.warns(RecompileLimitWarning) as caught:
        compiled(torch.ones(2))
        for _ in range(10):
            compiled(torch.ones(2), cache)
    first, *later = calls.recompiles
    assert "cache" in first.failures[0].subject and first.nearest_entry == 0
    assert [each.nearest_entry for each in later[:7]] == [*range(1, 8)]
    subjects = {failure.subject for each in later for failure in each.failures}
    assert subjects == {"len(cache.keys)", "cache.pos"}
    assert str(caught[0].message).splitlines()[1].endswith("x len(cache.keys)")
    assert calls[5].segments[0].failures[0].subject == "len(cache.keys)"
    assert "entry 4 missed: len(cache.keys) was 3, is now 4" in str(calls[5])
    assert "None" not in str(calls[5])
    assert "entry 8 missed" in str(calls[-1]) and "None" not in str(calls[-1])  # Past the limit.


def test_a_key_that_is_no_name_is_spelled_as_a_key():
    layers = nn.ModuleDict({key: nn.Linear(2, 2) for key in ("in", "1st", "a b", "out")})
    story = minidynamo.explain(lambda layers, x: [each(x) for each in layers.values()])
    guards = story(layers, torch.ones(2)).text("guards")
    for path in ("layers['in']", "layers['1st']", "layers['a b']", "layers.out"):
        assert f"{path}.weight" in guards


def test_the_nearest_entry_is_the_one_for_the_same_mode():
    def function(x, mode, sizes):
        return x + 1 if mode == "prefill" else x * len(sizes) + len(sizes[0])

    story = minidynamo.explain(function)(torch.ones(2), "prefill", None)
    story.again(torch.ones(2), "decode", ["a"]).again(torch.ones(2), "decode", ["b", "c"])
    assert {x.subject for x in story.recompiles[1].failures} == {"len(sizes)", "sizes[0]"}
