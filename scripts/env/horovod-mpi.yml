# For scripts/test-horovod: Horovod as conda-forge builds it, for MPICH only.
name: idistrun-horovod-mpi
channels:
  - conda-forge
  - nodefaults
dependencies:
  - horovod=0.28.1=cpu_mpi_mpich*
  - pytorch=2.1.0=cpu_generic*
  - numpy<2
