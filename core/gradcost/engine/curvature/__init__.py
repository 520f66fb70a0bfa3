"""Second-order information about an unmodified model, read from its autograd graph."""

from gradcost.engine.curvature.backprop import hbp
from gradcost.engine.curvature.blocks.base import Block
from gradcost.engine.curvature.blocks.mapping import Blocks
from gradcost.engine.curvature.newton import NewtonCG
from gradcost.engine.curvature.samples.compute import quantities
from gradcost.engine.curvature.samples.results import QuantityResults

__all__ = ["Block", "Blocks", "NewtonCG", "QuantityResults", "hbp", "quantities"]
