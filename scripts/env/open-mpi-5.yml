# For scripts/test-open-mpi.
name: idistrun-open-mpi-5
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openmpi=5
  - mpi4py
