"""What happened in a run, or would: tables, metrics and comparisons. No torch."""
