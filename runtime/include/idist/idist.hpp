// Context and communication for distributed LibTorch programs. The reference is docs/reference/library.md.
#pragma once

#include <idist/collectives.hpp>
#include <idist/context.hpp>
#include <idist/error.hpp>
#include <idist/group.hpp>
#include <idist/messages.hpp>
#include <idist/one_rank.hpp>
#include <idist/op.hpp>
#include <idist/parallel.hpp>
#include <idist/shared_memory.hpp>
#include <idist/supervision.hpp>
#include <idist/values.hpp>
#include <idist/work.hpp>
