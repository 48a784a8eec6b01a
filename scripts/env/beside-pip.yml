# What the library and its tests need beside a torch from pip. For scripts/test-torch and scripts/test-gpu --prepare.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - mpich
  - catch2=3
  - cli11
  - nlohmann_json
  - spdlog
  - zlib
