add_library(idist_contract INTERFACE)
target_include_directories(idist_contract INTERFACE $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
