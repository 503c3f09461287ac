"""Prove that images are robust: by bounds on a network's layers, or by randomised smoothing."""
