# What scripts/package needs to make the wheel, and to check its platform tag.
name: idistrun-package
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - pip
  - scikit-build-core>=0.11
  - auditwheel
  - patchelf
