# The newest torch that pip installs, with CUDA and NCCL. There is no nvcc.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - pip: [torch]
  - mpich
  - catch2=3
  - cli11
  - nlohmann_json
  - spdlog
  - zlib
