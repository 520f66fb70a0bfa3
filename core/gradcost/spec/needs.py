"""What a job asks of the worker that takes it."""

from typing import Annotated

from pydantic import BeforeValidator, Field

from gradcost.spec.names import spelled
from gradcost.spec.section import Section, Size

# The library that each of the package's extras installs.
EXTRAS = {
    "hf": "transformers",
    "timm": "timm",
    "torchvision": "torchvision",
    "lora": "peft",
    "quantize": "bitsandbytes",
}
LIBRARIES = ("gradcost", "python", "torch", *EXTRAS.values())


def _version(given: object) -> object:
    if isinstance(given, float):
        raise ValueError(f"was read as the number {given}, so 2.10 would mean 2.1. Quote it.")
    return str(given) if type(given) is int else given


def _known(given: object) -> object:
    if isinstance(given, dict):
        return {spelled(name, LIBRARIES, "library"): version for name, version in given.items()}
    return given


Version = Annotated[str, Field(pattern=r"^[0-9][0-9A-Za-z.+]{0,39}$"), BeforeValidator(_version)]


class Needs(Section):
    # The least that the device has in all.
    memory: Size | None = None
    # A part of the device's name, in any letter case.
    device_name: Annotated[str, Field(pattern=r"^[ -~]{1,80}$")] | None = None
    # A version, or its first parts.
    libraries: Annotated[dict[str, Version], BeforeValidator(_known)] = {}
