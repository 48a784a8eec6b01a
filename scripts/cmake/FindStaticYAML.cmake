# Sets StaticYAML_INCLUDE_DIR and StaticYAML_LIBRARY. Neither conda's LibYAML nor Debian's has a package file.

find_path(StaticYAML_INCLUDE_DIR yaml.h)
find_library(StaticYAML_LIBRARY libyaml.a)

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(StaticYAML REQUIRED_VARS StaticYAML_INCLUDE_DIR StaticYAML_LIBRARY)
