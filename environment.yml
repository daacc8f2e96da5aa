# From the checkout: conda env create -f environment.yml && conda activate dplab && dplab lab
name: dplab
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  # conda-forge prefers the CUDA build wherever conda finds an NVIDIA driver, and takes the CPU build elsewhere.
  - pytorch=2.13
  - numpy>=2,<3
  - pandas>=2.2,<4
  - cloudpickle>=3,<4
  - msgspec>=0.19,<1
  - lazy-loader>=0.4,<1
  - psutil>=6,<8
  - scikit-learn>=1.5,<2
  - scipy>=1.13,<2
  - tqdm>=4.66,<5
  - typer>=0.15,<1
  - plotly>=7.1,<8
  - anywidget>=0.11,<1
  - ipywidgets>=8.1,<9
  - ipython>=8.20
  - traitlets>=5.10,<6
  - jupyterlab>=4.4,<5
  - nbval>=0.11,<1
  # For the last two notebooks, and for planning from a Hugging Face config.
  - accelerate
  - peft
  - transformers
  - pip
  - pip:
      - --editable .
