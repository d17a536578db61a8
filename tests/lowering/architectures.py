"""Six architectures from transformers, built small and with nothing to download."""

import pytest
import torch

transformers = pytest.importorskip("transformers")


def _text(batch, length):
    ids = torch.randint(3, 100, (batch, length))
    mask = torch.ones_like(ids)
    mask[0, -2:] = 0
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.clone()}


def _images(batch, side):
    return {"pixel_values": torch.randn(batch, 3, side, side), "labels": torch.randint(2, (batch,))}


_SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_SMALL_TEXT = {**_SMALL, "vocab_size": 100, "intermediate_size": 64}

ARCHITECTURES = {
    "GPT2LMHeadModel": ({**_SMALL, "vocab_size": 100, "bos_token_id": 0, "eos_token_id": 0}, _text),
    "LlamaForCausalLM": ({**_SMALL_TEXT, "num_key_value_heads": 2}, _text),
    "BertForMaskedLM": (_SMALL_TEXT, _text),
    "T5ForConditionalGeneration": (
        {
            **_SMALL,
            "vocab_size": 100,
            "d_kv": 8,
            "d_ff": 64,
            "num_decoder_layers": 2,
            "decoder_start_token_id": 0,
        },
        _text,
    ),
    "ViTForImageClassification": (
        {**_SMALL, "intermediate_size": 64, "image_size": 40, "patch_size": 8},
        _images,
    ),
    "ResNetForImageClassification": (
        {
            "embedding_size": 8,
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "problem_type": "single_label_classification",
        },
        _images,
    ),
}


def build(name):
    """The model, and a function from a batch size and a length to its keyword arguments."""
    options, make_inputs = ARCHITECTURES[name]
    kind = getattr(transformers, name)
    torch.manual_seed(0)
    return kind(kind.config_class(**options)), make_inputs
