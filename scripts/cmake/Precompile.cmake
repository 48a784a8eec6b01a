# With clang, the other projects' headers are parsed once for the launcher and once for LibTorch, which makes a build
# three times as fast. g++ gains nothing, since it instantiates their templates again in every unit.

# Gives `headers` to each of our targets that links something that matches `pattern`.
function(_idist_precompile name pattern libraries headers)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(${name} PRIVATE ${libraries})
  list(APPEND headers algorithm chrono filesystem fstream functional future map ranges set nlohmann/json.hpp)
  list(TRANSFORM headers REPLACE ".+" "<\\0>")
  target_precompile_headers(${name} PRIVATE ${headers})
  target_compile_options(${name} PRIVATE -fPIC)

  get_property(targets GLOBAL PROPERTY idist_targets)
  foreach(target IN LISTS targets)
    get_target_property(linked ${target} LINK_LIBRARIES)
    if(linked MATCHES "${pattern}")
      target_precompile_headers(${target} REUSE_FROM ${name})
      target_compile_options(${target} PRIVATE -fPIC)
    endif()
  endforeach()
endfunction()

if(IDIST_BUILD_LAUNCHER)
  _idist_precompile(launcher_headers "idist_launcher" idist_launcher_dependencies "boost/asio.hpp;fmt/ranges.h")
endif()
if(IDIST_BUILD_RUNTIME)
  _idist_precompile(torch_headers "idist::|LibTorch::|_support" LibTorch::LibTorch
                    "torch/torch.h;torch/csrc/distributed/c10d/ProcessGroup.hpp")
endif()
