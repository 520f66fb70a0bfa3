"""What all batches are made from: the model's signature, its sizes, and random tokens."""

import inspect
import math
import re
from contextlib import nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from gradcost.engine.models.workload import IGNORED_LABEL
from gradcost.engine.ops import estimating
from gradcost.errors import SpecError
from gradcost.spec import HfModel

Inputs = dict[str, Any]

SEQ_LEN = 128
_SIZES = ("seq_len", "image_size", "audio_seconds")
_OF_MEDIA = re.compile("vision|visual|image|audio|qformer")


class NoBatchError(Exception):
    def __init__(self, what: str) -> None:
        self.what = what


def setting(config: Any, *names: str) -> Any:
    """The first of these that the config has. Each model has its own name for a size."""
    return next(
        (found for name in names if (found := getattr(config, name, None)) is not None), None
    )


def readable_noise(*shape: int) -> Tensor:
    """For an input in which the model looks for padding. An estimate leaves `randn` undrawn."""
    noise = torch.empty(shape)
    with estimating.suspended() if estimating.has_values(noise) else nullcontext():
        return noise.normal_()


def masked_labels(tokens: Tensor) -> Tensor:
    labels = torch.full_like(tokens, IGNORED_LABEL)
    # Every seventh token is about BERT's 15%.
    labels[:, ::7] = tokens[:, ::7]
    return labels


class BatchMaker:
    def __init__(self, model: Any, section: HfModel, size: int) -> None:
        self.model, self.config, self.size = model, model.config, size
        self.notes: list[str] = []
        self._section, self._used = section, dict[str, Any]()
        self._arguments = inspect.signature(model.forward).parameters

    def takes(self, *names: str) -> str | None:
        """The first of these that the model's forward has as an argument."""
        return next((name for name in names if name in self._arguments), None)

    def taken(self, inputs: Inputs) -> Inputs:
        return {name: value for name, value in inputs.items() if self.takes(name)}

    def asked(self, field: str, default: Any) -> Any:
        """One of the spec's sizes. Only those that a batch has asked for have an effect."""
        self._used[field] = getattr(self._section, field) or default
        return self._used[field]

    def sizes(self, task: str) -> dict[str, Any]:
        for field in _SIZES:
            if getattr(self._section, field) and field not in self._used:
                raise SpecError(
                    f"model.{field}: has no effect on {type(self.model).__name__} under the task "
                    f"{task}, which takes its size from its config or other fields. Remove it."
                )
        # The others stay out of the profile's spec, so that an older client reads it.
        return {"seq_len": self._used.get("seq_len")}

    @cached_property
    def text_config(self) -> Any:
        if not self.takes("input_ids") and (
            decoder := setting(self.config, "decoder", "decoder_config")
        ):
            return decoder
        own = setting(self.config, "model_config", "text_encoder")
        return own or (setting(self.config, "vlm_config") or self.config).get_text_config()

    @cached_property
    def vocabulary(self) -> int:
        names = ("vocab_size", "src_vocab_size", "num_hash_buckets")
        return int(setting(self.text_config, *names) or self.config.vocab_size)

    def seq_len(self, default: int = SEQ_LEN) -> int:
        most = self._positions()
        if axes := setting(self.config, "axial_pos_shape"):  # Reformer trains on no other length.
            default = math.prod(axes)
        length: int = self.asked("seq_len", min(default, most or default))
        if most and length > most:
            raise SpecError(
                f"model.seq_len: is {length}, but the model has {most} positions. Use {most} or "
                "fewer."
            )
        return length

    def tokens(self, *shape: int) -> Tensor:
        tokens = torch.randint(self.vocabulary, shape or (self.size, self.seq_len()))
        # Such a token would stand for a part of an image or a sound.
        reserved = {
            value
            for name, value in vars(self.config).items()
            if re.match(r"(image|video|audio|vision)\w*_(token|patch)_(id|index)$", name)
            and isinstance(value, int)
        }
        if reserved:
            free = min(set(range(1, len(reserved) + 2)) - reserved)
            for token in reserved:
                tokens.masked_fill_(tokens == token, free)
        return tokens

    def classes(self) -> Tensor:
        count = self.config.num_labels
        if count == 1:
            return torch.randn(self.size)
        if self.config.problem_type in ("regression", "multi_label_classification"):
            return torch.rand(self.size, count)
        return torch.randint(count, (self.size,))

    def _positions(self) -> int | None:
        """Rotary and relative positions have no last one."""
        most = setting(self.text_config, "max_position_embeddings", "max_target_positions") or 0
        tables = [
            module
            for name, module in self.model.named_modules()
            if isinstance(module, nn.Embedding)
            and ("position" in name or name.endswith("wpe"))
            and not _OF_MEDIA.search(name)
            and (self.takes("input_ids") or "decoder" in name)
        ]
        if not tables or most <= 0:
            return None
        # RoBERTa counts positions from after its padding index.
        return int(min(most, tables[0].num_embeddings - 1 - (tables[0].padding_idx or -1)))
