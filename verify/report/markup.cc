#include "verify/report/markup.h"

#include "support/text.h"

namespace lastbit {
namespace {

std::string WithEntities(std::string_view text, std::string_view special) {
  std::string escaped;
  for (const char letter : text) {
    if (special.find(letter) == std::string_view::npos) {
      escaped += letter;
    } else if (letter == '<' || letter == '>') {
      escaped += letter == '<' ? "&lt;" : "&gt;";
    } else {
      escaped += letter == '&' ? "&amp;" : Text("&#{};", static_cast<int>(letter));
    }
  }
  return escaped;
}

}  // namespace

std::string Markup(std::string_view text) { return WithEntities(Printable(text), "<>&\"'"); }

// Markdown is still parsed between the tags, but GitHub links no user or issue there.
std::string MarkdownCode(std::string_view text) {
  return Text("<code>{}</code>", WithEntities(OneLine(text), "<>&\\`*_~[]|$:@#!"));
}

std::string OneLine(std::string_view text) {
  std::string line;
  for (const char letter : Printable(text)) line += letter == '\n' ? "\\n" : std::string(1, letter);
  return line;
}

std::string Clipped(std::string_view text, size_t bytes) {
  if (text.size() <= bytes) return std::string(text);
  while (bytes > 0 && (text[bytes] & 0xC0) == 0x80) --bytes;
  return Text("{}...", text.substr(0, bytes));
}

}  // namespace lastbit
