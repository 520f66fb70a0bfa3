"""What `run`, `submit` and `fit` measure: a file, a Hub id or a command, with the flags."""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

from gradcost.cli.flags import SPEC_SUFFIXES
from gradcost.errors import SettingError, SpecError
from gradcost.spec import Spec, parse_spec
from gradcost.spec.hub_names import is_hub_name
from gradcost.spec.reader import read_spec
from gradcost.spec.yaml_text import load_yaml


def spec_of(options: Namespace) -> Spec:
    flags = {name: getattr(options, name) for name in ("steps", "batch_size", "seq_len")}
    flags = {name: value for name, value in flags.items() if value is not None}
    words = options.command
    if options.spec is not None and options.spec.suffix == ".py":
        # A script's batch is its own affair, and these are among the commonest of its flags.
        for name in [name for name in flags if name != "steps"]:
            words = [*words, f"--{name.replace('_', '-')}", str(flags.pop(name))]
    spec = _as_given(options.spec, words)
    changes = [*map(_change, options.set)]
    if options.gpu is not None:
        changes = [(["gpu"], options.gpu), (["device"], "cuda"), *changes]
    changes += [(_field(name, spec), value) for name, value in flags.items()]
    changes += [(["estimate"], True)] * options.estimate
    if not changes:
        return spec
    # Defaults are left out, since they may depend on what is changed.
    document = spec.model_dump(mode="json", exclude_unset=True)
    for path, value in changes:
        section: Any = document
        if path[0] == "gpu" and path[1:] and isinstance(document.get("gpu"), str):
            document["gpu"] = {"name": document["gpu"]}
        for key in path[:-1]:
            section = section.setdefault(key, {})
            if not isinstance(section, dict):
                raise SettingError(
                    f"--set names {'.'.join(path)}, but {key} has no fields. Write {key}=VALUE."
                )
        section[path[-1]] = value
    return parse_spec(document)


def factory_roots(options: Namespace) -> list[Path]:
    folders = [options.spec.absolute().parent] if options.spec else []
    return list(dict.fromkeys([Path.cwd(), *folders]))


def refuse_bundle(spec: Spec, way_out: str) -> None:
    if spec.source is not None:
        raise SettingError(
            "The spec's field source names code that was uploaded to a service, so it cannot run "
            f"here. Remove the field, or {way_out}."
        )


def _as_given(file: Path | None, words: list[str]) -> Spec:
    if file is not None and file.suffix == ".py":
        if not file.is_file():
            raise SettingError(f"There is no script {file}. Check its path.")
        file, words = None, ["python", str(file), *words]
    if file is not None and words:
        raise SettingError(f"You gave both the spec {file} and a command. Give one of the two.")
    if words:
        return parse_spec({"model": {"kind": "script", "command": words}})
    if file is None:
        raise SettingError(
            "There is nothing to measure. Give a spec file, a model's id on the Hugging Face Hub, "
            "or a command after --, as in: -- python train.py"
        )
    if os.path.isfile(file / "config.json"):
        file /= "config.json"
    elif _names_a_hub_model(file):
        return parse_spec({"model": {"kind": "hf", "id": str(file)}})
    return read_spec(file)


def _names_a_hub_model(file: Path) -> bool:
    """A name that ends as a spec's does is a file that is missing, and not an id."""
    is_file = os.path.exists(file) and not os.path.isdir(file)
    is_spec = file.suffix.lower() in SPEC_SUFFIXES and len(file.parts) < 3
    return is_hub_name(str(file)) and not (is_file or is_spec)


def _field(flag: str, spec: Spec) -> list[str]:
    if flag != "seq_len":
        return [flag]
    if spec.model.kind not in ("hf", "zoo", "python"):
        way_out = "its own arguments" if spec.model.kind == "script" else "--set model.input_shape"
        raise SettingError(
            f"--seq-len has no effect on a model of kind {spec.model.kind}. Use {way_out}."
        )
    return ["model", *["args"] * (spec.model.kind != "hf"), flag]


def _change(text: str) -> tuple[list[str], object]:
    field, equals, value = text.partition("=")
    if not (equals and field):
        raise SettingError(f"--set is {text!r}. Write FIELD=VALUE, such as memory_limit=8GB.")
    try:
        is_text = field == "name" or field.startswith("labels.")
        return field.split(".", 1 if is_text else -1), value if is_text else load_yaml(value)
    except (SpecError, ValueError) as error:
        raise SettingError(f"--set {field} has a value that cannot be read: {error}") from None
