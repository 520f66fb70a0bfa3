"""Read a request's body and its parameters."""
