// Other sizes of a step's call, along the axes that its table of fields names.
#pragma once

#include <map>

#include "verify/engine/field.h"

namespace lastbit {

// Of the tokens, requests, heads and parts, those that the call has. Without `qo_indptr` or
// `seq_lens`, each token is a request.
std::map<FieldAxis, int64_t> AxisSizes(const FieldTable& fields, const Case& call);

int64_t RequestOfToken(const FieldTable& fields, const Case& call, int64_t token);

// The call's inputs, with `count` requests, heads or parts from `first` on. After the last comes
// the first again.
Case Resized(const FieldTable& fields, Case call, FieldAxis axis, int64_t first, int64_t count);

}  // namespace lastbit
