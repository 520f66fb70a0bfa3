"""A random batch, with labels, for each Hugging Face task."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradcost.engine.models.workload import IGNORED_LABEL


def _tokens(config: Any, batch_size: int, seq_len: int) -> Tensor:
    return torch.randint(config.get_text_config().vocab_size, (batch_size, seq_len))


def _classes(config: Any, batch_size: int) -> Tensor:
    if config.num_labels == 1:
        return torch.randn(batch_size)
    if config.problem_type in ("regression", "multi_label_classification"):
        return torch.rand(batch_size, config.num_labels)
    return torch.randint(config.num_labels, (batch_size,))


def _causal(config: Any, batch_size: int, seq_len: int) -> dict[str, Tensor]:
    tokens = _tokens(config, batch_size, seq_len)
    return {"input_ids": tokens, "labels": tokens}


def _masked(config: Any, batch_size: int, seq_len: int) -> dict[str, Tensor]:
    tokens = _tokens(config, batch_size, seq_len)
    labels = torch.full_like(tokens, IGNORED_LABEL)
    # Every seventh token is about BERT's 15%.
    labels[:, ::7] = tokens[:, ::7]
    return {"input_ids": tokens, "labels": labels}


def _seq2seq(config: Any, batch_size: int, seq_len: int) -> dict[str, Tensor]:
    return {name: _tokens(config, batch_size, seq_len) for name in ("input_ids", "labels")}


def _sequences(config: Any, batch_size: int, seq_len: int) -> dict[str, Tensor]:
    tokens = _tokens(config, batch_size, seq_len)
    if config.is_encoder_decoder:
        # These heads read the end-of-sequence token, and want as many in each row.
        end = config.eos_token_id
        tokens[tokens == end] = end - 1 if end else 1
        tokens[:, -1] = end
    return {"input_ids": tokens, "labels": _classes(config, batch_size)}


def _images(config: Any, batch_size: int, _: int) -> dict[str, Tensor]:
    vision = getattr(config, "vision_config", config)
    size = getattr(vision, "image_size", None) or 224
    height, width = (size, size) if isinstance(size, int) else size
    pixels = torch.randn(batch_size, getattr(vision, "num_channels", 3), height, width)
    return {"pixel_values": pixels, "labels": _classes(config, batch_size)}


BATCHES: dict[str, Callable[[Any, int, int], dict[str, Tensor]]] = {
    "causal-lm": _causal,
    "masked-lm": _masked,
    "seq2seq": _seq2seq,
    "sequence-classification": _sequences,
    "image-classification": _images,
}
