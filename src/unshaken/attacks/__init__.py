"""Attacks: one gradient loop, and searches that need no gradient."""
