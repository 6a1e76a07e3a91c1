#define FMT_HEADER_ONLY
#include "support/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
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

struct Letter {
  char32_t code = 0;
  size_t bytes = 0;  // 0 if the text does not start with valid UTF-8.
};

Letter FirstLetter(std::string_view text) {
  const auto lead = static_cast<unsigned char>(text.front());
  const auto bytes = static_cast<size_t>(std::countl_one(lead));
  if (bytes == 0) return {lead, 1};
  if (bytes == 1 || bytes > 4 || bytes > text.size()) return {};
  char32_t code = lead & (0x7FU >> bytes);
  for (const char byte : text.substr(1, bytes - 1)) {
    if ((byte & 0xC0) != 0x80) return {};
    code = code << 6 | (byte & 0x3F);
  }
  constexpr char32_t kSmallest[] = {0, 0, 0x80, 0x800, 0x10000};
  const bool surrogate = code >= 0xD800 && code < 0xE000;
  return code < kSmallest[bytes] || code > 0x10FFFF || surrogate ? Letter{} : Letter{code, bytes};
}

// Controls, line separators, what reverses the direction of writing, and what XML forbids.
bool IsUnprintable(char32_t code) {
  return (code < ' ' && code != '\n') || (code >= 0x7F && code < 0xA0) ||
         (code >= 0x2028 && code <= 0x202E) || (code >= 0x2066 && code <= 0x2069) ||
         code == 0xFFFE || code == 0xFFFF;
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
  while (!text.empty()) {
    const auto [code, bytes] = FirstLetter(text);
    if (bytes > 0 && !IsUnprintable(code)) {
      safe += text.substr(0, bytes);
    } else if (bytes > 1) {
      safe += Text("\\u{:04x}", static_cast<uint32_t>(code));
    } else {
      safe += Text("\\x{:02x}", static_cast<unsigned char>(text.front()));
    }
    text.remove_prefix(std::max<size_t>(bytes, 1));
  }
  return safe;
}

}  // namespace lastbit
