# For scripts/test-horovod, which builds Horovod here: conda-forge's own build has no Gloo.
# Horovod 0.28.1 compiles as C++14, and PyTorch 2.0 is the last whose headers allow that.
name: idistrun-horovod-gloo
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.10
  - pytorch=2.0.*=cpu*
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
