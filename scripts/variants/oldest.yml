# The oldest LibTorch that the library supports, with the other common MPI.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.8.*=cpu*
  - nlohmann_json>=3.11
  - openmpi
