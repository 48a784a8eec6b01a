# For scripts/test-frameworks.
name: idistrun-frameworks
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pytorch=2.14.*=cpu*
  - lightning
  - accelerate
  - pytorch-ignite
  - transformers
  - datasets
  - pandas
  - pyarrow
  - cloudpickle
  - ipykernel
  - jupyter_client
