"""Robustness evaluation: attacks search for adversarial examples, and a verifier checks them."""
