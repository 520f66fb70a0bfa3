"""From a model to a list of ops, and from that to parts."""
