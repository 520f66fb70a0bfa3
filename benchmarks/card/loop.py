"""A plain training loop on CUDA, which knows nothing of gradcost: python loop.py SPEC [LOCK]

SPEC is one of cases.py, as JSON. Given a LOCK file, the loop waits until it has the GPU to itself,
and prints the GPU's counters. Otherwise it just trains.
"""

import fcntl
import json
import os
import statistics
import sys
import time

import torch
import transformers

CLASSES = {
    "causal-lm": "AutoModelForCausalLM",
    "masked-lm": "AutoModelForMaskedLM",
    "seq2seq": "AutoModelForSeq2SeqLM",
    "sequence-classification": "AutoModelForSequenceClassification",
    "image-classification": "AutoModelForImageClassification",
}
AUTOCAST = {"amp-bf16": torch.bfloat16, "amp-fp16": torch.float16}
WARM_STEPS, TIMED_STEPS = 4, 9


def model_of(spec):
    config = transformers.AutoConfig.for_model(**spec["model"]["config"])
    if config.is_encoder_decoder:
        config.decoder_start_token_id = 0
    model = getattr(transformers, CLASSES[spec["model"]["task"]]).from_config(config)
    if spec["precision"] == "bf16":
        model.to(torch.bfloat16)
    if "strategy" in spec:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "lora" in spec:
        import peft

        adapters = peft.LoraConfig(r=spec["lora"]["rank"], target_modules="all-linear")
        model = peft.get_peft_model(model, adapters)
    return model.train()


def batch_of(spec, config):
    size, task = spec["batch_size"], spec["model"]["task"]
    classes = torch.randint(2, (size,))
    if task == "image-classification":
        return {"pixel_values": torch.randn(size, 3, 224, 224), "labels": classes}
    tokens = torch.randint(1, config.vocab_size, (size, spec["model"]["seq_len"]))
    return {"input_ids": tokens, "labels": classes if "classification" in task else tokens}


def step_of(spec, model):
    batch = {name: tensor.cuda() for name, tensor in batch_of(spec, model.config).items()}
    trained = [weight for weight in model.cuda().parameters() if weight.requires_grad]
    kind = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[spec["optimizer"]["kind"]]
    optimizer = kind(trained, lr=1e-5, fused="implementation" in spec["optimizer"] or None)
    dtype = AUTOCAST.get(spec["precision"])
    scaler = torch.amp.GradScaler(init_scale=1, enabled=dtype == torch.float16)

    def step():
        with torch.autocast("cuda", dtype, enabled=dtype is not None):
            loss = model(**batch).loss
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    return step


def counters(step):
    seconds = []
    for _ in range(WARM_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return {
        "allocated_bytes": torch.cuda.max_memory_allocated(),
        "requested_bytes": torch.cuda.memory_stats()["requested_bytes.all.peak"],
        "reserved_bytes": torch.cuda.max_memory_reserved(),
        "context_bytes": total_bytes - free_bytes - torch.cuda.memory_reserved(),
        "step_seconds": statistics.median(seconds[WARM_STEPS:]),
    }


def main(spec, lock=None):
    spec = json.loads(spec)
    torch.manual_seed(0)
    model = model_of(spec)
    if lock:
        # Never closed, so that the lock lasts until the process has given the GPU's memory back.
        fcntl.flock(os.open(lock, os.O_RDONLY), fcntl.LOCK_EX)
        print(json.dumps(counters(step_of(spec, model))))
    else:
        step = step_of(spec, model)
        while True:
            step()


if __name__ == "__main__":
    main(*sys.argv[1:])
