"""A spec reads the same however it was saved, and a bad file says what is wrong."""

import codecs
import json

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from gradcost import SpecError, read_spec
from gradcost.spec import parse_spec
from gradcost.spec.reader import load_spec
from tests.support.specs import ROOT

DATA = {
    "name": "größe",
    "model": {
        "kind": "layers",
        "input_shape": [4],
        "layers": [{"type": "LayerNorm", "normalized_shape": 4, "eps": 0.00001}, {"type": "ReLU"}],
    },
    "optimizer": {"kind": "adamw", "lr": 0.001},
    "memory_limit": 2147483648,
}
TEXTS = {
    "json": """{"name": "größe", "memory_limit": "2GiB",
 "optimizer": {"kind": "AdamW", "lr": 1e-3},
 "model": {"kind": "LAYERS", "input_shape": [4], "layers": [
  {"type": "layernorm", "normalized_shape": 4, "eps": 1E-5}, {"type": "RELU"}]}}
""",
    "yaml": """---
name: größe  # a comment
memory_limit: 2 gib
optimizer: {kind: adamW, lr: 1e-3}
labels:
model:
  kind: Layers
  input_shape: 4
  layers:
    - {type: layer_norm, normalized_shape: 4, eps: 1e-5}
    - relu
""",
    "toml": """name = "größe"
memory_limit = "2048 MiB"
optimizer = {kind = "ADAMW", lr = 1e-3}
[model]
kind = "layers"
input_shape = [4]
[[model.layers]]
type = "LayerNorm"
normalized_shape = 4
eps = 1e-5
[[model.layers]]
type = "Relu"
""",
}
ENCODINGS = {
    "utf-8": b"",
    "utf-8-sig": b"",
    "utf-16": b"",
    "utf-16-le": b"",
    "utf-16-be": codecs.BOM_UTF16_BE,
}
ZOO = "model: {kind: zoo, name: gpt}\n"


def refusal(text, syntax="yaml"):
    with pytest.raises(SpecError) as caught:
        load_spec(text.encode() if isinstance(text, str) else text, syntax)
    return str(caught.value)


def python_args(text):
    return load_spec(f"model: {{kind: python, factory: 'a:b', args: {text}}}".encode()).model.args


@pytest.mark.parametrize("named", [True, False])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("syntax", TEXTS)
def test_every_way_of_saving_reads_the_same(tmp_path, syntax, encoding, newline, named):
    file = tmp_path / (f"spec.{syntax.upper()}" if named else "spec.txt")
    file.write_bytes(ENCODINGS[encoding] + TEXTS[syntax].replace("\n", newline).encode(encoding))
    assert read_spec(file).model_dump() == parse_spec(DATA).model_dump()


@pytest.mark.parametrize(
    "file", [f for f in sorted((ROOT / "examples").iterdir()) if f.suffix not in (".py", "")]
)
def test_each_example_reads_and_reads_back(file):
    spec = read_spec(file)
    assert load_spec(spec.model_dump_json().encode()).model_dump() == spec.model_dump()


def test_yaml_numbers_mean_what_they_do_in_json():
    args = python_args(
        "{a: 1e-3, b: 010, c: 1_000, d: '1e-3', e: 2026-01-02, f: 1:30, g: no, 1: .5}"
    )
    assert args == {
        "a": 0.001, "b": 10, "c": 1000, "d": "1e-3", "e": "2026-01-02", "f": "1:30", "g": False,
        "1": 0.5,
    }  # fmt: skip


def test_a_name_and_labels_stay_as_typed():
    spec = load_spec(f"{ZOO}name: 007\nlabels: {{v: 1.10, land: no, commit: 12e3456}}".encode())
    assert (spec.name, spec.labels) == ("007", {"v": "1.10", "land": "no", "commit": "12e3456"})


def test_merged_labels_stay_as_typed_and_a_null_name_is_the_default():
    spec = load_spec(f"{ZOO}name: ~\n<<: [{{labels: {{<<: {{v: 1.10}}}}}}]".encode())
    assert (spec.name, spec.labels) == ("gpt-plain", {"v": "1.10"})


def test_anchors_and_merges_work():
    assert python_args("{a: &a {x: 1, y: 2}, b: {<<: *a, y: 3}}")["b"] == {"x": 1, "y": 3}


@pytest.mark.parametrize(
    ("syntax", "text"),
    [
        ("json", '{"model": {"kind": "zoo", "name": "gpt", "name": "unet"}}'),
        ("yaml", "model:\n  kind: zoo\n  name: gpt\n  name: unet"),
        ("toml", '[model]\nkind = "zoo"\nname = "gpt"\nname = "unet"'),
        ("toml", '[model]\nname = "gpt"\nname = "unet"\nkind = "zoo"\n'),
    ],
)
def test_a_duplicate_key_is_refused_with_its_path(syntax, text):
    assert refusal(text, syntax).startswith("model.name: duplicate key")


def test_a_mebibyte_is_the_largest_spec():
    padded = ZOO.ljust(2**20, "#")
    assert load_spec(padded.encode()).name == "gpt-plain"
    assert "1 MiB" in refusal(padded + "#")


