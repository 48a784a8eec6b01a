# The launcher's libraries are all header-only or static, so that the binary needs nothing but libc.

find_package(Threads REQUIRED)
add_library(idist_launcher_dependencies INTERFACE)
target_include_directories(idist_launcher_dependencies SYSTEM INTERFACE ${idist_launcher_includes})

# With frame recycling, g++ mistakes the coroutines' allocator for a mismatched new and delete.
target_compile_definitions(idist_launcher_dependencies INTERFACE FMT_HEADER_ONLY BOOST_ASIO_NO_DEPRECATED
                           BOOST_ASIO_DISABLE_AWAITABLE_FRAME_RECYCLING)
target_compile_options(idist_launcher_dependencies INTERFACE -ffunction-sections -fdata-sections)
if(IDIST_SANITIZE STREQUAL thread)
  # Asio's fences, which TSan cannot model, guard nothing that our threads share.
  target_compile_options(idist_launcher_dependencies INTERFACE -Wno-tsan)
endif()
target_link_libraries(idist_launcher_dependencies INTERFACE ${IDIST_MBEDCRYPTO} ${IDIST_YAML} Threads::Threads
                      ${CMAKE_DL_LIBS})

# One library for each folder: idist_launcher_library(FOLDER SOURCES ... [USES FOLDER...])
function(idist_launcher_library folder)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;USES")
  list(TRANSFORM arg_SOURCES PREPEND ${folder}/)
  list(TRANSFORM arg_USES PREPEND idist_)
  add_library(idist_${folder} STATIC ${arg_SOURCES})
  idist_target(idist_${folder})
  target_link_libraries(idist_${folder} PUBLIC ${arg_USES} idist_launcher_dependencies)
endfunction()
