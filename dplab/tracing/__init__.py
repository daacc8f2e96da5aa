"""The tracer, which times the phases and collectives of a step."""
