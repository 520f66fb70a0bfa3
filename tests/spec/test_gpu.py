"""The field `gpu`, and the table of cards."""

import json

import pytest

from gradcost.cli import main
from gradcost.cli.flags import parse
from gradcost.cli.target import spec_of
from gradcost.errors import SpecError
from gradcost.spec import Spec, parse_spec
from gradcost.spec.cards import CARDS

MODEL = {"model": {"kind": "zoo", "name": "gpt"}}


def spec_with(gpu, **fields):
    return parse_spec({**MODEL, "gpu": gpu, **fields})


@pytest.mark.parametrize(
    ("typed", "name"),
    [
        ("A100 80GB", "a100-80gb"),
        ("a100_80g", "a100-80gb"),
        ("A100-80", "a100-80gb"),
        ("A100 SXM 40GB", "a100-40gb"),
        ("A100 PCIe 80GB", "a100-80gb-pcie"),
        (4090, "rtx-4090"),
        ("RTX4090 24GB", "rtx-4090"),
        ("H100", "h100-80gb"),
        ("H100 SXM5", "h100-80gb"),
        ("H200 141GB", "h200"),
        ("T4 16 GB", "t4"),
        *((card.device_name, card.name) for card in CARDS.values()),
        *((name, name) for name in CARDS),
    ],
)
def test_a_card_is_stored_by_the_tables_name(typed, name):
    assert spec_with(typed).gpu == name


@pytest.mark.parametrize(
    "typed", ["A10", "L40", "3090 Ti", "RTX 4090 Laptop", "H100 NVL", "4090 48GB", "H20", "", 1.5]
)
def test_a_card_is_never_taken_for_one_that_looks_alike(typed):
    with pytest.raises(SpecError, match=r"gpu: unknown card .*h100-80gb.*memory: 48GiB"):
        spec_with(typed)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"gpu": "A100"}, "gpu: is 'A100', which may be a100-40gb or a100-80gb"),
        ({"gpu": {"name": "V100", "memory": "30GB"}}, "may be v100-16gb or v100-32gb"),
        ({"gpu": {"memory": "8GB", "flops": {"int8": 1e12}}}, "gpu.flops.int8: unknown key"),
        ({"gpu": {"memory": "8GB", "flops": 1e12}}, "gpu.flops: should be by dtype"),
        ({"gpu": True}, "device: cuda"),
        ({"gpu": {}}, "gpu.memory: is missing"),
        ({"gpu": {"memory": 24}}, "Add a unit"),
        ({"gpu": {"name": "h1000"}}, "unknown card"),
        ({"gpu": {"memory": "8GB", "capability": "ampere"}}, "gpu.capability: .* such as 8.6"),
        ({"gpu": "t4", "device": "cpu"}, "device: is cpu, but gpu"),
        ({"gpu": "t4", "strategy": "hbp"}, "gpu: asks for an estimate"),
        ({"expandable_segments": True}, "Add one, as in gpu"),
    ],
)
def test_a_bad_card_is_refused_with_the_way_out(fields, message):
    with pytest.raises(SpecError, match=message):
        parse_spec(MODEL | fields)


def test_a_card_implies_an_estimate_for_cuda_and_no_card_is_not_stored():
    assert (spec_with("t4").estimate, spec_with("t4").device) == (True, "cuda")
    assert not {"gpu", "expandable_segments"} & parse_spec(MODEL).model_dump().keys()


def test_figures_stand_alone_or_change_a_named_card():
    own = spec_with({"name": "A40", "memory": "45GiB", "bandwidth": "696 GB/s", "capability": 8.6})
    changed = spec_with({"name": "H100", "memory": "95GiB", "flops": {"bf16": 8e14}}).card
    assert Spec.model_validate_json(own.model_dump_json()).card == own.card
    assert (own.card.memory_bytes, own.card.bandwidth_bytes_per_second) == (45 * 2**30, 696e9)
    assert (own.card.capability, own.card.flops_per_second) == ((8, 6), {})
    assert (changed.memory_bytes, changed.capability) == (95 * 2**30, (9, 0))
    assert (changed.flops_per_second["bf16"], changed.flops_per_second["fp32"]) == (8e14, 67e12)
    assert "memory_bytes" not in changed.sources


def test_each_listed_figure_has_a_source_and_can_be_given_back(capsys):
    assert main(["gpus", "--json"]) == 0
    for listed in json.loads(capsys.readouterr().out)["items"]:
        assert listed["sources"].keys() == listed.keys() - {"name", "device_name", "sources"}
        given_back = spec_with(listed).card.model_dump(mode="json")
        assert given_back == listed | {"sources": {}}
    assert main(["gpus"]) == 0
    assert "rtx-4090" in capsys.readouterr().out


def test_the_flag_overrides_the_device_and_set_changes_a_figure(tmp_path):
    (file := tmp_path / "spec.json").write_text(json.dumps(MODEL | {"device": "cpu"}))
    spec = spec_of(parse(["run", str(file), "--gpu", "4090", "--set", "gpu.memory=48GiB"]))
    assert (spec.device, spec.card.name, spec.card.memory_bytes) == ("cuda", "rtx-4090", 48 * 2**30)
