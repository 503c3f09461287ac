"""Folding, compilation and CUDA graphs, which wrap the training step from outside."""
