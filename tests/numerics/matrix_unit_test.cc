#include "numerics/matrix_unit.h"

#include <gtest/gtest.h>

#include <cmath>

#include "emulator/case/case_file.h"
#include "numerics/matrix_error.h"
#include "numerics/tile_product.h"
#include "support/random.h"
#include "tests/helpers/data.h"

namespace lastbit {
namespace {

const Format& InputFormat(const Case& vectors) {
  const std::string name = vectors.metadata.at("input_type");
  return name == "e4m3" ? kE4m3 : FormatNamed(name);
}

TEST(MatrixUnit, MatchesHopperHardware) {
  int files = 0;
  for (const std::string& path : test::Vectors("h100-")) {
    const Case vectors = LoadCase(path);
    if (vectors.Find("a") == nullptr) continue;
    ++files;
    const MatrixUnit unit = vectors.metadata.at("instruction").starts_with("wgmma")
                                ? MatrixUnit::kHopperWgmma
                                : MatrixUnit::kHopperMma;
    const auto read = [&](const char* name) { return ReadFloats(vectors.Require(name), name); };
    const std::vector<float> a = read("a"), b = read("b"), c = read("c"), d = read("d");
    const size_t depth = a.size() / c.size();
    int differing = 0;
    for (size_t i = 0; i < c.size(); ++i) {
      const float result = Dot(unit, InputFormat(vectors), std::span(a).subspan(i * depth, depth),
                               std::span(b).subspan(i * depth, depth), c[i]);
      differing += std::bit_cast<uint32_t>(result) != std::bit_cast<uint32_t>(d[i]);
    }
    EXPECT_EQ(differing, 0) << vectors.name;
  }
  EXPECT_GE(files, 7);
}

struct Pairing {
  MatrixUnit unit;
  Format operands;
};

constexpr Pairing kPairings[] = {
    {MatrixUnit::kHopperWgmma, kBf16}, {MatrixUnit::kHopperWgmma, kFp16},
    {MatrixUnit::kHopperWgmma, kE4m3}, {MatrixUnit::kHopperWgmma, kE5m2},
    {MatrixUnit::kHopperMma, kE4m3},   {MatrixUnit::kAmpere, kBf16},
    {MatrixUnit::kAda, kE4m3},         {MatrixUnit::kBlackwell, kE4m3},
    {MatrixUnit::kIeee, kBf16},        {MatrixUnit::kHopperMmaK8, kBf16},
    {MatrixUnit::kCdna2, kFp16},       {MatrixUnit::kCdna2, kBf16},
    {MatrixUnit::kCdna3, kBf16},       {MatrixUnit::kCdna3, kFp16},
    {MatrixUnit::kCdna3, kE4m3Fnuz},   {MatrixUnit::kCdna3, kE5m2Fnuz}};

// By turns: ordinary values, any code at all, the largest significand, and tiny sparse values.
std::vector<float> Operands(Random& random, const Format& format, int kind, size_t count) {
  std::vector<float> values(count);
  for (float& value : values) {
    double x = random.Bell();
    if (kind == 1) x = Decode(random.Bits() % (uint64_t{1} << format.Bits()), format);
    if (kind == 2) x = 2 - 2 * format.UnitRoundoff();
    if (kind == 3) x *= random.Chance(0.7) ? 0 : Pow2(format.MinExponent() / 2);
    value = RoundTo(x, format, Rounding::kNearestEven, Overflow::kNonFinite);
  }
  return values;
}

TEST(TileProduct, MatchesItsSlowTwinOnEveryTarget) {
  Random random(1);
  for (const auto& [unit, format] : kPairings) {
    for (int trial = 0; trial < 40; ++trial) {
      const auto depth = static_cast<int>(random.Pick({16, 32, 64, 70}));
      const auto columns = static_cast<int>(random.Between(1, 37));
      const auto left = Operands(random, format, trial % 4, size_t{kTileRows} * depth);
      const auto right = Operands(random, format, trial % 4, static_cast<size_t>(columns) * depth);
      const auto start = Operands(random, kFp32, trial % 4, size_t{kTileRows} * columns);
      const bool adjacent = random.Chance(0.5);
      const TileProduct product{
          unit,  format, left.data(), right.data(), adjacent ? depth : 1, adjacent ? 1 : columns,
          depth, columns};
      std::vector<float> slow = start;
      MultiplyTileSlowly(product, slow.data());
      test::ForEachSimdTarget([&] {
        std::vector<float> fast = start;
        MultiplyTile(product, fast.data());
        EXPECT_TRUE(std::equal(fast.begin(), fast.end(), slow.begin(), test::SameFloat))
            << Name(product.unit) << " " << product.operands.name << " trial " << trial;
      });
    }
  }
}

TEST(AccumulationError, BoundsEachModelAndIsNotFarAbove) {
  Random random(2);
  for (const auto& [unit, format] : kPairings) {
    const AccumulationError rule = AccumulationErrorOf(unit, format);
    double worst = 0;
    for (int trial = 0; trial < 2000; ++trial) {
      // One large product first, so that every later one is chopped against it.
      std::vector<float> a = Operands(random, format, 0, 64);
      std::vector<float> b = Operands(random, format, 0, 64);
      a[0] = b[0] = static_cast<float>(Pow2(static_cast<int>(random.Between(3, 8))));
      double exact = 0;
      for (size_t k = 0; k < a.size(); ++k) {
        a[k] = std::fabs(a[k]);
        b[k] = std::fabs(b[k]);
        exact += double{a[k]} * b[k];
      }
      const double allowed = (64 * rule.per_product + 64.0 / rule.block_length * rule.per_block);
      worst = std::max(worst, std::fabs(Dot(unit, format, a, b, 0) - exact) / (allowed * exact));
    }
    EXPECT_LE(worst, 1) << Name(unit) << " " << format.name;
    EXPECT_GE(worst, 0.05) << Name(unit) << " " << format.name;
  }
}

}  // namespace
}  // namespace lastbit
