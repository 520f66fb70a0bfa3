"""What a spec means: its defaults, and each refusal with its path and its way out."""

import copy

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gradcost import Spec, SpecError
from gradcost.spec import parse_spec
from tests.support.specs import MLP

ZOO = {"kind": "zoo", "name": "gpt"}
PYTHON = {"kind": "python", "factory": "a.b:c"}


def layers(*given):
    return {"model": {"kind": "layers", "input_shape": [4], "layers": list(given)}}


def hf(**fields):
    return {"model": {"kind": "hf", **fields}}


def checkpoint(**fields):
    return {"strategy": {"kind": "checkpoint", **fields}}


def config(**keys):
    return hf(config={"model_type": "gpt2", **keys})


def test_only_the_model_is_required():
    assert parse_spec({"model": ZOO}).model_dump(mode="json") == {
        "name": "gpt-plain",
        "model": ZOO | {"args": {}},
        "batch_size": 8,
        "loss": None,
        "reduction": None,
        "strategy": {"kind": "plain"},
        "optimizer": {"kind": "none", "lr": 0.001, "momentum": 0.0, "implementation": None},
        "accumulate": 1,
        "precision": "fp32",
        "device": "auto",
        "threads": 1,
        "eval_mode": False,
        "backward": True,
        "seed": 0,
        "steps": 5,
        "estimate": False,
        "time_limit_seconds": None,
        "memory_limit": None,
        "labels": {},
    }


def test_a_python_factory_gets_no_default_batch_size():
    assert parse_spec({"model": PYTHON}).batch_size is None


def test_the_loss_may_stand_at_the_top_or_in_the_model():
    top = parse_spec({"model": MLP, "loss": "MSE", "reduction": "sum"})
    assert parse_spec({"model": MLP | {"loss": "mse", "reduction": "sum"}}) == top
    assert (top.loss, parse_spec({"model": MLP}).loss) == ("mse", "cross_entropy")


def test_a_choice_is_read_in_any_case():
    spec = parse_spec({"model": ZOO, "precision": "AMP_bf16", "device": "CPU", "strategy": "Plain"})
    assert (spec.precision, spec.device, spec.strategy.kind) == ("amp-bf16", "cpu", "plain")
    gelu = parse_spec(layers({"type": "gelu", "approximate": "TANH"})).model.layers[0]
    assert gelu == {"type": "GELU", "approximate": "tanh"}


def test_ten_thousand_layers_are_the_most():
    assert len(parse_spec(layers(*["ReLU"] * 10_000)).model.layers) == 10_000
    with pytest.raises(SpecError, match="10,001 layers"):
        parse_spec(layers({"type": "Sequential", "layers": ["ReLU"] * 10_000}))


