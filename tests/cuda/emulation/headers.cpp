// Shows the linter the headers that only generated source includes.
#include "codegen/cuda/prelude/collectives.h"
#include "codegen/cuda/prelude/memory.h"
#include "codegen/cuda/prelude/random.h"
#include "runtime/cuda/attention.h"
