# From the checkout: conda env create -f environment.yml && conda activate dplab && dplab lab
name: dplab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - pip
  # conda-forge has neither torch nor JupyterLab for Python 3.15. PyPI's torch brings its own CUDA.
  - pip:
      # torch, ipywidgets, plotly, jupyterlab, nbval and the rest, as pyproject.toml lists them
      - --editable .[huggingface]
