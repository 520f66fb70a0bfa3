"""A job's log has the warnings that its user can act on, and not those about gradcost's choices."""

from gradcost.launch import ForkServer, Launch, supervise
from gradcost.launch.environment import scrubbed_environment
from gradcost.spec import parse_spec


def test_a_library_models_log_keeps_only_the_warnings_about_its_config():
    config = {"model_type": "gpt2", "n_layer": 2, "n_embd": 8, "n_head": 2, "vocab_size": 50}
    fields = {"strategy": {"kind": "checkpoint", "policy": "blocks"}, "estimate": True}
    spec = parse_spec({"model": {"kind": "hf", "config": config, "seq_len": 8}, **fields})
    log = bytearray()
    with ForkServer(scrubbed_environment("cpu"), preload=False) as server:
        supervise(server, Launch(spec=spec, tick=lambda _: None, output=log.extend))
    assert b"loss_type" not in log and b"use_cache" not in log
    assert b"bos_token_id" in log
