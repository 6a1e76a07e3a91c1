#include "cli/console.h"

#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "support/text.h"

namespace lastbit {
namespace {

using namespace std::chrono_literals;

bool standard_output_reserved = false;

void Write(std::string_view text, std::FILE* stream) {
  std::fwrite(text.data(), 1, text.size(), stream);
  std::fflush(stream);
}

}  // namespace

void Print(std::string_view text) { Write(text, standard_output_reserved ? stderr : stdout); }

bool ReserveStandardOutput() { return !std::exchange(standard_output_reserved, true); }

void PrintError(std::string_view message) {
  Write(Text("lastbit: {}\n", Printable(message)), stderr);
}

ProgressBar::ProgressBar(int64_t items)
    : items_(items),
      on_terminal_(isatty(STDERR_FILENO) != 0),
      next_draw_(start_ + (on_terminal_ ? 250ms : 10s)) {}

Execution ProgressBar::For(int64_t item, int threads, const Gpu* gpu) {
  const auto show = [this, item](double share) {
    Show((static_cast<double>(item) + share) / static_cast<double>(items_));
  };
  show(0);
  return {threads, show, gpu};
}

void ProgressBar::CountFailure(const std::string& name) {
  if (failures_++ == 0) first_failure_ = name;
}

void ProgressBar::Show(double share) {
  if (Clock::now() < next_draw_) return;
  const std::string failed = failures_ > 0 ? Text(", {} failed", failures_) : "";
  if (!on_terminal_) {
    const auto taken = std::chrono::round<std::chrono::seconds>(Clock::now() - start_);
    next_draw_ = Clock::now() + std::min(taken, 60s);
    return PrintError(Text("{:.0f}% done after {} s{}{}", 100 * share, taken.count(), failed,
                           failures_ > 0 ? ": first " + first_failure_ : ""));
  }
  next_draw_ = Clock::now() + 100ms;
  constexpr int kWidth = 40;
  const std::string filled(static_cast<size_t>(std::clamp(share, 0.0, 1.0) * kWidth), '#');
  Write(Text("\r[{:<{}}] {:3.0f}%{}", filled, kWidth, 100 * share, failed), stderr);
  visible_ = true;
}

void ProgressBar::Clear() {
  if (visible_) Write("\r\033[K", stderr);
  visible_ = false;
}

}  // namespace lastbit
