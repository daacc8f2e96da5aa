from hypothesis import settings

quick = settings(derandomize=True, deadline=None, max_examples=80, database=None)
