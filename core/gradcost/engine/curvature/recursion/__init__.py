"""The batch-averaged recursion: one matrix for the batch, passed back along a chain."""
