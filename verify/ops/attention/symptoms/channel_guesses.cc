// Guesses in which only some channels of a row are wrong, or they are out of order.
#include <set>

#include "verify/ops/attention/symptoms/guesses.h"

namespace lastbit::symptoms {
namespace {

bool IsWrongChannel(const Row& row, size_t channel) {
  const double error = row.out[channel] - row.reference[channel];
  return error * error * row.precision[channel] * row.lit_columns > 25;
}

void GuessChannelRange(Guesses& guesses) {
  constexpr size_t kGranule = 8;
  const size_t width = guesses.Problem().value_width;
  std::set<size_t> wrong;
  for (const Row& row : guesses.Rows()) {
    for (size_t channel = 0; channel < width; ++channel) {
      if (IsWrongChannel(row, channel)) wrong.insert(channel);
    }
  }
  if (wrong.size() < kGranule) return;
  const size_t begin = *wrong.begin() / kGranule * kGranule;
  const size_t end = std::min((*wrong.rbegin() / kGranule + 1) * kGranule, width);
  // A key that lights a channel of its own is no fault of that channel.
  const auto has_many_keys = [&](const Row& row) {
    return row.lit_columns > 2 * row.seen || row.seen > 16;
  };
  if (2 * wrong.size() < end - begin || 8 * (end - begin) > 7 * width ||
      !std::ranges::any_of(guesses.Rows(), has_many_keys)) {
    return;
  }
  const auto with_range = [&](const Row& row, const OfPosition& value_of) {
    Numbers prediction = row.reference;
    for (size_t channel = begin; channel < end; ++channel) prediction[channel] = value_of(channel);
    return prediction;
  };
  const std::string range = Text("Channels {} to {} of the {} in a row", begin, end - 1, width);
  guesses.Try(
      Text("channels/zero from {}", begin), range + " are 0, and the rest are right",
      [&](const Row& row) { return with_range(row, [](int64_t /*channel*/) { return 0; }); });
  const auto others = [&](const Row& row) {
    return row.Misfit(with_range(row, [&](int64_t channel) { return row.out[channel]; }));
  };
  // Leaving channels out can only lower a misfit, so this must not push a true cause aside.
  if (const auto misfit = guesses.Test(others, 0.2); misfit && !guesses.Has(Insight::kCause)) {
    guesses.Add(std::max(*misfit, 0.5), "channels/range", Insight::kKind,
                range + " are wrong, and the rest are right");
  }
}

}  // namespace

void GuessChannels(Guesses& guesses) {
  const size_t width = guesses.Problem().value_width;
  if (std::ranges::any_of(guesses.Rows(), [&](const Row& row) { return row.out.size() != width; }))
    return;
  const auto try_order = [&](const std::string& form, const std::string& text,
                             const std::function<size_t(size_t)>& source_of) {
    guesses.Try("channels/" + form, text, [&](const Row& row) {
      Numbers moved(width);
      for (size_t channel = 0; channel < width; ++channel)
        moved[channel] = row.reference[source_of(channel) % width];
      return moved;
    });
  };
  for (size_t step = 1; step < width; step *= 2) {
    try_order(Text("swapped {}", step),
              Text("The output's channels are swapped in blocks of {}", step),
              [&](size_t channel) { return channel ^ step; });
    try_order(Text("repeated {}", step),
              Text("The output's channels from {} on repeat those before", step),
              [&](size_t channel) { return channel % step; });
  }
  GuessChannelRange(guesses);
}

}  // namespace lastbit::symptoms
