# Finds LibTorch from conda, from a pip-installed torch or from an unpacked archive, and defines
#   LibTorch::LibTorch   its headers and libraries
#   LibTorch_VERSION
# It looks in LibTorch_ROOT, Torch_DIR and CMAKE_PREFIX_PATH, which may hold torch.utils.cmake_prefix_path, and then
# asks the Python on PATH. PyTorch's own TorchConfig.cmake is of no use here: with CUDA it insists on nvcc.

function(_libtorch_ask_python result)
  find_program(python NAMES python3 python NO_CACHE)
  if(python)
    execute_process(
      COMMAND ${python} -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])"
      OUTPUT_VARIABLE folder OUTPUT_STRIP_TRAILING_WHITESPACE ERROR_QUIET)
    set(${result} ${folder} PARENT_SCOPE)
  endif()
endfunction()

set(_libtorch_hints ${Torch_DIR} ${CMAKE_PREFIX_PATH})
list(TRANSFORM _libtorch_hints REPLACE "/share/cmake(/Torch)?/?$" "")
find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_hints} PATH_SUFFIXES lib NO_CMAKE_SYSTEM_PATH)
if(NOT LibTorch_CPU_LIBRARY)
  _libtorch_ask_python(_libtorch_package)
  find_library(LibTorch_CPU_LIBRARY torch_cpu HINTS ${_libtorch_package} PATH_SUFFIXES lib)
endif()

if(LibTorch_CPU_LIBRARY)
  cmake_path(GET LibTorch_CPU_LIBRARY PARENT_PATH _libtorch_lib)
  find_path(LibTorch_INCLUDE_DIR torch/csrc/distributed/c10d/Backend.hpp
            PATHS ${_libtorch_lib}/../include ${_libtorch_lib}/../../include NO_DEFAULT_PATH)
endif()
if(LibTorch_INCLUDE_DIR)
  foreach(_header torch/csrc/api/include/torch/version.h torch/headeronly/version.h)
    if(EXISTS ${LibTorch_INCLUDE_DIR}/${_header})
      file(READ ${LibTorch_INCLUDE_DIR}/${_header} _text)
      if(_text MATCHES "define TORCH_VERSION[ \\\n]+\"([0-9.]+)")
        set(LibTorch_VERSION ${CMAKE_MATCH_1})
      endif()
    endif()
  endforeach()
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(LibTorch
  REQUIRED_VARS LibTorch_CPU_LIBRARY LibTorch_INCLUDE_DIR
  VERSION_VAR LibTorch_VERSION
  REASON_FAILURE_MESSAGE
  "Set CMAKE_PREFIX_PATH to the folder that holds lib/libtorch_cpu.so, or activate an environment that has torch.")
if(NOT LibTorch_FOUND OR TARGET LibTorch::LibTorch)
  return()
endif()

find_package(Threads REQUIRED)
add_library(LibTorch::LibTorch INTERFACE IMPORTED GLOBAL)
target_include_directories(LibTorch::LibTorch INTERFACE
                           ${LibTorch_INCLUDE_DIR} ${LibTorch_INCLUDE_DIR}/torch/csrc/api/include)
target_compile_definitions(LibTorch::LibTorch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO USE_RPC USE_TENSORPIPE)
target_link_libraries(LibTorch::LibTorch INTERFACE ${LibTorch_CPU_LIBRARY} ${_libtorch_lib}/libc10.so Threads::Threads)
# conda's LibTorch needs the libstdc++ beside it, which is newer than the one that a system compiler would pick.
target_link_directories(LibTorch::LibTorch INTERFACE ${_libtorch_lib})

if(NOT EXISTS ${_libtorch_lib}/libtorch_cuda.so)
  return()
endif()
# The CUDA kernels register themselves on loading, so the library must stay although nothing names its symbols.
target_link_libraries(LibTorch::LibTorch INTERFACE
                      "-Wl,--push-state,--no-as-needed,${_libtorch_lib}/libtorch_cuda.so,--pop-state"
                      ${_libtorch_lib}/libc10_cuda.so)
