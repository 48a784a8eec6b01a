# For scripts/test-xla. PyTorch comes from conda-forge because its wheel does not load without the CUDA libraries.
name: idistrun-xla
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch=2.9.*=cpu_generic*
  - catch2=3
  - cli11
  - nlohmann_json
  - spdlog
  - zlib
  - absl-py
  - numpy
  - pyyaml
  - requests
  - pip
  - pip: [torch_xla==2.9.0]
