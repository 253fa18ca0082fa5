# conda-forge's CPU build of torch, a far smaller download than PyPI's CUDA wheel:
#   conda env create -f environment.yml && conda activate dryfit && ./dryfit --help
name: dryfit
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch-cpu
  - torchvision
  - openssl
  - pip
