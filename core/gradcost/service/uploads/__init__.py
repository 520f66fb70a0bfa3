"""Read a profile that was measured elsewhere. Unlike a worker's, it is a user's text."""
