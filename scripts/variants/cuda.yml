# LibTorch with CUDA and NCCL, and the CUDA headers that it includes. There is no nvcc.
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
  - nlohmann_json>=3.11
