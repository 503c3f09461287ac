"""What a training method is: its parts, their hooks, and the presets. There is no loop here."""
