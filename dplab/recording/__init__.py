"""Recording a training loop that dplab does not run."""
