// The one exception for input that lastbit cannot use.
#pragma once

#include <stdexcept>
#include <utility>

#include "support/text.h"

namespace lastbit {

// The message names the cause in the user's terms. It is never a verdict on a kernel.
class InputError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

template <typename... Args>
[[noreturn]] void Refuse(fmt::format_string<Args...> format, Args&&... args) {
  throw InputError(Text(format, std::forward<Args>(args)...));
}

}  // namespace lastbit
