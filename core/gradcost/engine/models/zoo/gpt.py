"""Two small causal language models: Hugging Face's GPT-2, and one that needs torch alone."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from gradcost.engine.models.extras import import_extra
from gradcost.errors import SpecError


class Attention(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads, self.dropout = heads, dropout
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)

    def forward(self, x: Tensor) -> Tensor:
        # Each is (batch, heads, positions, width / heads).
        q, k, v = self.qkv(x).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        dropout = self.dropout if self.training else 0.0
        mixed = functional.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(width)
        self.attention = Attention(width, heads, dropout)
        self.mlp_norm = nn.LayerNorm(width)
        self.mlp = nn.Sequential(
            nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x)))
        output: Tensor = x + self.dropout(self.mlp(self.mlp_norm(x)))
        return output


class GPT(nn.Module):
    def __init__(
        self, layers: int, width: int, heads: int, seq_len: int, vocab: int, dropout: float
    ) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab, width)
        self.positions = nn.Parameter(torch.zeros(seq_len, width))
        self.blocks = nn.Sequential(*(Block(width, heads, dropout) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab, bias=False)
        self.head.weight = self.tokens.weight
        nn.init.normal_(self.tokens.weight, std=0.02)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.positions[: tokens.shape[1]])
        logits: Tensor = self.head(self.norm(x))
        return logits


class TokenLoss(nn.CrossEntropyLoss):
    def forward(self, input: Tensor, target: Tensor) -> Tensor:
        return super().forward(input.flatten(0, 1), target.flatten())


def gpt(
    batch_size: int = 4,
    layers: int = 4,
    width: int = 128,
    heads: int = 4,
    seq_len: int = 128,
    vocab: int = 1024,
    dropout: float = 0.1,
) -> dict[str, Any]:
    _check_heads(width, heads)
    model = GPT(layers, width, heads, seq_len, vocab, dropout)
    tokens, following = torch.randint(vocab, (2, batch_size, seq_len))
    return {"model": model, "inputs": tokens, "target": following, "loss": TokenLoss()}


def gpt2(
    batch_size: int = 4,
    layers: int = 8,
    width: int = 256,
    seq_len: int = 256,
    vocab: int = 1024,
    dropout: float = 0.1,
) -> dict[str, Any]:
    _check_heads(width, 4)
    transformers = import_extra("hf")
    config = transformers.GPT2Config(
        n_layer=layers, n_embd=width, n_head=4, n_positions=seq_len, vocab_size=vocab,
        attn_pdrop=dropout, embd_pdrop=dropout, resid_pdrop=dropout,
        use_cache=False, bos_token_id=0, eos_token_id=0,
    )  # fmt: skip
    tokens = torch.randint(vocab, (batch_size, seq_len))
    model = transformers.GPT2LMHeadModel(config)
    return {"model": model, "inputs": {"input_ids": tokens, "labels": tokens}}


def _check_heads(width: int, heads: int) -> None:
    if width % heads:
        raise SpecError(f"model.args.width: is {width}. Use a multiple of the {heads} heads.")
