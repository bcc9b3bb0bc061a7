# Everything comes from conda-forge. In a clone:
#   conda env create -f environment.yml && conda activate workbench
#   pip install --no-deps --no-build-isolation .
name: workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pip
  # To build the extension.
  - cxx-compiler
  - cmake>=3.20
  - ninja
  - pybind11>=3.0
  - scikit-build-core>=1.0
  # To run the package. conda-forge builds each tensordict for one version of torch.
  - pytorch>=2.10
  - tensordict>=0.12.2,<0.16
  - transformers>=5.16,<6
  - chardet>=7.4.3
  - filelock>=3.13
  - jinja2>=3.1
  - lazy-loader>=0.4
  - matplotlib-base>=3.9
  - numpy>=2.0
  - psutil>=5.9
  - safetensors>=0.6
  - tqdm>=4.66
  - tyro>=1.0
  # To run the notebooks, but for "Scaling out", which needs Ray: pip install ".[ray]".
  - gymnasium>=1.1
  - ipywidgets>=8.1
  - jupyterlab>=4.2
  - jupytext>=1.16
  - pandas>=2.2
