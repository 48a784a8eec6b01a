# Real TensorBoard, for the tests. Its protobuf conflicts with LibTorch's, so it has an environment of its own.
name: idistrun-tensorboard
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - tensorboard
  - libblas=*=*netlib
  - setuptools<81 # for pkg_resources, which TensorBoard imports
