"""Small specs that many tests share."""

from pathlib import Path

ROOT = Path(__file__).parents[2]

MLP = {
    "kind": "layers",
    "input_shape": [20],
    "layers": [
        {"type": "Linear", "in_features": 20, "out_features": 30},
        {"type": "Tanh"},
        {"type": "Linear", "in_features": 30, "out_features": 5},
    ],
}
MLP_PARAMETER_BYTES = 4 * (20 * 30 + 30 + 30 * 5 + 5)


def factory(name, **args):
    """A python model from `factories.py`."""
    return {"kind": "python", "factory": f"{ROOT}/tests/support/factories.py:{name}", "args": args}
