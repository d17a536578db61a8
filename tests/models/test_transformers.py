"""Real models trace as one graph, through Python's protocols alone."""

import pytest
import torch
from harness import assert_same

import minidynamo

transformers = pytest.importorskip("transformers")

from lowering.architectures import ARCHITECTURES, build  # noqa: E402

TEXT = {"vocab_size": 100, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4}
DECODER = {**TEXT, "intermediate_size": 32, "num_key_value_heads": 2, "pad_token_id": 0}
OTHERS = {
    "MistralForCausalLM": DECODER,
    "MixtralForCausalLM": {**DECODER, "num_local_experts": 2},
    "Qwen3ForCausalLM": DECODER,
    "Gemma2ForCausalLM": {**DECODER, "head_dim": 8},
    "OPTForCausalLM": {**TEXT, "ffn_dim": 32, "word_embed_proj_dim": 32},
    "GPTNeoXForCausalLM": {**TEXT, "intermediate_size": 32},
    "BloomForCausalLM": TEXT,
    "RobertaModel": {**TEXT, "intermediate_size": 32},
    "DistilBertModel": {**TEXT, "hidden_dim": 32},
    "DebertaV2Model": {**TEXT, "intermediate_size": 32, "relative_attention": True},
    "BartModel": {
        **{"vocab_size": 100, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1},
        **{"encoder_ffn_dim": 32, "decoder_ffn_dim": 32},
    },
    "MambaForCausalLM": {"vocab_size": 100, "hidden_size": 16, "num_hidden_layers": 2},
    "ConvNextModel": {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
    "SwinModel": {
        "image_size": 32,
        "embed_dim": 8,
        "depths": [2],
        "num_heads": [2],
        "window_size": 4,
    },
}


def tensors_of(output):
    return {name: value for name, value in output.items() if isinstance(value, torch.Tensor)}


def compare(compiled, model, inputs):
    with torch.no_grad():
        got, want = compiled(**inputs), model(**inputs)
    assert (type(got), list(got)) == (type(want), list(want))
    assert_same(tensors_of(got), tensors_of(want))


def without_labels(inputs, name):
    labels = inputs.pop("labels")
    return inputs | ({"decoder_input_ids": labels} if name.startswith("T5") else {})


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_one_graph_on_the_default_backend(name):
    model, make_inputs = build(name)
    compiled = minidynamo.compile(model.eval(), fullgraph=True)
    for _ in range(2):
        compare(compiled, model, without_labels(make_inputs(2, 40), name))
    assert minidynamo.stats().graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_other_architectures(name):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**OTHERS[name])).eval()
    is_text = model.main_input_name == "input_ids"
    example = torch.randint(3, 100, (2, 8)) if is_text else torch.randn(2, 3, 32, 32)
    compare(minidynamo.compile(model, fullgraph=True), model, {model.main_input_name: example})
    assert minidynamo.stats().graphs == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["GPT2LMHeadModel", "BertForMaskedLM", "ResNetForImageClassification"]
)
def test_ten_sizes_take_at_most_three_compilations(name):
    model, make_inputs = build(name)
    compiled = minidynamo.compile(model.eval(), fullgraph=True)
    sizes = [
        (2, 32),
        (2, 40),
        (3, 40),
        (5, 64),
        (4, 33),
        (7, 47),
        (2, 96),
        (6, 35),
        (3, 50),
        (8, 41),
    ]
    for batch, length in sizes:
        compare(compiled, model, without_labels(make_inputs(batch, length), name))
    assert 2 <= minidynamo.stats().graphs <= 3


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "LlamaForCausalLM"])
def test_generating_fifty_tokens_takes_at_most_three_compilations(name):
    model, _ = build(name)
    prompt = torch.randint(3, 100, (1, 5))
    options = {"max_new_tokens": 50, "min_new_tokens": 50, "do_sample": False, "pad_token_id": 0}
    want = model.eval().generate(prompt, **options)
    got = minidynamo.compile(model, fullgraph=True).generate(prompt, **options)
    assert torch.equal(got, want) and got.size(1) == 55
    assert 2 <= minidynamo.stats().graphs <= 3
