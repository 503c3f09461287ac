"""One loop, the parts that it runs, and the presets that combine them."""
