# Sets StaticMbedTLS_INCLUDE_DIR and StaticMbedTLS_LIBRARIES. Debian 12's libmbedtls-dev has no package file.

find_path(StaticMbedTLS_INCLUDE_DIR mbedtls/md.h)
find_library(StaticMbedTLS_TLS libmbedtls.a)
find_library(StaticMbedTLS_X509 libmbedx509.a)
find_library(StaticMbedTLS_CRYPTO libmbedcrypto.a)
set(StaticMbedTLS_LIBRARIES ${StaticMbedTLS_TLS} ${StaticMbedTLS_X509} ${StaticMbedTLS_CRYPTO})

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(StaticMbedTLS REQUIRED_VARS StaticMbedTLS_INCLUDE_DIR StaticMbedTLS_TLS
                                  StaticMbedTLS_X509 StaticMbedTLS_CRYPTO)
