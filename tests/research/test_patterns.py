"""`extend.replace_pattern`: what it finds, what it leaves, and what it says of either."""

import math
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import minidynamo
from minidynamo import ExtensionError, extend

pytestmark = pytest.mark.needs("autograd")
EXAMPLE, MASK = torch.randn(2, 2, 4, 8), torch.ones(4, 4).tril()


def attention(q, k, v):
    return (q @ k.transpose(-2, -1) / math.sqrt(q.size(-1))).softmax(-1) @ v


def fused(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


def masked(q, k, v, mask, scale):
    return (q @ k.mT * scale).masked_fill(mask == 0, -math.inf).softmax(-1) @ v


def fused_masked(q, k, v, mask, scale):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask != 0, scale=scale)


def biased(q, k, v, bias, scale):
    return (q @ k.mT * scale + bias).softmax(-1, dtype=torch.float32).to(q.dtype) @ v


def fused_biased(q, k, v, bias, scale):
    return F.scaled_dot_product_attention(q, k, v, attn_mask=bias, scale=scale)


def plain_rule():
    return extend.replace_pattern(attention, fused, [EXAMPLE] * 3)


def masked_rule():
    return extend.replace_pattern(masked, fused_masked, [EXAMPLE] * 3 + [MASK, 0.3])


def biased_rule():
    return extend.replace_pattern(biased, fused_biased, [EXAMPLE] * 3 + [MASK, 0.3])


def leaves(*shape, count=3, **options):
    return [torch.randn(shape, requires_grad=True, **options) for _ in range(count)]


def with_gradients(result, inputs):
    first = result[0] if isinstance(result, tuple) else result
    wanted = [x for x in inputs if x.requires_grad]
    return result, first.stride(), wanted and torch.autograd.grad(first.sin().sum(), wanted)


def run(function, rule, *inputs, level="forward", tolerance=1e-4, backend="aten", **options):
    """Results, strides and gradients must be eager's."""
    explain = minidynamo.explain(
        function, backend=backend, passes={level: rule}, fullgraph=True, **options
    )
    torch.manual_seed(0)
    story = explain(*inputs)
    torch.manual_seed(0)
    both = [with_gradients(each, inputs) for each in (story.result, function(*inputs))]
    torch.testing.assert_close(*both, rtol=tolerance, atol=tolerance)
    assert "op by op" not in str(story)
    return story


def methods(q, k, v):
    scores = q.matmul(k.permute(0, 1, 3, 2)).mul(q.size(-1) ** -0.5)
    return torch.matmul(F.softmax(scores, dim=3), v)


def in_place(q, k, v):
    scores = q @ k.mT
    scores /= math.sqrt(q.size(-1))
    return F.dropout(scores.softmax(-1), 0.0) @ v


def einsum(q, k, v):
    scores = torch.einsum("bhqd,bhkd->bhqk", q, k) / math.sqrt(q.size(-1))
    return torch.einsum("bhqk,bhkd->bhqd", scores.softmax(-1), v)


def einsum_with_heads_inside(q, k, v):
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(q.size(-1))
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def keys_transposed_at_once(q, k, v):
    q, k, v = q.transpose(1, 2), k.permute(0, 2, 3, 1), v.transpose(1, 2)
    return (((q @ k) / math.sqrt(v.size(-1))).softmax(-1) @ v).view(-1)


def checkpointed(q, k, v):
    return checkpoint(attention, q.sin(), k, v, use_reentrant=False)


