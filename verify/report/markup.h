// Names and messages come from files and kernels. These keep them text in every kind of report.
#pragma once

#include <string>
#include <string_view>

namespace lastbit {

// For the content or a quoted attribute of an HTML or XML element.
std::string Markup(std::string_view text);

// Inline code on one line of GitHub's Markdown, a table's cell included.
std::string MarkdownCode(std::string_view text);

// Printable, with newlines escaped too.
std::string OneLine(std::string_view text);

// At most `bytes` of the start of `text`, cut between letters, and then "..." if any is left out.
std::string Clipped(std::string_view text, size_t bytes);

}  // namespace lastbit
