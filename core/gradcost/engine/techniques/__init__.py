"""The engine's part of each technique."""
