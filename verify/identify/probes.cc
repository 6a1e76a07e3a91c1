#include "verify/identify/probes.h"

#include <numbers>

#include "verify/identify/probe_batch.h"

namespace lastbit {
namespace {

// A scale for which two neighbouring ways of multiplying it by log2(e) disagree.
double TellingScale(bool by_rounding_first, Random& random) {
  while (true) {
    const double scale = random.Uniform(0.06, 0.12);
    const auto rounded = static_cast<float>(scale);
    const auto in_fp64 = static_cast<float>(rounded * std::numbers::log2e);
    const float other = by_rounding_first ? static_cast<float>(scale * std::numbers::log2e)
                                          : rounded * std::numbers::log2e_v<float>;
    if (other != in_fp64) return scale;
  }
}

}  // namespace

std::vector<Probe> MakeProbes(const ProbeShape& shape, uint64_t seed) {
  if (shape.qk_width - shape.value_width < kSketchScoreElements) {
    Refuse("probes need keys at least {} elements wider than values, but the widths are {} and {}",
           kSketchScoreElements, shape.qk_width, shape.value_width);
  }
  using Designer = RequestDesigner;
  constexpr int64_t kStretch = 17;
  Random random(seed, "probes");
  const auto near = [&](int64_t length) { return length + random.Between(0, length / 8); };
  std::vector<Probe> probes;

  // Under load, a planner that balances processors leaves short requests whole. That shows the
  // main loop with no merge in the way.
  ProbeBatch loaded(shape, TellingScale(false, random), random);
  loaded.Add(&Designer::CancellingScores, {2, 3, 5});
  loaded.Add(&Designer::Ramps, {near(28), near(56), near(110), near(170), near(270), near(520)});
  loaded.Add(&Designer::Ramps, {12, near(290), near(540)}, kStretch);
  loaded.Add(&Designer::Offset, {2, near(40), near(140), near(300)});
  loaded.Add(&Designer::Offset, {3, 6, near(300)}, kStretch);
  loaded.Add(&Designer::Ties, {Designer::kMostTied, Designer::kMostTied});
  loaded.Add(&Designer::Ties, {Designer::kMostTied}, kStretch);
  loaded.Add(&Designer::Vernier, {4, 5, 6, 8, 12, 16, 20, 24, 32, 32, near(44), 64, near(70),
                                  near(90), near(130), near(160), near(200), near(300), near(520)});
  loaded.Add(&Designer::Vernier,
             {4, 6, 8, 16, 24, 32, near(70), near(140), near(140), near(300), near(300), near(540)},
             kStretch);
  loaded.Add(&Designer::RoundedVernier, {8, 16, 24, 32, 64, near(90), near(140), near(300)});
  loaded.Add(&Designer::RoundedVernier, {16, 32, near(140)}, kStretch);
  loaded.Add(&Designer::VernierOfParts, {near(280), near(280)}, kStretch, Focus::kSum);
  loaded.Add(&Designer::VernierOfParts, {near(100), near(100), near(530), near(530)}, 1,
             Focus::kSum);
  loaded.Add(&Designer::CancellingParts, {near(530), near(530)}, kStretch, Focus::kAccumulation);
  loaded.Add(&Designer::CancellingParts, {near(100), near(100), near(530), near(530)}, 1,
             Focus::kAccumulation);
  loaded.Add(&Designer::CancellingScores, {near(140)}, kStretch, Focus::kAny);
  loaded.Add(&Designer::CancellingScores, {near(140), near(400)}, 1, Focus::kAny);
  loaded.Add(&Designer::CancellingValues, {8, 16, 32, 64, 128, 288, 544});
  loaded.Add(&Designer::CancellingValues, {16, 32, 320}, kStretch);
  loaded.Add(&Designer::WeightTies, {15});
  loaded.Add(&Designer::WeightTies, {15}, kStretch);
  loaded.Add(&Designer::Underflow, {2, 9, 70, 290});
  loaded.Add(&Designer::Underflow, {4}, kStretch);
  loaded.Add(&Designer::Plain, {2, near(40), near(290), 512});
  loaded.AddRereading(near(4400));
  probes.push_back(loaded.Finish("probe-loaded"));

  // With little to do, it splits them.
  for (int call = 0; call < 2; ++call) {
    ProbeBatch idle(shape, TellingScale(true, random), random);
    idle.Add(&Designer::Ramps, {near(100 + 200 * call)});
    idle.Add(&Designer::Offset, {near(66 + 200 * call)});
    idle.Add(&Designer::CancellingParts, {near(130), near(260), near(520)});
    idle.Add(&Designer::VernierOfParts, {near(130), near(260), near(520)});
    idle.Add(&Designer::Ties, {near(180), near(540)});
    idle.Add(&Designer::Vernier, {near(140 + 200 * call)});
    idle.Add(&Designer::Underflow, {near(520)});
    probes.push_back(idle.Finish(Text("probe-idle-{}", call)));
  }

  ProbeBatch lengthy(shape, TellingScale(true, random), random);
  lengthy.Add(&Designer::CancellingParts, {near(1100), near(4200)});
  lengthy.Add(&Designer::VernierOfParts, {near(1100), near(2200), near(4200), near(8400)});
  lengthy.Add(&Designer::Vernier, {near(2200), near(4400)});
  lengthy.Add(&Designer::Ties, {near(1100)});
  lengthy.Add(&Designer::Offset, {near(4400)});
  if (!lengthy.IsEmpty()) probes.push_back(lengthy.Finish("probe-long"));

  // Some sinks take much of the weight, and others only enough to break a tie.
  std::vector<float> sinks(shape.heads);
  for (float& sink : sinks) {
    const double centre = random.Pick({2.0, 2.0, -14.0});
    sink = static_cast<float>(centre + random.Bell());
  }
  ProbeBatch sunk(shape, TellingScale(false, random), random, sinks);
  sunk.Add(&Designer::Ramps, {1, 7, near(30), near(150), near(520)}, 1, Focus::kSinks);
  sunk.Add(&Designer::Ties, {Designer::kMostTied, near(520)}, 1, Focus::kSinks);
  sunk.Add(&Designer::VernierOfParts, {near(100), near(520)}, 1, Focus::kSinks);
  probes.push_back(sunk.Finish("probe-sinks", true));

  // A sink is one more part to merge, and the only other part in a kernel that never splits.
  for (float& sink : sinks) sink = static_cast<float>(random.Uniform(-0.5, 0.5));
  ProbeBatch merged(shape, TellingScale(true, random), random, sinks);
  merged.Add(&Designer::SinkTies, {1, 1, 1, 1, 1, 1, 1, 1});
  merged.Add(&Designer::Vernier, {4, 8, 16, 32}, 1, Focus::kSinks);
  merged.Add(&Designer::VernierOfParts, {1024, 2048, 4096}, 1, Focus::kSinks);
  probes.push_back(merged.Finish("probe-sink-merge", true));

  ProbeBatch empty(shape, TellingScale(false, random), random);
  empty.Add(&Designer::Ramps, {0, 3}, 1, Focus::kEdges);
  probes.push_back(empty.Finish("probe-empty", true));
  return probes;
}

std::vector<Probe> MakeLseProbes(const ProbeShape& shape, uint64_t seed) {
  Random random(seed, "lse probes");
  std::vector<Probe> probes;
  for (const bool by_rounding_first : {false, true}) {
    ProbeBatch batch(shape, TellingScale(by_rounding_first, random), random);
    batch.Add(&RequestDesigner::Offset, {1, 2, 6});
    batch.Add(&RequestDesigner::Ramps, {1, 2, 3, 5, 8, 12, 16, 30}, 1, Focus::kDivision);
    probes.push_back(batch.Finish(Text("probe-lse-{}", probes.size()), true));
  }
  return probes;
}

}  // namespace lastbit
