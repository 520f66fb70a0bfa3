"""The checks of a job, on models that draw random numbers other than by dropout."""

import random

import numpy
import pytest
import torch
from torch import nn

from gradcost.engine.curvature.check import check_blocks
from gradcost.engine.curvature.samples.check import check_quantities
from gradcost.engine.models import Workload
from gradcost.spec.techniques.curvature import Curvature, Quantities


class Noisy(nn.Linear):
    def __init__(self, draw):
        super().__init__(3, 3)
        self.draw, self.generator = draw, numpy.random.default_rng(0)

    def forward(self, x):
        return super().forward(x) * self.draw(self, x)


DRAWS = {
    "torch": lambda _, x: torch.rand_like(x),
    "python": lambda *_: random.random(),
    "own": lambda module, _: module.generator.random(),
}


def noisy(source):
    model = nn.Sequential(Noisy(DRAWS[source]), nn.Tanh(), nn.Linear(3, 2))
    x, y = torch.randn(4, 3), torch.randn(4, 2)
    return Workload(model=model, inputs=x, target=y, loss=nn.MSELoss())


@pytest.mark.parametrize("source", DRAWS)
def test_both_sides_of_a_check_see_the_same_draws(source):
    assert check_blocks(noisy(source), Curvature(), torch.device("cpu")).passed
    assert check_quantities(noisy(source), Quantities(names=["variance", "diag_ggn"])).passed


def test_slices_that_draw_other_numbers_are_not_checked():
    request = Quantities(names=["variance"], step_budget="50%")
    assert check_quantities(noisy("torch"), request).passed is None
