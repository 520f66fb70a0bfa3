"""The only part of gradcost that imports torch."""
