# The peers and the plotting that only scripts/bench needs. Open MPI cannot share an environment with MPICH.
name: idistrun-bench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - matplotlib-base
  - openmpi=5
