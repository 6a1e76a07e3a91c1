#include "verify/api/rerun.h"

#include <cctype>

namespace lastbit {
namespace {

// As one word of a POSIX shell.
std::string Quoted(std::string_view word) {
  const auto plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("-_.+/:,=@").find(letter) != std::string_view::npos;
  };
  if (!word.empty() && std::all_of(word.begin(), word.end(), plain)) return std::string(word);
  std::string quoted = "'";
  for (const char letter : word) quoted += letter == '\'' ? "'\\''" : std::string(1, letter);
  return quoted + "'";
}

std::string Flag(std::string_view flag, std::string_view value) {
  return value.empty() ? "" : Text(" {} {}", flag, Quoted(value));
}

// Those that say how the kernel is called and judged.
std::string KernelFlags(const VerifyOptions& options) {
  const KernelOptions& flags = options.live.flags;
  return Flag("--profile", options.profile) +
         Flag("--tier", options.tier == VerifyOptions().tier ? "" : Name(options.tier)) +
         Flag("--judge", options.gpu == nullptr ? "" : Name(JudgeKind::kCuda)) +
         Flag("--lse-base", flags.lse_base ? Name(*flags.lse_base) : "") +
         Flag("--dtypes", flags.dtypes) + Flag("--device", flags.device) +
         Flag("--python", flags.python) +
         Flag("--timeout",
              flags.timeout == KernelOptions().timeout ? "" : Text("{}", flags.timeout));
}

std::string Start(const VerifyOptions& options) {
  return "lastbit verify" + Flag("--kernel", options.live.kernel);
}

}  // namespace

std::string ShellCommand(std::span<const std::string> words) {
  std::vector<std::string> quoted;
  for (const std::string& word : words) quoted.push_back(Quoted(word));
  return Join(quoted, " ");
}

std::string RerunFiles(const VerifyOptions& options, std::span<const std::string> files) {
  std::string command = Start(options);
  for (const std::string& file : files) {
    command += ' ' + Quoted(file.starts_with('-') ? "./" + file : file);
  }
  return command + KernelFlags(options);
}

std::string RerunTrial(const VerifyOptions& options, const std::string& id) {
  const LiveOptions& live = options.live;
  return Start(options) + Flag("--only", id) +
         Flag("--suite", live.suite == LiveOptions().suite ? "" : Name(live.suite)) +
         Flag("--seed", live.seed == LiveOptions().seed ? "" : std::to_string(live.seed)) +
         Flag("--heads", live.flags.heads) + Flag("--kv-heads", live.flags.kv_heads) +
         Flag("--head-dims", live.flags.head_dims) + Flag("--page-sizes", live.flags.page_sizes) +
         KernelFlags(options);
}

}  // namespace lastbit
