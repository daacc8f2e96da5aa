"""Sending an embedding's gradient in two parts: `exchange` has the method, and `split` attaches it to a model."""
