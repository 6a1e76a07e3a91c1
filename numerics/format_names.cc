#include <string>
#include <vector>

#include "numerics/format.h"

namespace lastbit {

const Format& FormatNamed(std::string_view name) {
  std::vector<std::string> known;
  for (const Format& format : kFormats) {
    if (format.name == name) return format;
    known.emplace_back(format.name);
  }
  throw InputError(UnknownName("number format", name, known));
}

}  // namespace lastbit
