"""Predict a step's bytes without holding its tensors. `docs/fit.md` has the method."""
