#define FMT_HEADER_ONLY
#include "support/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace lastbit {
namespace {

size_t EditDistance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), size_t{0});
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j <= b.size(); ++j) {
      const size_t replace = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({replace, row[j] + 1, row[j - 1] + 1}));
    }
  }
  return row.back();
}

}  // namespace

std::string FormatText(fmt::string_view format, fmt::format_args args) {
  return fmt::vformat(format, args);
}

std::string Join(std::span<const std::string> parts, std::string_view separator) {
  std::string text;
  for (size_t i = 0; i < parts.size(); ++i) {
    if (i > 0) text += separator;
    text += parts[i];
  }
  return text;
}

std::string Count(int64_t count, std::string_view noun) {
  return Text("{} {}{}", count, noun, count == 1 ? "" : "s");
}

std::string ShapeText(std::span<const int64_t> shape) {
  std::vector<std::string> sizes;
  for (const int64_t size : shape) sizes.push_back(std::to_string(size));
  return Text("[{}]", Join(sizes, ", "));
}

std::string UnknownName(std::string_view what, std::string_view name,
                        std::span<const std::string> known) {
  constexpr size_t kLongestQuoted = 80;
  name = name.substr(0, kLongestQuoted);
  std::string text = Text("unknown {} '{}'", what, name);
  if (known.empty()) return text;
  const auto nearest = std::min_element(
      known.begin(), known.end(),
      [&](const auto& a, const auto& b) { return EditDistance(name, a) < EditDistance(name, b); });
  if (2 * EditDistance(name, *nearest) <= std::max(name.size(), nearest->size())) {
    text += Text("; did you mean '{}'?", *nearest);
  }
  return text + Text(" (known: {})", Join(known, ", "));
}

std::string Printable(std::string_view text) {
  std::string safe;
  for (size_t i = 0; i < text.size(); ++i) {
    const auto byte = static_cast<unsigned char>(text[i]);
    const auto next = static_cast<unsigned char>(i + 1 < text.size() ? text[i + 1] : 0);
    if (byte == 0xC2 && next >= 0x80 && next < 0xA0) {  // U+0080 to U+009F are controls too.
      safe += Text("\\u{:04x}", next);
      ++i;
    } else if ((byte < ' ' && byte != '\n') || byte == 0x7F) {
      safe += Text("\\x{:02x}", byte);
    } else {
      safe += text[i];
    }
  }
  return safe;
}

}  // namespace lastbit
