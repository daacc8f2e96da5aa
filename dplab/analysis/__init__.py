"""What a Timeline, or a model's size, says beyond its own numbers."""
