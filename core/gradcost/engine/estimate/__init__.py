"""Predict a step's bytes without holding its tensors. See `docs/reference/estimates.md`."""
