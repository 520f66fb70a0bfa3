"""What to try next, and how far it would lower the peak of this very step."""

from gradcost.engine.measure.advice.savings import Saving, savings_of
from gradcost.engine.measure.advice.wording import advice_of, gets_advice

__all__ = ["Saving", "advice_of", "gets_advice", "savings_of"]
