# The launcher's libraries are all header-only or static, so that the binary needs nothing but libc.
# launcher/third_party compiles the bodies of Asio and fmt.

if(idist_fetched)
  # All of them, since this one include folder would hide the headers of those that the system has.
  set(idist_includes ${idist_fetched}/include)
  set(idist_archives mbedtls mbedx509 mbedcrypto yaml)
  list(TRANSFORM idist_archives REPLACE ".+" "${idist_fetched}/lib/lib\\0.a")
else()
  # Only the headers of these targets, since some would also link a shared library.
  set(idist_includes CLI11::CLI11 fmt::fmt nlohmann_json::nlohmann_json spdlog::spdlog tomlplusplus::tomlplusplus)
  list(TRANSFORM idist_includes REPLACE ".+" "$<TARGET_PROPERTY:\\0,INTERFACE_INCLUDE_DIRECTORIES>")
  list(APPEND idist_includes ${BoostHeaders_INCLUDE_DIR} ${StaticMbedTLS_INCLUDE_DIR} ${StaticYAML_INCLUDE_DIR})
  set(idist_archives ${StaticMbedTLS_LIBRARIES} ${StaticYAML_LIBRARY})
endif()

find_package(Threads REQUIRED)
add_library(idist_launcher_dependencies INTERFACE)
target_include_directories(idist_launcher_dependencies SYSTEM INTERFACE ${idist_includes})

# With frame recycling, g++ mistakes the coroutines' allocator for a mismatched new and delete.
target_compile_definitions(idist_launcher_dependencies INTERFACE BOOST_ASIO_SEPARATE_COMPILATION BOOST_ASIO_NO_DEPRECATED
                           BOOST_ASIO_DISABLE_AWAITABLE_FRAME_RECYCLING)
target_compile_options(idist_launcher_dependencies INTERFACE -ffunction-sections -fdata-sections)
target_link_libraries(idist_launcher_dependencies INTERFACE ${idist_archives} Threads::Threads ${CMAKE_DL_LIBS})
