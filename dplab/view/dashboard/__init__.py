"""The dashboard: controls, what feeds it, and what it paints."""