@pytest.mark.parametrize(
    "shape", [(2, 3, 5, 4), pytest.param((1, 4, 4, 4), marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(
    "function",
    [
        attention,
        methods,
        in_place,
        einsum,
        einsum_with_heads_inside,
        keys_transposed_at_once,
        checkpointed,
    ],
)
def test_any_spelling(function, shape):
    story = run(function, rule := plain_rule(), *leaves(*shape))
    assert (rule.matches, rule.misses) == (1, [])
    assert "._softmax" not in story.text("joint") and "attention" in story.text("backward")


def test_a_pattern_in_einsum_finds_matmul():
    run(
        attention, rule := extend.replace_pattern(einsum, fused, [EXAMPLE] * 3), *leaves(2, 3, 5, 4)
    )
    assert rule.matches == 1


@pytest.mark.parametrize("shape", [(5, 4), (3, 5, 4), (2, 2, 3, 5, 4), (2, 3, 1, 4)])
def test_other_ranks_and_dtypes(shape):
    run(attention, rule := plain_rule(), *leaves(*shape, dtype=torch.float64))
    assert rule.matches == 1


@pytest.mark.parametrize("level", ["forward", "aten"])
def test_inference(level):
    inputs = torch.randn(3, 2, 3, 5, 4)
    story = run(methods, rule := plain_rule(), *inputs, level=level, backend="numpy", check=True)
    assert rule.matches == 1 and "._softmax" not in story.text("aten")


def nano_gpt(x, mask):
    batch, length, width = x.size(0), x.size(1), x.size(2) // 3
    q, k, v = (
        each.view(batch, length, 2, width // 2).transpose(1, 2) for each in x.split(width, 2)
    )
    scores = (q @ k.transpose(-2, -1)) * (1.0 / math.sqrt(k.size(-1)))
    scores = scores.masked_fill(mask[:, :, :length, :length] == 0, float("-inf"))
    return (F.softmax(scores, dim=-1) @ v).transpose(1, 2).contiguous().view(batch, length, width)


@pytest.mark.slow
@pytest.mark.skipif(torch.__version__ < "2.11", reason="its batched matmul fixes sizes")
def test_symbolic_sizes_stay_symbolic():
    mask, rule = torch.ones(1, 1, 16, 16).tril(), masked_rule()
    story = run(nano_gpt, rule, *leaves(3, 5, 24, count=1), mask, dynamic=True)
    inputs = (*leaves(4, 7, 24, count=1), mask)
    both = [with_gradients(x, inputs) for x in (story.again(*inputs).result, nano_gpt(*inputs))]
    torch.testing.assert_close(*both)
    assert (rule.matches, story.graph_count) == (1, 1)


@pytest.mark.slow
def test_layers_share_a_mask_and_save_less_than_half():
    def layers(x, mask):
        return nano_gpt(nano_gpt(x, mask).repeat(1, 1, 3), mask)

    inputs = (*leaves(2, 64, 12, count=1), torch.ones(1, 1, 64, 64).tril())
    before, after = run(layers, [], *inputs), run(layers, rule := masked_rule(), *inputs)
    assert rule.matches == 2 and after.saved_bytes < before.saved_bytes / 2


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["Llama", "GPT2", "Bert"])
def test_the_eager_attention_of_transformers(family, dtype):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 32}
    sizes |= {"intermediate_size": 8, "num_key_value_heads": 2, "attn_implementation": "eager"}
    config = getattr(transformers, f"{family}Config")(use_cache=False, **sizes)
    model = getattr(transformers, f"{family}Model")(config).eval().to(dtype)

    def no_cast(q, k, v, bias, scale):
        return (q @ k.mT * scale + bias).softmax(-1) @ v

    rules = [
        biased_rule(),
        extend.replace_pattern(no_cast, fused_biased, [EXAMPLE] * 3 + [MASK, 0.3]),
    ]
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    x = torch.randn(2, 6, 16, dtype=dtype, requires_grad=True)

    def hidden(x):
        return model(inputs_embeds=x, attention_mask=mask).last_hidden_state

    run(hidden, rules, x, tolerance=1e-4 if dtype is torch.float32 else 0.2)
    assert sum(rule.matches for rule in rules) == 2


def test_under_autocast():
    def mixed(q, k, v):
        with torch.autocast("cpu"):
            return methods(q, k, v)

    run(mixed, rule := plain_rule(), *leaves(2, 3, 5, 4), tolerance=0.05)
    assert rule.matches == 1


def test_rms_norm_with_its_epsilon_as_an_argument():
    def pattern(x, weight, eps):
        return x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + eps) * weight

    def replacement(x, weight, eps):
        return F.rms_norm(x, x.shape[-1:], weight, eps)

    def program(x, weight):
        return x + weight * (((x * x).mean(2).unsqueeze(2) + 0.5).rsqrt() * x)

    rule = extend.replace_pattern(pattern, replacement, [torch.randn(2, 4), torch.randn(4), 1e-6])
    run(program, rule, *leaves(2, 3, 5, count=1), *leaves(5, count=1))
    assert rule.matches == 1


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


def test_gelu_twice_and_one_that_is_not():
    def program(x):
        y = x * 0.5 * (1.0 + (0.7978845608028654 * (0.044715 * torch.pow(x, 3.0) + x)).tanh())
        z = gelu(y.t())
        return 0.5 * z * (1 + torch.tanh(math.sqrt(2 / math.pi) * (z + 0.05 * z**3)))

    rule = extend.replace_pattern(gelu, lambda x: F.gelu(x, approximate="tanh"), [torch.randn(4)])
    story = run(program, rule, *leaves(3, 4, count=1))
    assert rule.matches == 2 == story.text("joint").count("gelu_backward.default")
    (miss,) = rule.misses
    assert "test_patterns.py" in miss and "other=0.05 where the pattern has 0.044715" in miss
    assert str(rule).startswith("gelu -> <lambda>: 2 replaced, 1 missed")


def weights_returned(q, k, v):
    weights = (q @ k.mT / 2).softmax(-1)
    return weights @ v, weights


def hooked(q, k, v):
    weights = (q @ k.mT / 2).softmax(-1)
    weights.register_hook(lambda gradient: gradient * 2)
    return weights @ v


NEAR_MISSES = {
    "other=0.25 where the pattern has 0.5": lambda q, k, v: (q @ k.mT / 4).softmax(-1) @ v,
    "dim=2 where the pattern has 3": lambda q, k, v: (q @ k.mT / 2).softmax(-2) @ v,
    "cast to float16": lambda q, k, v: (q @ k.mT / 2).half().softmax(-1).float() @ v,
    "in one order where the pattern has another": lambda q, k, v: (q @ k.mT / 2).softmax(-1).mT @ v,
    "it has mul where": lambda q, k, v: F.dropout((q @ k.mT / 2).softmax(-1), 0.5) @ v,
    "it has detach where": lambda q, k, v: (q @ k.mT / 2).softmax(-1).detach() @ (v + q + k),
    "with other=a tensor": lambda q, k, v: (q @ k.mT * q.mean()).softmax(-1) @ v,
    "_softmax is also used after the graph": weights_returned,
    "_softmax is also used by": lambda q, k, v: torch.add(*weights_returned(q, k, v)),
}


@pytest.mark.parametrize("reason", NEAR_MISSES)
def test_a_near_miss_is_left_and_says_why(reason):
    run(NEAR_MISSES[reason], rule := plain_rule(), *leaves(2, 4, 4, 4))
    assert rule.matches == 0 and len(rule.misses) == 1 and reason in rule.misses[0], rule


def test_a_hook_inside_keeps_its_tensor():
    run(hooked, rule := plain_rule(), *leaves(2, 3, 5, 4))
    assert rule.matches == 0


def test_one_argument_is_one_tensor():
    rule = extend.replace_pattern(lambda x: x * x.sigmoid(), F.silu, [torch.randn(3)])
    run(lambda x, y: x * y.sigmoid() + x * x.t().sigmoid(), rule, *leaves(3, 3, count=2))
    assert rule.matches == 0 and "x and y where the pattern has one tensor" in str(rule)


def test_an_equal_constant_that_gives_another_dtype():
    rule = extend.replace_pattern(lambda x: x * 2, lambda x: x + x, [MASK])
    run(lambda x: (x * 2, x * 2.0, x / 0.5), rule, torch.arange(4))
    assert rule.matches == 1 and "float32 on cpu where the pattern has int64" in rule.misses[0]


def test_a_replacement_that_is_right_only_for_the_examples():
    rule = extend.replace_pattern(lambda x: x.exp().sum(1), lambda x: x.exp().sum(-1), [MASK])
    run(lambda x: x.exp().sum(1), rule, *leaves(3, 3, 3, count=1))
    run(lambda x: x.exp().sum(1), rule, *leaves(3, 4, 5, count=1))
    assert rule.matches == 0 and "other values" in rule.misses[0] and "not fit" in rule.misses[1]


@pytest.mark.parametrize("dynamic, matches", [(False, 1), (True, 0)])
def test_a_replacement_that_is_right_only_for_the_first_sizes(dynamic, matches):
    def mean(x):
        return x.exp().mean(-1)

    rule = extend.replace_pattern(mean, lambda x: x.exp().sum(-1) / 4, [MASK])
    story = run(mean, rule, torch.randn(3, 4), dynamic=dynamic)
    assert rule.matches == matches
    x = torch.randn(3, 6)
    torch.testing.assert_close(story.again(x).result, mean(x))


@pytest.mark.parametrize("inner", [torch.exp, lambda x: x])
def test_a_pattern_that_ends_in_a_cast(inner):
    rule = extend.replace_pattern(lambda x: inner(x.double()).float(), inner, [MASK])
    story = run(lambda x: inner(x.sin().double()).float().cos(), rule, *leaves(3, count=1))
    assert rule.matches == 1 and "_to_copy" not in story.text("joint")


def test_the_caller_may_write_to_a_result_that_the_replacement_would_save():
    inputs = leaves(2, 3, 5, 4)
    compiled = minidynamo.compile(attention, passes={"forward": plain_rule()})
    both = [with_gradients(each(*inputs).add_(1), inputs) for each in (compiled, attention)]
    torch.testing.assert_close(*both)


def test_a_result_does_not_become_an_input():
    rule = extend.replace_pattern(lambda x: -(-x), lambda x: x, [MASK])
    story = run(lambda x: x.neg().neg(), rule, x := torch.randn(3))
    assert rule.matches == 1 and story.result.data_ptr() != x.data_ptr()


def returns_the_old_value(x, buffer):
    old = buffer.neg().neg()
    buffer.add_(1)
    return x * 2, old


def uses_the_old_value(x, buffer):
    old = buffer.neg().neg()
    buffer[0].add_(1)
    return x * old, buffer


@pytest.mark.parametrize(
    "function, level", [(returns_the_old_value, "aten"), (uses_the_old_value, "joint")]
)
def test_an_argument_that_is_given_back_keeps_its_old_value(function, level):
    rule, x = extend.replace_pattern(lambda x: -(-x), lambda x: x, [MASK]), torch.ones(3)
    compiled = minidynamo.compile(function, backend="aten", passes={level: rule})
    both = (each(x.requires_grad_(), torch.zeros(3)) for each in (compiled, function))
    torch.testing.assert_close(*both)
    assert rule.matches == 1


class StraightThrough(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.round())
    backward = staticmethod(lambda ctx, gradient: gradient)


@pytest.mark.parametrize(
    "pattern, replacement, examples, words",
    [
        (attention, fused, [EXAMPLE], "the pattern attention failed: TypeError"),
        (attention, fused, EXAMPLE, "must be a list or tuple"),
        (attention, gelu, [EXAMPLE] * 3, "the replacement gelu failed: TypeError"),
        (gelu, torch.sum, [EXAMPLE], r"the replacement sum .* gives float32\[\]"),
        (gelu, None, [EXAMPLE], "the replacement None"),
        (torch.round, StraightThrough.apply, [MASK], "the replacement .*register_autograd"),
        (torch.no_grad()(gelu), gelu, [MASK], "the pattern gelu .*no_grad"),
        (torch.t, gelu, [MASK], "nothing but views"),
        (torch.relu_, gelu, [MASK], "writes in place"),
        (torch.sort, gelu, [MASK], "one tensor"),
        (F.dropout, gelu, [MASK], "random numbers"),
        (lambda x, y: x.sin(), torch.add, [MASK, MASK], "argument 1"),
        (lambda x: x * MASK, gelu, [MASK], "not one of its arguments"),
        (lambda x: x * x.sum().item(), gelu, [MASK], "the pattern <lambda> failed"),
    ],
)
def test_a_malformed_pattern_is_named(pattern, replacement, examples, words):
    with pytest.raises(ExtensionError, match=words):
        extend.replace_pattern(pattern, replacement, examples)


@pytest.mark.parametrize("level", ["torch", "loops"])
def test_a_level_without_aten_graphs_is_refused_before_a_write(level):
    x = torch.ones(3)
    with pytest.raises(ExtensionError, match="attention -> fused .* is for the levels"):
        minidynamo.compile(lambda x: x.add_(1) * 2, backend="numpy", passes={level: plain_rule()})(
            x
        )
    assert x.tolist() == [1, 1, 1]


def test_it_can_be_pickled():
    run(attention, rule := pickle.loads(pickle.dumps(plain_rule())), *leaves(2, 3, 5, 4))
    assert rule.matches == 1
