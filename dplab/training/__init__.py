"""The lab's one training step, its data and its strategies."""
