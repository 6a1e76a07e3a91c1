#include "verify/report/markup.h"

#include <cctype>

#include "support/text.h"

namespace lastbit {
namespace {

std::string Entity(char letter) {
  if (letter == '<') return "&lt;";
  if (letter == '>') return "&gt;";
  return letter == '&' ? "&amp;" : Text("&#{};", static_cast<int>(letter));
}

bool IsAmong(char letter, std::string_view letters) {
  return letters.find(letter) != std::string_view::npos;
}

// Could start emphasis, a link, a tag, a formula or a new cell. The rest is left readable as it is.
bool MeansSomethingInMarkdown(std::string_view text, size_t i) {
  const auto is_word = [&](size_t at) {
    return at < text.size() && std::isalnum(static_cast<unsigned char>(text[at])) != 0;
  };
  if (text[i] == '_') return !is_word(i - 1) || !is_word(i + 1);
  if (text[i] == '.') return text.substr(0, i).ends_with("www");
  return IsAmong(text[i], "<>&\\`*~[]|$@") || text.substr(i).starts_with(":/");
}

}  // namespace

std::string Markup(std::string_view text) {
  std::string markup;
  for (const char letter : Printable(text)) {
    markup += IsAmong(letter, "<>&\"'") ? Entity(letter) : std::string(1, letter);
  }
  return markup;
}

// Markdown is still parsed between the tags, but GitHub links no user or issue there.
std::string MarkdownCode(std::string_view text) {
  const std::string line = OneLine(text);
  std::string code;
  for (size_t i = 0; i < line.size(); ++i) {
    code += MeansSomethingInMarkdown(line, i) ? Entity(line[i]) : std::string(1, line[i]);
  }
  return Text("<code>{}</code>", code);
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
