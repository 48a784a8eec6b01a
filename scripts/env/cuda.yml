# conda-forge's LibTorch with CUDA and NCCL, and the CUDA headers that it includes. There is no nvcc.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libtorch=*=cuda130*
  - cuda-version=13
  - cuda-cudart-dev
  - cuda-crt-dev_linux-64
  - libcublas-dev
  - libcusolver-dev
  - libcusparse-dev
  - mpich
  - catch2=3
  - cli11
  - nlohmann_json
  - spdlog
  - zlib
