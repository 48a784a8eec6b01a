add_library(train_data STATIC cifar.cpp data_file.cpp idx.cpp synthetic.cpp)
idist_target(train_data)
target_link_libraries(train_data PRIVATE ZLIB::ZLIB)

add_library(train_models STATIC models.cpp)
idist_target(train_models)
target_link_libraries(train_models PUBLIC idist::training)

add_executable(train config.cpp main.cpp progress.cpp report.cpp resume.cpp training.cpp)
idist_target(train)
target_link_libraries(train PRIVATE train_data train_models CLI11::CLI11)
idist_install_program(train)
