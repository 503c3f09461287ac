"""The verdict on a model: a distrusted search for examples, and one place that checks them."""
