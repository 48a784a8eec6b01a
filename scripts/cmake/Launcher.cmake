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
target_link_libraries(idist_launcher_dependencies INTERFACE ${IDIST_MBEDTLS} ${IDIST_MBEDX509} ${IDIST_MBEDCRYPTO}
                      ${IDIST_YAML} Threads::Threads ${CMAKE_DL_LIBS})
