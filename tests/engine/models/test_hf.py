import sys

import pytest
import torch
import transformers

from gradcost import SpecError
from gradcost.errors import MissingExtraError
from tests.support.measuring import profile_of, yardstick_peak

ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
ENCODER |= {"intermediate_size": 32}
GPT2 = {"model_type": "gpt2", "n_layer": 1, "n_embd": 16, "n_head": 2, "vocab_size": 50}
GPT2 |= {"n_positions": 32}
LLAMA = {"model_type": "llama", "vocab_size": 50, **ENCODER}
BERT = {"model_type": "bert", "vocab_size": 50, **ENCODER}
T5 = {"model_type": "t5", "d_model": 16, "d_ff": 32, "d_kv": 8, "num_layers": 1, "vocab_size": 50}
BART = {"model_type": "bart", "d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
BART |= {"vocab_size": 50}
VIT = {"model_type": "vit", "image_size": 32, **ENCODER}


def hf(config, **fields):
    return {"kind": "hf", "config": config, **fields}


@pytest.mark.parametrize("backward", [True, False])
@pytest.mark.parametrize(
    ("config", "task", "model_class"),
    [
        (GPT2, "causal-lm", "GPT2LMHeadModel"),
        (LLAMA, None, "LlamaForCausalLM"),
        (BERT, None, "BertForMaskedLM"),
        (BERT, "sequence-classification", "BertForSequenceClassification"),
        (GPT2 | {"num_labels": 1}, "sequence-classification", "GPT2ForSequenceClassification"),
        (BART, "sequence-classification", "BartForSequenceClassification"),
        (T5, "sequence-to-sequence", "T5ForConditionalGeneration"),
        (VIT, "image-classification", "ViTForImageClassification"),
    ],
)
def test_each_task_runs_its_head(config, task, model_class, backward):
    profile = profile_of(hf(config, task=task), batch_size=2, backward=backward)
    assert next(f.name for f in profile.functions if f.module == "") == model_class
    assert (profile.memory.leak_bytes_per_step, profile.notes) == (0, [])
    nodes = [f for f in profile.functions if f.kind == "autograd"]
    assert bool(nodes) is backward
    assert all(f.module is not None and f.source.startswith("transformers/") for f in nodes)


def test_the_peak_is_that_of_the_model_built_by_hand():
    profile = profile_of(hf(LLAMA | {"dtype": "bfloat16"}, seq_len=24), batch_size=3)
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=50, **ENCODER))
    tokens = torch.randint(50, (3, 24))
    expected = yardstick_peak(model, lambda: model(tokens, labels=tokens).loss.backward())
    assert profile.memory.step_peak_bytes == expected
    assert profile.memory.at_peak["parameters"] == 4 * model.num_parameters()
    assert profile.memory.at_peak["inputs"] == tokens.nbytes


def test_the_profile_says_which_task_and_length_were_chosen():
    model = profile_of(hf(GPT2), batch_size=1).spec.model
    assert (model.task, model.seq_len) == ("causal-lm", 32)


def test_a_key_that_the_config_does_not_declare_gets_a_note():
    (note,) = profile_of(hf(GPT2 | {"colour": "red"}), batch_size=1).notes
    assert "colour" in note


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (hf({"model_type": "lama"}), "nearest is 'llama'"),
        (
            hf({"model_type": "gpt2", "n_layers": 1}),
            "n_layers: unknown key. Did you mean 'n_layer'",
        ),
        (hf(VIT, task="causal-lm"), "Use image-classification"),
        (hf(GPT2, seq_len=33), "has 32 positions"),
        (hf(BERT | {"model_type": "roberta"}, seq_len=511), "has 510 positions"),
    ],
)
def test_what_the_model_cannot_do_is_refused(model, message):
    with pytest.raises(SpecError, match=message):
        profile_of(model)


@pytest.mark.parametrize(
    ("model", "library", "extra"),
    [
        (hf(GPT2), "transformers", "hf"),
        ({"kind": "zoo", "name": "gpt2"}, "transformers", "hf"),
        ({"kind": "timm", "name": "resnet18"}, "timm", "timm"),
        ({"kind": "torchvision", "name": "resnet18"}, "torchvision", "torchvision"),
    ],
)
def test_a_missing_extra_gives_the_install_command(model, library, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(MissingExtraError, match=rf'pip install ".\[{extra}\]"'):
        profile_of(model)
