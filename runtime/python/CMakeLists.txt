# Users build module.cpp themselves, through idistrun/_native.py. This holds it to the project's warnings and lint.
find_package(Python COMPONENTS Development.Module QUIET)
find_path(IDIST_INCLUDE_PYBIND11 pybind11/pybind11.h HINTS ${LibTorch_INCLUDE_DIR})
if(Python_FOUND AND IDIST_INCLUDE_PYBIND11)
  add_library(idist_python OBJECT module.cpp)
  idist_target(idist_python)
  target_compile_options(idist_python PRIVATE -O0)
  target_link_libraries(idist_python PRIVATE idist::runtime Python::Module)
endif()
