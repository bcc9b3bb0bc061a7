# conda env create -f environment.yml && conda activate workbench
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  # To build the extension.
  - cxx-compiler
  - cmake>=3.20
  - ninja
  - pybind11>=3.0
  - scikit-build-core>=1.0
  # To run the package.
  - pytorch>=2.13
  - transformers>=5.16,<6
  - jinja2>=3.1
  - lazy-loader>=0.4
  - matplotlib-base>=3.9
  - numpy>=2.0
  - safetensors>=0.6
  - tqdm>=4.66
  - tyro>=1.0
  # To run the notebooks.
  - gymnasium>=1.1
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - jupytext>=1.16
  - pandas>=2.2
  # The package itself, and tensordict, whose conda-forge build is too old.
  - pip:
      - -e .
