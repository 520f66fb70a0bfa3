"""A config as it was published builds that class, with a batch that reaches all its parts."""

import json
import math

import pytest
import torch
import transformers

from gradcost import SpecError
from gradcost.engine.failures import failure_of
from gradcost.engine.measure.recorder.owners import Owners
from gradcost.engine.models import build_workload
from gradcost.report.headline import headline_text
from gradcost.spec import parse_spec
from gradcost.wire import Request
from tests.support.measuring import profile_of, yardstick_peak
from tests.support.published import (
    BERT,
    CLIP,
    LLAMA,
    LLAVA,
    SIZES,
    VISION,
    WAV2VEC2,
    WHISPER,
    published,
)

QWEN = {"model_type": "qwen2_vl", "image_token_id": 7, "vision_start_token_id": 8}
QWEN["vision_config"] = {"depth": 1, "embed_dim": 32, "num_heads": 2, "hidden_size": 32}
QWEN["text_config"] = {key: LLAMA[key] for key in LLAMA.keys() - {"model_type"}}
QWEN["text_config"]["rope_scaling"] = {"rope_type": "default", "mrope_section": [2, 3, 3]}
QWEN_AUDIO = {"model_type": "qwen2_audio", "audio_token_index": 7, "text_config": LLAMA}
QWEN_AUDIO["audio_config"] = {key: WHISPER[key] for key in WHISPER if key.startswith("encoder")}
QWEN_AUDIO["audio_config"] |= {"d_model": 32, "max_source_positions": 50}
SPEECHT5 = {key: WHISPER[key] for key in WHISPER if key.startswith(("encoder", "decoder"))}
SPEECHT5 |= {"model_type": "speecht5", "hidden_size": 32, "speech_decoder_postnet_units": 8}
SPEECHT5 |= {"encoder_layerdrop": 0.0, "decoder_layerdrop": 0.0}
PARAKEET = {"model_type": "parakeet_ctc"}
PARAKEET["encoder_config"] = SIZES | {"layerdrop": 0.0, "subsampling_conv_channels": 8}

SMOLVLM = {"model_type": "smolvlm", "image_token_id": 7, "pad_token_id": 0, "text_config": LLAMA}
SMOLVLM["vision_config"] = VISION | {"image_size": 128, "patch_size": 32}


def built(model, **fields):
    return build_workload(Request(spec=parse_spec({"model": model, "batch_size": 2, **fields})))


@pytest.mark.parametrize(
    ("config", "name", "task"),
    [
        (WHISPER, "WhisperForConditionalGeneration", "speech-seq2seq"),
        (WHISPER, "WhisperForAudioClassification", "audio-classification"),
        (WAV2VEC2, "Wav2Vec2ForCTC", "ctc"),
        (WAV2VEC2, "Wav2Vec2ForSequenceClassification", "audio-classification"),
        (CLIP, "CLIPModel", "contrastive"),
        (LLAVA, "LlavaForConditionalGeneration", "image-text-to-text"),
        (QWEN, "Qwen2VLForConditionalGeneration", "image-text-to-text"),
        (QWEN_AUDIO, "Qwen2AudioForConditionalGeneration", "speech-seq2seq"),
        (SPEECHT5, "SpeechT5ForTextToSpeech", "text-to-speech"),
        (PARAKEET, "ParakeetForCTC", "ctc"),
        (BERT, "BertForTokenClassification", "token-classification"),
        (BERT, "BertForQuestionAnswering", "question-answering"),
        (BERT, "BertForMultipleChoice", "multiple-choice"),
        (BERT, "BertForPreTraining", "pretraining"),
        (BERT | {"model_type": "visual_bert"}, "VisualBertForPreTraining", "pretraining"),
        (BERT | VISION | {"model_type": "vilt"}, "ViltForQuestionAnswering", "question-answering"),
    ],
)
def test_the_published_class_trains_all_its_layers(config, name, task):
    workload = built(published(config, name))
    assert (type(workload.model).__name__, workload.resolved["task"]) == (name, task)
    loss = workload.loss_of(workload.forward())
    loss.backward()
    assert loss.isfinite()
    kinds = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)
    layers = [module for module in workload.model.modules() if isinstance(module, kinds)]
    assert all(weight.grad is not None for layer in layers for weight in layer.parameters())
    assert built(published(config, name), backward=False).forward().get("loss") is None


