"""A worker that sweeps often, although its leases are too long to lapse during a test.

A real one derives both times from one setting. Run it with `python -m`, from the clone's root.
"""

from gradcost.settings import Settings
from gradcost_worker.__main__ import main

if __name__ == "__main__":
    Settings.sweep_seconds = 0.5
    raise SystemExit(main())
