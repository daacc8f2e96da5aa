"""One rank: its command loop, the training step and the instruments around it."""
