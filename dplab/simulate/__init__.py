"""What a step would cost under other settings, on other hardware."""