@pytest.mark.parametrize(
    ("config", "name"), [(WHISPER, "WhisperForConditionalGeneration"), (CLIP, "CLIPModel")]
)
def test_a_config_that_names_no_class_builds_the_whole_model(config, name):
    assert type(built({"kind": "hf", "config": config}).model).__name__ == name


def test_a_vision_language_model_has_the_peak_of_one_built_by_hand():
    model = transformers.LlavaForConditionalGeneration(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(LLAVA)))
    )
    # An image of 32 pixels has 16 patches of 8.
    tokens = torch.tensor([[1] + [7] * 16 + [2] * 9] * 2)
    batch = {"input_ids": tokens, "labels": tokens, "pixel_values": torch.randn(2, 3, 32, 32)}
    expected = yardstick_peak(model, lambda: model(**batch).loss.backward())
    spec = published(LLAVA, "LlavaForConditionalGeneration", seq_len=10)
    measured, estimated = (profile_of(spec, batch_size=2, estimate=flag) for flag in (False, True))
    assert measured.memory.step_peak_bytes == expected
    assert estimated.memory.step_peak_bytes == pytest.approx(expected, rel=0.01)
    assert measured.notes == ["Each sample has 16 image tokens before its 10 tokens of text."]


def test_a_ctc_loss_is_estimated_as_it_is_measured():
    # With so many letters, an estimate cannot compute the loss.
    model = published(WAV2VEC2 | {"vocab_size": 2100}, "Wav2Vec2ForCTC", audio_seconds=1)
    measured, estimated = (profile_of(model, batch_size=2, estimate=flag) for flag in (False, True))
    assert estimated.memory.step_peak_bytes == pytest.approx(
        measured.memory.step_peak_bytes, rel=0.01
    )


@pytest.mark.parametrize("estimate", [False, True])
def test_layerdrop_is_turned_off_only_for_an_estimate(estimate):
    model = published(WAV2VEC2 | {"layerdrop": 1.0}, "Wav2Vec2ForCTC", audio_seconds=0.5)
    workload = built(model, estimate=estimate)
    workload.loss_of(workload.forward()).backward()
    layers = workload.model.wav2vec2.encoder.layers
    assert {weight.grad is not None for weight in layers.parameters()} == {estimate}
    assert ("LayerDrop" in " ".join(workload.notes)) == estimate


def test_a_model_that_looks_for_blank_images_is_estimated_as_it_is_measured():
    model = published(SMOLVLM, "SmolVLMForConditionalGeneration", seq_len=10)
    measured, estimated = (profile_of(model, batch_size=2, estimate=flag) for flag in (False, True))
    assert estimated.memory.step_peak_bytes == pytest.approx(
        measured.memory.step_peak_bytes, rel=0.01
    )


def test_the_sizes_of_a_sound_and_an_image_are_the_specs():
    sound = built(published(WAV2VEC2, "Wav2Vec2ForCTC", audio_seconds=0.5)).inputs["input_values"]
    assert sound.shape == (2, 8000)
    image = built({"kind": "hf", "config": QWEN, "image_size": 112})
    assert image.inputs["image_grid_thw"].tolist() == [[1, 8, 8]] * 2
    with pytest.raises(SpecError, match="audio_seconds: has no effect on Whisper"):
        built({"kind": "hf", "config": WHISPER, "audio_seconds": 3})


@pytest.mark.parametrize(
    ("model", "note"),
    [
        (published(BERT, "BertModel"), "published as BertModel, but BertForMaskedLM is built"),
        (published(BERT, "BertForMaskedLM", task="ner"), "since the task is token-classification"),
        ({"kind": "hf", "config": WHISPER, "task": "causal-lm"}, "only a part of whisper"),
        ({"kind": "hf", "config": LLAVA, "task": "causal-lm"}, "The batch has no image"),
        (published(BERT | {"hidden_sizes": 8}, "BertForMaskedLM"), "declares no hidden_sizes"),
    ],
)
def test_what_differs_from_the_published_model_is_noted(model, note):
    assert note in " ".join(built(model).notes)


def test_transformers_sees_nothing_that_would_load_code_or_weights():
    config = LLAMA | {
        "auto_map": {"AutoModelForCausalLM": "modeling.Llama"},
        "quantization_config": {"quant_method": "gptq", "bits": 4},
        "_name_or_path": "some/where",
        "_attn_implementation": "flash_attention_2",
        "torch_dtype": "bfloat16",
    }
    workload = built(published(config, "LlamaForCausalLM"))
    used, (code, quantized, attention) = workload.model.config, workload.notes
    assert not {"auto_map", "quantization_config"} & vars(used).keys()
    assert (used.name_or_path, used._attn_implementation) == ("", "sdpa")
    assert workload.model.dtype == torch.float32
    assert "never runs" in code
    assert "gptq" in quantized
    assert "flash_attention_2. torch's scaled_dot_product_attention" in attention


