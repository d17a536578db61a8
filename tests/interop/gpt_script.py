"""A training script as people write them for `torch.compile`: train, evaluate, resume and sample.

It knows nothing of minidynamo. test_gpt_script.py changes one word of it. With `--eager` it does
not compile, and with `--bare` its checkpoints hold the keys of the module inside the compiled one.
"""

import math
import sys
from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional as F

BATCH_SIZE, CHECKPOINT, PREFIX = 8, "checkpoint.pt", "_orig_mod."


@dataclass
class Config:
    block_size: int = 16
    vocab_size: int = 29
    n_layer: int = 2
    n_head: int = 2
    n_embd: int = 32
    dropout: float = 0.1


class Attention(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.c_attn = nn.Linear(config.n_embd, 3 * config.n_embd)
        self.c_proj = nn.Linear(config.n_embd, config.n_embd)
        self.drop, self.n_head = nn.Dropout(config.dropout), config.n_head
        self.register_buffer("bias", torch.ones(config.block_size, config.block_size).tril())

    def forward(self, x, past):
        B, T, C = x.size()
        parts = self.c_attn(x).split(C, dim=2)
        q, k, v = (each.view(B, T, self.n_head, -1).transpose(1, 2) for each in parts)
        if past is not None:
            k, v = torch.cat([past[0], k], dim=2), torch.cat([past[1], v], dim=2)
        total = k.size(2)
        scores = q @ k.transpose(-2, -1) * (1.0 / math.sqrt(k.size(-1)))
        scores = scores.masked_fill(self.bias[total - T : total, :total] == 0, float("-inf"))
        y = self.drop(F.softmax(scores, dim=-1)) @ v
        return self.c_proj(y.transpose(1, 2).contiguous().view(B, T, C)), (k, v)


class Block(nn.Module):
    def __init__(self, config):
        super().__init__()
        width = config.n_embd
        self.ln_1, self.attn = nn.LayerNorm(width), Attention(config)
        self.ln_2 = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x, past):
        attended, present = self.attn(self.ln_1(x), past)
        x = x + attended
        return x + self.mlp(self.ln_2(x)), present


class GPT(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config = config
        self.wte = nn.Embedding(config.vocab_size, config.n_embd)
        self.wpe = nn.Embedding(config.block_size, config.n_embd)
        self.h = nn.ModuleList(Block(config) for _ in range(config.n_layer))
        self.ln_f = nn.LayerNorm(config.n_embd)
        self.lm_head = nn.Linear(config.n_embd, config.vocab_size, bias=False)
        self.wte.weight = self.lm_head.weight

    def forward(self, idx, targets=None, cache=None):
        start, t = cache[0][0].size(2) if cache else 0, idx.size(1)
        assert start + t <= self.config.block_size, f"cannot forward {start + t} tokens"
        x = self.wte(idx) + self.wpe(torch.arange(start, start + t, device=idx.device))
        presents = []
        for layer, block in enumerate(self.h):
            x, present = block(x, cache[layer] if cache else None)
            presents.append(present)
        x = self.ln_f(x)
        if targets is None:
            return self.lm_head(x[:, [-1], :]), presents
        logits = self.lm_head(x)
        return logits, F.cross_entropy(logits.view(-1, logits.size(-1)), targets.view(-1))

    @torch.no_grad()
    def generate(self, idx, max_new_tokens, temperature=1.0, top_k=None):
        size = self.config.block_size
        for _ in range(max_new_tokens):
            logits, _ = self(idx if idx.size(1) <= size else idx[:, -size:])
            idx = torch.cat((idx, sample(logits, temperature, top_k)), dim=1)
        return idx

    @torch.inference_mode()
    def generate_with_cache(self, idx, max_new_tokens, temperature=1.0, top_k=None):
        cache, new = None, idx
        for _ in range(max_new_tokens):
            logits, cache = self(new, cache=cache)
            new = sample(logits, temperature, top_k)
            idx = torch.cat((idx, new), dim=1)
        return idx


def sample(logits, temperature, top_k):
    logits = logits[:, -1, :] / temperature
    if top_k is not None:
        best, _ = torch.topk(logits, min(top_k, logits.size(-1)))
        logits[logits < best[:, [-1]]] = -float("inf")
    return torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)


def batches(data):
    """The last is smaller."""
    for rows in data.split(BATCH_SIZE):
        yield rows[:, :-1].contiguous(), rows[:, 1:].contiguous()


def train(model, optimizer):
    model.train()
    for x, y in batches(train_data):
        _, loss = model(x, y)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        print("train", loss.item())


@torch.no_grad()
def evaluate(model):
    model.eval()
    print("val", *(model(x, y)[1].item() for x, y in batches(val_data)))


def show_samples(model):
    model.eval()
    for rows, length in ((1, 1), (1, 5), (3, 1), (3, 4)):
        prompt = val_data[:rows, :length].clone()
        print("sample", *model.generate(prompt, 20, 0.8, top_k=10).flatten().tolist())
        print("cached", *model.generate_with_cache(prompt, 10, top_k=10).flatten().tolist())


def build(checkpoint=None):
    model = GPT(Config())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, eps=1e-4)
    if checkpoint:
        state = checkpoint["model"]
        if "--bare" not in sys.argv:
            state = {key.removeprefix(PREFIX): value for key, value in state.items()}
        model.load_state_dict(state)
        optimizer.load_state_dict(checkpoint["optimizer"])
    if "--eager" not in sys.argv:
        model = torch.compile(model, mode="reduce-overhead", backend="inductor")
    return model, optimizer


torch.manual_seed(1337)
train_data, val_data = torch.randint(Config.vocab_size, (19 + 17, Config.block_size + 1)).split(19)
checkpoint = None
for _ in range(2):
    model, optimizer = build(checkpoint)
    evaluate(model)
    train(model, optimizer)
    evaluate(model)
    show_samples(model)
    saved = model._orig_mod if "--bare" in sys.argv else model
    torch.save({"model": saved.state_dict(), "optimizer": optimizer.state_dict()}, CHECKPOINT)
    checkpoint = torch.load(CHECKPOINT)
