"""A small GPT, written as anybody would write it. Step 9 trains it."""

import math

import torch
import torch.nn.functional as F
from torch import nn

VOCABULARY, CONTEXT = 32, 16


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.register_buffer("future", torch.ones(CONTEXT, CONTEXT).triu(1).bool())

    def forward(self, x):
        batch, time, width = x.shape
        parts = self.project(x).split(width, dim=2)
        q, k, v = [part.view(batch, time, self.heads, -1).transpose(1, 2) for part in parts]
        scores = q @ k.transpose(-2, -1) / math.sqrt(k.size(-1))
        weights = F.softmax(scores.masked_fill(self.future[:time, :time], -math.inf), dim=-1)
        return self.mix((weights @ v).transpose(1, 2).reshape(batch, time, width))


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.first_norm, self.attention = nn.LayerNorm(width), Attention(width, heads)
        self.second_norm, self.dropout = nn.LayerNorm(width), nn.Dropout(0.1)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        x = x + self.attention(self.first_norm(x))
        return x + self.dropout(self.down(gelu(self.up(self.second_norm(x)))))


class GPT(nn.Module):
    def __init__(self, width=32, heads=2, depth=2):
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.places(torch.arange(tokens.size(1)))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def train(model, batches, seed):
    """Learn to predict each next token, and return the loss on each batch."""
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.2, momentum=0.5), []
    torch.manual_seed(seed)  # For dropout.
    for batch in batches:
        loss = F.cross_entropy(model(batch[:, :-1]).flatten(0, 1), batch[:, 1:].flatten())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses
