"""gradcost on a real GPU, against plain loops and the GPU's own counters. See on_card.py."""