def test_a_model_without_fused_attention_says_so():
    config = BERT | {"model_type": "mpnet", "attn_implementation": "flash_attention_2"}
    assert "Eager attention ran" in built({"kind": "hf", "config": config}).notes[0]


@pytest.mark.parametrize("changes", [{"model_type": "homemade"}, {"architectures": ["Homemade"]}])
def test_an_architecture_that_only_its_repository_has_is_refused(changes):
    config = LLAMA | {"auto_map": {"AutoModel": "modeling.Homemade"}} | changes
    with pytest.raises(SpecError, match=r"(?i)has no 'homemade', and gradcost never runs code"):
        built({"kind": "hf", "config": config})


def test_an_infinity_reaches_the_model():
    config = {"model_type": "mamba2", "hidden_size": 16, "num_heads": 2, "head_dim": 16}
    config |= {"num_hidden_layers": 1, "vocab_size": 50, "time_step_limit": [0.0, math.inf]}
    limit = built({"kind": "hf", "config": config}).model.config.time_step_limit
    assert list(limit) == [0, math.inf]


def test_a_named_resnet_backbone_is_built_without_being_fetched():
    config = {
        "model_type": "detr",
        "backbone": "resnet18",
        "encoder_layers": 1,
        "decoder_layers": 1,
    }
    with torch.device("meta"):
        model = built({"kind": "hf", "config": config}).model
    convolutions = [m for m in model.modules() if isinstance(m, torch.nn.Conv2d)]
    # ResNet-18's 17 and its 3 shortcuts, then DETR's projection.
    assert (len(convolutions), convolutions[-1].in_channels) == (21, 512)


def test_a_failure_inside_transformers_names_the_model_and_the_way_out():
    model = {"kind": "hf", "config": {"model_type": "vit", **VISION}, "image_size": 64}
    with pytest.raises(SpecError, match=r"vit does not run .* at modeling_vit.py:\d+.* factory"):
        profile_of(model)


def test_a_bug_of_gradcosts_beneath_transformers_is_not_blamed_on_the_model(monkeypatch):
    right = Owners.path
    # Only a block of the model is looked up in a broken table.
    monkeypatch.setattr(
        Owners, "path", lambda own, m: right(None if "Layer" in type(m).__name__ else own, m)
    )
    model = {"kind": "hf", "config": LLAMA, "seq_len": 8}
    with pytest.raises(AttributeError) as raised:
        profile_of(model)
    failure = failure_of(raised.value, Request(spec=parse_spec({"model": model})))
    assert failure.kind == "internal_error" and "began in gradcost's own" in failure.message
    assert "modeling_llama.py" in failure.traceback and "recorder/hooks.py" in failure.traceback


def half():
    model = torch.nn.Linear(4, 4, dtype=torch.bfloat16)
    inputs = torch.ones(2, 4, dtype=torch.bfloat16)
    return {"model": model, "inputs": inputs, "loss": lambda output, _: output.sum()}


@pytest.mark.parametrize(
    ("precision", "words"),
    [
        ("fp32", "plain, bf16 weights, cpu"),
        ("amp-bf16", "amp-bf16, bf16 weights"),
        ("fp64", "plain, fp64, cpu"),
    ],
)
def test_the_header_has_the_dtype_of_a_factorys_weights(precision, words):
    profile = profile_of({"kind": "python", "factory": f"{__file__}:half"}, precision=precision)
    assert words in headline_text(profile).partition("\n")[0]


@pytest.mark.parametrize("is_tied", [True, False])
def test_t5_has_a_head_of_its_own_if_its_config_says_so_as_that_of_flan_t5_does(is_tied):
    config = {"model_type": "t5", "d_model": 16, "d_ff": 16, "num_layers": 1, "vocab_size": 64}
    name = "T5ForConditionalGeneration"
    model = built(published(config | {"tie_word_embeddings": is_tied}, name)).model
    assert (model.lm_head.weight is model.shared.weight) == is_tied
    assert model.encoder.embed_tokens.weight is model.shared.weight
    assert model.decoder.embed_tokens.weight is model.shared.weight
