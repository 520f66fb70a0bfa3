"""Measure a command that is not ours. Only `inside.py` imports torch."""
