"""Measure steps, whoever runs them."""
