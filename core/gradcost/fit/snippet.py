"""A few lines that run the user's own step as a spec says."""

from gradcost.spec import Spec
from gradcost.spec.techniques.base import Snippet

_EXPANDABLE = "# Start it with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True in the environment."


def snippet_of(spec: Spec, device: str) -> str:
    code = Snippet(device, spec, around=["torch.no_grad()"] * (not spec.backward))
    for technique in spec.techniques:
        technique.write(code)
    step = _under(f"with {', '.join(code.around)}:" if code.around else None, [code.forward])
    step = _under(code.loop, step + code.backward * spec.backward)
    step = _under(
        f"def train_step({code.arguments}):", [code.clear] * spec.backward + step + code.update
    )
    own = ["gradcost"] * any("gradcost." in line for line in code.setup)
    imports = [f"import {name}" for name in sorted({*own, *code.imports})]
    comments = [f"# You provide {code.yours}.", *[_EXPANDABLE] * spec.expandable_segments]
    parts = [*comments, *imports], code.setup, step
    return "\n\n".join("\n".join(lines).strip() for lines in parts if lines) + "\n"


def _under(head: str | None, lines: list[str]) -> list[str]:
    return [head, *(f"    {line}" for line in lines)] if head else lines
