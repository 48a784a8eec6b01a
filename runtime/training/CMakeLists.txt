add_library(idist_training SHARED
  archive.cpp checkpoint.cpp checkpoint_files.cpp data_parallel.cpp distributed_data_parallel.cpp epoch.cpp
  fusion.cpp loader.cpp logger.cpp metrics.cpp mixed_precision.cpp optimizer.cpp prefetcher.cpp random.cpp
  replica.cpp sampler.cpp schedule.cpp sync_batch_norm.cpp tensorboard.cpp tracked.cpp)
add_library(idist::training ALIAS idist_training)
idist_target(idist_training)
set_target_properties(idist_training PROPERTIES EXPORT_NAME training)
target_link_libraries(idist_training PUBLIC idist::runtime spdlog::spdlog PRIVATE ZLIB::ZLIB)
idist_use_spdlogs_fmt(idist_training PUBLIC)
