"""The steps that are held against a GPU. Each is a spec, which loop.py also reads."""


def _hf(model_type, task, size=None, **config):
    model = {"kind": "hf", "config": {"model_type": model_type, **config}, "task": task}
    return model | ({"seq_len": size} if size else {})


def _decoder(model_type, seq_len, layers, width, inner, heads, groups, vocab, **more):
    sizes = {
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": groups,
        "vocab_size": vocab,
    }
    return _hf(model_type, "causal-lm", seq_len, **sizes, use_cache=False, **more)


def _case(model, batch_size, precision, **fields):
    fields = {"optimizer": {"kind": "adamw"}} | fields
    return {"model": model, "batch_size": batch_size, "precision": precision, **fields}


_GPT2 = _hf("gpt2", "causal-lm", 1024, use_cache=False)
_BERT = _hf("bert", "masked-lm", 512)
_LLAMA = _decoder("llama", 2048, 8, 2048, 5632, 32, 4, 32000)
_QWEN = _decoder("qwen2", 1024, 24, 896, 4864, 14, 2, 151936, tie_word_embeddings=True)
_GEMMA = _decoder("gemma2", 1024, 4, 2304, 9216, 8, 4, 64000)
_NEOX = _hf(
    "gpt_neox",
    "causal-lm",
    2048,
    num_hidden_layers=12,
    hidden_size=768,
    intermediate_size=3072,
    num_attention_heads=12,
    use_cache=False,
)
_FUSED = {"kind": "adamw", "implementation": "fused"}
_BLOCKS = {"kind": "checkpoint", "policy": "blocks"}
_IMAGES = "image-classification"

CASES = {
    "gpt2, fp32": _case(_GPT2, 4, "fp32"),
    "gpt2, amp-bf16": _case(_GPT2, 8, "amp-bf16", optimizer=_FUSED),
    "bert, amp-fp16": _case(_BERT, 32, "amp-fp16"),
    "distilbert, fp32": _case(_hf("distilbert", "sequence-classification", 256), 64, "fp32"),
    "t5, amp-bf16": _case(_hf("t5", "seq2seq", 512, use_cache=False), 16, "amp-bf16"),
    "llama, bf16": _case(_LLAMA, 4, "bf16", optimizer=_FUSED),
    "llama, checkpointed": _case(_LLAMA, 8, "bf16", strategy=_BLOCKS),
    "llama, LoRA": _case(_LLAMA, 4, "bf16", lora={"rank": 16}),
    "qwen2, amp-bf16": _case(_QWEN, 4, "amp-bf16"),
    "gemma2, bf16": _case(_GEMMA, 8, "bf16"),
    "gpt-neox, amp-fp16": _case(_NEOX, 4, "amp-fp16", optimizer=_FUSED),
    "vit, amp-bf16": _case(_hf("vit", _IMAGES), 128, "amp-bf16"),
    "swin, amp-bf16": _case(_hf("swin", _IMAGES), 128, "amp-bf16"),
    "resnet50, fp32": _case(_hf("resnet", _IMAGES), 128, "fp32", optimizer={"kind": "sgd"}),
    "convnext, amp-bf16": _case(_hf("convnext", _IMAGES), 128, "amp-bf16"),
    "mobilenet-v2, amp-fp16": _case(_hf("mobilenet_v2", _IMAGES), 128, "amp-fp16"),
}
