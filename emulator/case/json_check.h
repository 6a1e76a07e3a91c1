// A first pass over JSON from a file, for what the parser would let through or choke on.
#pragma once

#include <string_view>

namespace lastbit {

// Refuses bad syntax, a repeated key and deep nesting. `what` is the subject of the message.
void CheckJson(std::string_view text, std::string_view what);

}  // namespace lastbit
