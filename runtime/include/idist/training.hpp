// Data-parallel training on LibTorch. The reference is docs/reference/training.md. Each header below also stands alone.
#pragma once

#include <torch/torch.h>

#include <idist/idist.hpp>
#include <idist/training/auto_model.hpp>
#include <idist/training/checkpoint.hpp>
#include <idist/training/data_parallel.hpp>
#include <idist/training/differentiable.hpp>
#include <idist/training/distributed_data_parallel.hpp>
#include <idist/training/loader.hpp>
#include <idist/training/logger.hpp>
#include <idist/training/metrics.hpp>
#include <idist/training/mixed_precision.hpp>
#include <idist/training/optimizer.hpp>
#include <idist/training/random.hpp>
#include <idist/training/sampler.hpp>
#include <idist/training/schedule.hpp>
#include <idist/training/sync_batch_norm.hpp>
#include <idist/training/tensorboard.hpp>
#include <idist/training/weights.hpp>
