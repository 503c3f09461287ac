"""From a config to a trained model: planning, the trainer, the loop, and checkpoints."""
