"""Run a spec in an engine process, and watch over it. Nothing here imports torch."""

from gradcost.launch.server import ForkServer
from gradcost.launch.supervise import Launch, Outcome, supervise

__all__ = ["ForkServer", "Launch", "Outcome", "supervise"]
