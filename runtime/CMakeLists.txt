# Shared, so that a process has one context however many of its libraries use it.
add_library(idist_runtime SHARED)
idist_sources(idist_runtime bootstrap collectives supervision)
# Most of a unit's time goes to LibTorch's headers, so a small folder shares that of a larger one.
file(GLOB supervision supervision/*.cpp)
set_source_files_properties(${supervision} PROPERTIES UNITY_GROUP collectives)
add_library(idist::runtime ALIAS idist_runtime)
idist_shared_library(idist_runtime)
set_target_properties(idist_runtime PROPERTIES OUTPUT_NAME idist EXPORT_NAME runtime)
target_include_directories(idist_runtime PUBLIC $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>)
target_compile_features(idist_runtime PUBLIC cxx_std_20)
target_link_libraries(idist_runtime PUBLIC LibTorch::LibTorch nlohmann_json::nlohmann_json
                      PRIVATE spdlog::spdlog ${CMAKE_DL_LIBS})
idist_use_spdlogs_fmt(idist_runtime PRIVATE)
# The library's calls to itself need no detour through the dynamic linker, which a small collective would feel.
target_compile_options(idist_runtime PRIVATE -fno-semantic-interposition)
target_link_options(idist_runtime PRIVATE LINKER:-Bsymbolic-functions)

include(backends/backends.cmake)

add_subdirectory(training)
if(IDIST_BUILD_TESTS)
  add_subdirectory(python)
endif()
