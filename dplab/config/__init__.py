"""What is trained, and how. No torch."""
