"""Run a step twice from one state, and compare the results."""
