# For scripts/test-open-mpi: an Open MPI with its own libpmix 3 inside, and what horovod-gloo.yml has to build Horovod.
name: idistrun-open-mpi-4
channels:
  - conda-forge
  - nodefaults
dependencies:
  - openmpi=4.1.6=h*
  - mpi4py
  - python=3.10
  - pytorch=2.0.*=cpu*
  - libprotobuf<4 # later ones bring Abseil, whose headers Horovod would find beside mpi.h, and cannot compile
  - numpy<2
  - cffi
  - cloudpickle
  - packaging
  - psutil
  - pyyaml
  - gcc_linux-64=12
  - gxx_linux-64=12
  - cmake<4
  - make
  - pip
  - setuptools<70
  - wheel
