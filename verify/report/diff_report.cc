#include "verify/report/diff_report.h"

#include <algorithm>

#include "verify/report/markup.h"

namespace lastbit {

std::string DiffText(std::span<const CaseChange> changes) {
  constexpr int64_t kMostShown = 25;
  std::string text;
  std::vector<std::string> counts;
  const std::vector<Change> kinds = AllOf<Change>();
  for (auto kind = kinds.rbegin(); kind != kinds.rend(); ++kind) {
    int64_t count = 0;
    for (const auto& [name, change, message] : changes) {
      if (change != *kind || ++count > kMostShown) continue;
      text +=
          OneLine(Text("{:<21}  {}{}{}", Name(change), name, message.empty() ? "" : ": ", message));
      text += '\n';
    }
    if (count > kMostShown) {
      text += Text("{:<21}  ... and {} more, which --json lists\n", "", count - kMostShown);
    }
    if (count > 0) counts.push_back(Text("{} {}", count, Name(*kind)));
  }
  return counts.empty() ? "" : Text("{}\n{}\n", text, Join(counts, ", "));
}

}  // namespace lastbit
