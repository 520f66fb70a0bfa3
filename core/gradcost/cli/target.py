"""What `run`, `submit` and `fit` measure: a spec's file or a command, with the flags' changes."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from gradcost.errors import SettingError, SpecError
from gradcost.spec import Spec, parse_spec
from gradcost.spec.reader import read_spec
from gradcost.spec.yaml_text import load_yaml


def spec_of(options: Namespace) -> Spec:
    spec = _as_given(options.spec, options.command)
    changes = [*map(_change, options.set)]
    changes += [] if options.steps is None else [(["steps"], options.steps)]
    if not changes:
        return spec
    # Defaults are left out, since they may depend on what is changed.
    document = spec.model_dump(mode="json", exclude_unset=True)
    for path, value in changes:
        section: Any = document
        for key in path[:-1]:
            section = section.setdefault(key, {})
            if not isinstance(section, dict):
                raise SettingError(f"--set names {'.'.join(path)}, but {key} has no fields.")
        section[path[-1]] = value
    return parse_spec(document)


def factory_roots(options: Namespace) -> list[Path]:
    folders = [options.spec.absolute().parent] if options.spec else []
    return list(dict.fromkeys([Path.cwd(), *folders]))


def _as_given(file: Path | None, words: list[str]) -> Spec:
    if file is not None and file.suffix == ".py":
        if not file.is_file():
            raise SettingError(f"There is no script {file}. Check its path.")
        file, words = None, ["python", str(file), *words]
    if file is not None and words:
        raise SettingError(f"There is both the spec {file} and a command. Give one of the two.")
    if words:
        return parse_spec({"model": {"kind": "script", "command": words}})
    if file is None:
        raise SettingError("Give a spec's file, or a command after --, as in: -- python train.py")
    return read_spec(file)


def _change(text: str) -> tuple[list[str], object]:
    field, equals, value = text.partition("=")
    if not (equals and field):
        raise SettingError(f"--set is {text!r}. Write FIELD=VALUE, such as memory_limit=8GB.")
    try:
        is_text = field == "name" or field.startswith("labels.")
        return field.split(".", 1 if is_text else -1), value if is_text else load_yaml(value)
    except (SpecError, ValueError) as error:
        raise SettingError(f"--set {field} has a value that cannot be read: {error}") from None
