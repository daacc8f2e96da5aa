"""dplab: see, predict and tune data-parallel training from a notebook."""

import lazy_loader

# The public names stand in __init__.pyi. Each loads on first use, so a training node needs neither Plotly nor Jupyter.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
