# For scripts/test-jax.
name: idistrun-jax
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pip: [jax==0.12.2]
