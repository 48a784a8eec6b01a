# Sets BoostHeaders_INCLUDE_DIR. conda's libboost-headers has no package file, and CMake has dropped FindBoost.

find_path(BoostHeaders_INCLUDE_DIR boost/asio.hpp)
if(BoostHeaders_INCLUDE_DIR)
  file(STRINGS ${BoostHeaders_INCLUDE_DIR}/boost/version.hpp _boost_line REGEX "^#define BOOST_VERSION [0-9]+")
  string(REGEX REPLACE ".* ([0-9]+)([0-9][0-9][0-9])[0-9][0-9]$" "\\1.\\2" BoostHeaders_VERSION "${_boost_line}")
endif()

include(FindPackageHandleStandardArgs)
find_package_handle_standard_args(BoostHeaders REQUIRED_VARS BoostHeaders_INCLUDE_DIR VERSION_VAR BoostHeaders_VERSION)
if(NOT BoostHeaders_FOUND)
  unset(BoostHeaders_INCLUDE_DIR CACHE) # so that the next run finds a newer one
endif()
