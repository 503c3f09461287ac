"""Speed up the training step from outside, by BatchNorm folding, compilation and CUDA graphs."""
