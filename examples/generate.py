"""Generate text with pretrained DistilGPT-2 and a compiled forward, and check it against eager.

Needs `transformers`, and downloads about 350 MB from huggingface.co the first time.
"""

import time

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import minidynamo

NAME = "distilbert/distilgpt2"

tokenizer = AutoTokenizer.from_pretrained(NAME)
model = AutoModelForCausalLM.from_pretrained(NAME).eval()
prompt = tokenizer("A compiler is a program that", return_tensors="pt")


def generate(label: str) -> torch.Tensor:
    start = time.perf_counter()
    tokens = model.generate(
        **prompt, max_new_tokens=50, do_sample=False, pad_token_id=tokenizer.eos_token_id
    )
    print(f"{label}: {time.perf_counter() - start:.1f} s")
    return tokens


expected = generate("eager")
model.forward = minidynamo.compile(model.forward, fullgraph=True)
for label in ("compiled, first run", "compiled, second run"):
    tokens = generate(label)
    assert torch.equal(tokens, expected), "the compiled model chose other tokens"

print(tokenizer.decode(tokens[0]))
print(f"The same {tokens.size(1)} tokens as eager, from {minidynamo.stats().graphs} graphs.")
