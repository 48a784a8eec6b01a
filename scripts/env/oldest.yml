# The oldest LibTorch that the library supports, with the other common MPI.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=2.8.*=cpu*
  - openmpi
  - catch2=3
  - cli11
  - nlohmann_json
  - spdlog
  - zlib
