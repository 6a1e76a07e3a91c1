// The op `indexer_logits`.
#pragma once

#include "verify/op.h"

namespace lastbit {

const Op& IndexerOp();

}  // namespace lastbit
