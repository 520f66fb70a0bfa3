"""The base of every part of a spec, and the field types that the parts share."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gradcost.spec.names import RefusalError, brief, refuse_unknown_keys, spelled
from gradcost.units import parse_size


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, but is {str(value).lower()}.")
    return value


Integer = Annotated[int, Field(ge=-(2**62), le=2**62), BeforeValidator(_not_a_flag)]
Count = Annotated[int, Field(ge=1, le=2**62), BeforeValidator(_not_a_flag)]
Number = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_not_a_flag)]
Size = Annotated[
    int, Field(ge=1, le=2**62), BeforeValidator(parse_size, json_schema_input_type=int | str)
]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _read_as_typed(cls, given: Any) -> Any:
        if isinstance(given, cls):
            return given
        if not isinstance(given, Mapping):
            raise RefusalError(f"should be a mapping of keys to values, but is {brief(given)}.")
        fields = cls._respelled(dict(given))
        refuse_unknown_keys(fields, cls.model_fields)
        # A key with nothing after it, as YAML allows, means the default.
        fields = {key: value for key, value in fields.items() if value is not None}
        for key, value in fields.items():
            if choices := choices_of(cls.model_fields[key].annotation):
                fields[key] = spelled(value, choices, "value", key)
        return fields

    @classmethod
    def _respelled(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Turn the other accepted ways to write this section into the one that is stored."""
        return fields


def by_kind(*sections: type[Section]) -> Callable[[object], object]:
    """Validate a mapping as the section that its `kind` names. A bare kind stands for itself."""
    kinds = {section.model_fields["kind"].default: section for section in sections}

    def validate(given: object) -> object:
        if isinstance(given, sections):
            return given
        if not isinstance(given, Mapping):
            kind = spelled(given, kinds, "kind")
            return kinds[kind].model_validate({"kind": kind})
        if "kind" not in given:
            known = {key for section in sections for key in section.model_fields}
            refuse_unknown_keys(given, sorted(known))
            raise RefusalError(f"is missing. Valid: {', '.join(kinds)}.", "kind")
        return kinds[spelled(given["kind"], kinds, "kind", "kind")].model_validate(given)

    return validate


def choices_of(annotation: object) -> tuple[str, ...]:
    options = (annotation, *get_args(annotation))
    # Such a field also takes a list, or a number.
    takes_more = any(get_origin(option) in (list, Annotated) for option in options)
    for option in () if takes_more else options:
        if get_origin(option) is Literal:
            return get_args(option)
    return ()