@pytest.mark.parametrize("depth", [30, 100_000])
@pytest.mark.parametrize(
    ("syntax", "form"),
    [
        ("json", '{"model": {"kind": "python", "factory": "a:b", "args": {"x": NEST}}}'),
        ("yaml", "model: {kind: python, factory: 'a:b', args: {x: NEST}}"),
        ("toml", 'model = {kind = "python", factory = "a:b", args = {x = NEST}}'),
    ],
)
def test_nesting_ends_at_32(syntax, form, depth):
    assert load_spec(form.replace("NEST", "[" * 29 + "]" * 29).encode(), syntax)
    assert "32 levels" in refusal(form.replace("NEST", "[" * depth + "]" * depth), syntax)


def test_an_alias_bomb_is_refused_without_being_built():
    levels = [f"a{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 25)]
    assert "aliases expand" in refusal("\n".join(["a0: &a0 x", *levels]))


def test_aliases_cannot_nest_past_the_limit():
    levels = [f"a{n}: &a{n} [*a{n - 1}]" for n in range(1, 1000)]
    assert "32 levels" in refusal("\n".join(["a0: &a0 x", *levels]))


@pytest.mark.parametrize(
    ("syntax", "text", "message"),
    [
        ("yaml", "", "empty"),
        ("yaml", "# only this", "empty"),
        ("yaml", f"{ZOO}steps:\u00a01\nseed: 1", "Line 2 has a no-break space"),
        ("json", "{\u201cmodel\u201d: 1}", "Line 1 has a curly quote"),
        ("yaml", f"```yaml\n{ZOO}```", "Line 1 has a Markdown fence"),
        ("yaml", "- 1", "spec: should be a mapping"),
        ("yaml", "model:\n\tkind: zoo", "not tabs"),
        ("yaml", f"{ZOO}---\n{ZOO}", "2 documents"),
        ("yaml", "model: &m [*m]", "alias *m"),
        ("yaml", "model: !!python/object/apply:os.getpid []", "not valid YAML at line 1"),
        ("yaml", "model: !!binary aGk=", "bytes cannot be part"),
        ("yaml", "model: !!bool 3", "not valid YAML"),
        ("yaml", "? [a]\n: 1", "should be a name"),
        ("yaml", ZOO.encode() + "name: größe".encode("cp1252"), "Line 2 of the spec is not utf-8"),
        ("json", '{"model": 1,}', "line 1 column"),
        ("json", '{"steps": NaN}', "steps: should be a finite number"),
        ("json", '{"name": "\\u0000"}', "NUL"),
        ("json", '{"\\ud800": 1}', "surrogate"),
        ("json", '{"seed": ' + "9" * 5000 + "}", "not valid JSON"),
        ("toml", "name = 2026-01-02", "in quotes"),
        ("yaml", "seed: !!float " + "1:" * 200 + "1", "not valid YAML"),
        ("yaml", "model: {kind: layers, input_shape: (3,3)}", "Line 1 has a tuple"),
        ("toml", "a." * 100_000 + "a=1", "32 levels"),
        ("toml", '"a" . ' * 100_000 + "a=1", "32 levels"),
        ("toml", "[[m.l]]\nt=1\n[[m.l]]\nt=1\nt=2\n", "m.l[1].t: duplicate key at line 5"),
        ("toml", "model", "not valid TOML"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_file_says_why(syntax, text, message):
    assert message in refusal(text, syntax)


def test_a_missing_file_is_a_spec_error(tmp_path):
    with pytest.raises(SpecError, match="No such file"):
        read_spec(tmp_path / "absent.yaml")


def test_a_script_in_place_of_a_spec_is_told_the_spec_that_names_it(tmp_path):
    (tmp_path / "train.py").write_text("import torch\n")
    with pytest.raises(SpecError, match=r"train\.py is a Python script") as refused:
        read_spec(tmp_path / "train.py")
    suggested = str(refused.value).partition("that file: ")[2]
    assert list(load_spec(suggested.encode()).model.command) == ["python", "train.py"]


words = st.text("abce019 .-:#é", max_size=6).filter(lambda word: word.strip("e019.-"))
values = st.recursive(
    st.none() | st.booleans() | st.integers(-(2**60), 2**60) | st.floats(-1e30, 1e30) | words,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=3),
)


@given(st.dictionaries(words, values, max_size=4))
def test_any_arguments_read_the_same_from_json_and_yaml(args):
    data = {"model": {"kind": "python", "factory": "a:b", "args": args}}
    assert load_spec(json.dumps(data).encode(), "json").model.args == args
    assert load_spec(yaml.safe_dump(data).encode(), "yaml").model.args == args


@pytest.mark.parametrize("syntax", TEXTS)
@given(st.integers(0, 200), st.integers(0, 9), st.binary(max_size=4))
def test_a_damaged_file_is_read_or_refused_but_never_crashes(syntax, at, cut, inserted):
    content = TEXTS[syntax].encode()
    try:
        assert load_spec(content[:at] + inserted + content[at + cut :], syntax).model
    except SpecError as error:
        assert str(error).encode()
