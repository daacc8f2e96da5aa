# From the checkout: conda env create -f environment.yml && conda activate dplab && dplab lab
name: dplab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.15
  - ipywidgets>=8.1,<9
  - jupyterlab>=4.4,<5
  - nbval>=0.11,<1
  - plotly>=7.1,<8
  - pip
  # conda-forge has no torch for Python 3.15. PyPI's brings its own CUDA, and pyproject.toml names the rest.
  - pip:
      - --editable .[huggingface]