@pytest.mark.parametrize(
    ("fields", "start", "advice"),
    [
        ({"batchsize": 4}, "batchsize: unknown key", "'batch_size'"),
        ({"model": None}, "model: is missing", ""),
        ({"model": {"knid": "zoo"}}, "model.knid: unknown key", "'kind'"),
        ({"model": {"name": "gpt"}}, "model.kind: is missing", "zoo"),
        ({"model": {"kind": "zo"}}, "model.kind: unknown kind 'zo'", "'zoo'"),
        ({"model": ZOO | {"name": "resnet65"}}, "model.name: unknown model", "'resnet56'"),
        ({"model": ZOO | {"args": {"layer": 2}}}, "model.args.layer: unknown key", "'layers'"),
        ({"model": ZOO | {"args": {"layers": 0}}}, "model.args.layers: should be greater", "is 0"),
        ({"model": ZOO | {"args": {"batch_size": 2}}}, "model.args.batch_size", "top level"),
        ({"strategy": {"kind": "checkpoints"}}, "strategy.kind: unknown kind", "'checkpoint'"),
        (checkpoint(policy="fast"), "strategy.policy: unknown value", "memory, speed, tarjan"),
        (checkpoint(budget="1GB"), "strategy.budget: unknown key", "'step_budget'"),
        (checkpoint(step_budget="0%"), "strategy.step_budget: should be a size", "above zero"),
        (checkpoint(step_budget=0.5), "strategy.step_budget: should be a size", "50%"),
        (checkpoint(step_budget=True), "strategy.step_budget: should be a size", "True"),
        (checkpoint(step_budget="1G", policy="speed"), "strategy.policy", "Keep one"),
        (checkpoint(policy="collection"), "strategy.keep: is missing", "Name the modules"),
        (checkpoint(policy="speed", keep=["a"]), "strategy.keep: is for", "not speed"),
        (checkpoint(keep=[1.1]), "strategy.keep[0]: was read as the number", "Quote it"),
        (checkpoint() | {"backward": False}, "strategy: is checkpoint", "backward is false"),
        ({"optimizer": "adamww"}, "optimizer.kind: unknown value", "'adamw'"),
        ({"optimizer": {"kind": "adam", "lrr": 1}}, "optimizer.lrr: unknown key", "'lr'"),
        ({"optimizer": {"kind": "adam", "momentum": 1}}, "optimizer.momentum", "sgd"),
        ({"optimizer": "sgd", "backward": False}, "optimizer: is sgd", "backward is false"),
        ({"accumulate": 9}, "accumulate: is 9", "8 or fewer"),
        ({"batch_size": True}, "batch_size: should be a number", "true"),
        ({"batch_size": 2.5}, "batch_size: should be a valid integer", "2.5"),
        ({"memory_limit": "2 lots"}, "memory_limit: '2 lots' is not a size", "2GiB"),
        ({"memory_limit": 8}, "memory_limit: is 8 bytes", "100M"),
        ({"precision": "amp-fp61"}, "precision: unknown value", "mean 'amp-fp16'"),
        (
            layers({"type": "MaxPool2d", "kernel_size": [3, 0]}),
            "model.layers[0].kernel_size",
            "is 0",
        ),
        (layers({"type": "MaxPool2d", "kernel_size": 0}), "model.layers[0].kernel_size", "greater"),
        (layers({"type": "Conv1d", "padding": "sam"}), "model.layers[0].padding", "'same'"),
        ({"estimate": True, "strategy": "hbp"}, "estimate:", "Remove it"),
        ({"loss": "mse"}, "loss:", "its own loss"),
        ({"labels": {"a:b": "c"}}, "labels.a:b:", "no colon"),
        (layers("ReLU", "Liner"), "model.layers[1].type: unknown layer 'Liner'", "'Linear'"),
        (
            layers({"type": "Linear", "in_feature": 1}),
            "model.layers[0].in_feature",
            "'in_features'",
        ),
        (layers({"type": "Linear", "in_features": 1}), "model.layers[0].out_features: is miss", ""),
        (layers({"type": "Dropout", "p": 2}), "model.layers[0].p: should be less", "is 2"),
        (
            layers({"type": "Tanh", "inplace": True}),
            "model.layers[0].inplace",
            "Nothing can be set here",
        ),
        (layers({"type": "Parallel", "branches": [7]}), "model.layers[0].branches[0]", "type"),
        (layers({"type": "Slice", "dim": 1, "index": 0, "stop": 1}), "model.layers[0]", "not both"),
        (layers(), "model.layers: should be a list", ""),
        (hf(), "model: needs an id or", ""),
        (hf(id="/etc/models"), "model.id: should be owner/name", "inline"),
        (hf(id="../up"), "model.id: should be owner/name", ""),
        (hf(config={}), "model.config.model_type: is missing", ""),
        (config(text_config={"_attn_implementation": "x"}), "model.config.text_config.attn", ""),
        (config(attn_implementation="some/kernel"), "model.config.attn_impl", "eager or sdpa"),
        (config(backbone="some/repo"), "model.config.backbone", "load"),
        ({"model": {"kind": "timm", "name": "hf-hub:a/b"}}, "model.name", "architecture"),
        (
            {"model": {"kind": "timm", "name": "a", "args": {"checkpoint_path": "x.pt"}}},
            "model.args.checkpoint_path",
            "load weights",
        ),
        ({"model": PYTHON | {"factory": "a.b"}}, "model.factory", "path/file.py:function"),
        (
            {"model": PYTHON | {"args": {"batch_size": 1}}, "batch_size": 2},
            "batch_size",
            "Keep one",
        ),
    ],
)
def test_a_fault_is_named_by_its_path(fields, start, advice):
    with pytest.raises(SpecError) as refusal:
        parse_spec({"model": ZOO, **fields})
    assert str(refusal.value).startswith(start)
    assert advice in str(refusal.value)


def places(value, place=()):
    items = value.items() if isinstance(value, dict) else enumerate(value)
    for key, item in items:
        yield (*place, key)
        if isinstance(item, dict | list):
            yield from places(item, (*place, key))


MODELS = [MLP, ZOO, PYTHON, config()["model"], {"kind": "timm", "name": "a"}]
FULL = [parse_spec({"model": model}).model_dump(mode="json") for model in MODELS]
ODD = [
    None,
    True,
    -1,
    0.5,
    2**63,
    "",
    "x",
    [],
    [[]],
    [None],
    {},
    {"kind": []},
    {"type": {}},
    {1: 2},
]


@settings(max_examples=600)
@given(st.data())
def test_any_value_in_any_place_is_accepted_or_refused_but_never_crashes(data):
    document = copy.deepcopy(data.draw(st.sampled_from(FULL)))
    *path, last = data.draw(st.sampled_from(list(places(document))))
    holder = document
    for key in path:
        holder = holder[key]
    holder[last] = data.draw(st.sampled_from(ODD))
    try:
        spec = parse_spec(document)
    except SpecError as error:
        assert ": " in str(error)
    else:
        assert Spec.model_validate_json(spec.model_dump_json()).model_dump() == spec.model_dump()


@pytest.mark.parametrize(
    ("given", "stored"),
    [
        ({}, {"policy": "memory"}),
        ({"step_budget": "2 GiB"}, {"step_budget": 2**31}),
        ({"step_budget": 1e9}, {"step_budget": 10**9}),
        ({"step_budget": " 12.5 %"}, {"step_budget": "12.5%"}),
        ({"keep": [3, "a.*"]}, {"policy": "collection", "keep": ["3", "a.*"]}),
    ],
)
def test_a_checkpoint_strategy_is_stored_in_one_form_that_reads_back(given, stored):
    spec = parse_spec({"model": ZOO, **checkpoint(**given)})
    assert spec.strategy.model_dump(exclude_none=True) == {"kind": "checkpoint", **stored}
    assert parse_spec(spec.model_dump(mode="json")) == spec


@pytest.mark.parametrize("length", [4, 190, 400])
def test_a_default_name_is_known_again_in_a_stored_spec(length):
    fields = {"model": {"kind": "python", "factory": f"{'a' * length}:build"}}
    assert parse_spec(parse_spec(fields).model_dump(mode="json")).has_default_name
    assert not parse_spec(fields | {"name": "mine"}).has_default_name
