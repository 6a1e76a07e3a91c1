#include "numerics/tile_product.h"

#include <bit>
#include <cstring>
#include <vector>

#include "numerics/wide_product.h"
#include "support/simd_targets.h"

#ifndef LASTBIT_TILE_PRODUCT_ONCE
#define LASTBIT_TILE_PRODUCT_ONCE
namespace lastbit {
namespace {

float SlowElement(const TileProduct& product, int column, int row, float sum) {
  thread_local std::vector<float> left;
  thread_local std::vector<float> right;
  left.resize(product.depth);
  right.resize(product.depth);
  for (ptrdiff_t k = 0; k < product.depth; ++k) {
    left[k] = product.left[k * kTileRows + row];
    right[k] = product.right[column * product.column_stride + k * product.depth_stride];
  }
  return Dot(product.unit, product.operands, left, right, sum);
}

// The products from `first` on, which are too few for a block.
TileProduct Remainder(TileProduct product, int first) {
  product.left += ptrdiff_t{first} * kTileRows;
  product.right += first * product.depth_stride;
  product.depth -= first;
  return product;
}

}  // namespace
}  // namespace lastbit
#endif

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "numerics/tile_product.cc"
#include <hwy/foreach_target.h>

#include "support/simd-inl.h"

HWY_BEFORE_NAMESPACE();
namespace lastbit::HWY_NAMESPACE {

using Floats = hn::CappedTag<float, kTileRows>;
using Ints = hn::RebindToSigned<Floats>;
using FloatVec = hn::Vec<Floats>;
using IntVec = hn::Vec<Ints>;
constexpr int kLanes = hn::MaxLanes(Floats());

// Stand-ins for exponents: a product with a zero ranks below every real one, and a product with
// NaN or infinity above, even when its other operand is zero.
constexpr int kZeroExponent = -2000;
constexpr int kSpecialExponent = 4000;

// With a block's exponent in this range, products that underflow fp32 would be chopped to zero
// anyway, and the result is neither subnormal nor infinite. Other blocks take the wide path.
constexpr int kLowestFastExponent = -100;
constexpr int kHighestFastExponent = 119;

template <class D>
HWY_INLINE auto StoredExponents(D d, const float* values, int min_exponent) {
  const hn::RebindToSigned<D> di;
  const auto bits = hn::BitCast(di, hn::Abs(hn::LoadU(d, values)));
  const auto exponent = hn::Sub(hn::ShiftRight<23>(bits), hn::Set(di, 127));
  const auto stored =
      hn::IfThenElse(hn::Eq(exponent, hn::Set(di, 128)), hn::Set(di, kSpecialExponent),
                     hn::Max(exponent, hn::Set(di, min_exponent)));
  return hn::IfThenElse(hn::Eq(bits, hn::Zero(di)), hn::Set(di, kZeroExponent), stored);
}

// Exponents are added and compared in 16-bit lanes, two values of k to a word.
void PairExponents(const float* even, const float* odd, size_t count, int min_exponent,
                   int32_t* pairs) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const hn::RebindToSigned<decltype(d)> di;
    const auto low = hn::And(StoredExponents(d, even + i, min_exponent), hn::Set(di, 0xFFFF));
    const auto high = hn::ShiftLeft<16>(StoredExponents(d, odd + i, min_exponent));
    hn::StoreU(hn::Or(low, high), di, pairs + i);
  });
}

// The same for values that are consecutive in k.
void PairAdjacentExponents(const float* values, size_t count, int min_exponent, int32_t* pairs) {
  ForLanes<float>(count, [&](auto d, size_t i) HWY_ATTR {
    const hn::Rebind<int16_t, decltype(d)> narrow;
    int16_t exponents[hn::MaxLanes(decltype(d)())];
    hn::StoreU(hn::DemoteTo(narrow, StoredExponents(d, values + i, min_exponent)), narrow,
               exponents);
    std::memcpy(reinterpret_cast<std::byte*>(pairs) + 2 * i, exponents, sizeof exponents);
  });
}

template <int kPairs>
HWY_INLINE IntVec TopExponent(const IntVec* left, const int32_t* right, ptrdiff_t stride) {
  const Ints di;
#if HWY_TARGET == HWY_SCALAR
  int top = 2 * kZeroExponent;
  for (int k = 0; k < kPairs; ++k) {
    const int32_t a = hn::GetLane(left[k]);
    const int32_t b = right[k * stride];
    top = std::max({top, static_cast<int16_t>(a) + static_cast<int16_t>(b), (a >> 16) + (b >> 16)});
  }
  return hn::Set(di, top);
#else
  const hn::Repartition<int16_t, Ints> halves;
  auto top = hn::Set(halves, 2 * kZeroExponent);
#pragma GCC unroll 16
  for (int k = 0; k < kPairs; ++k) {
    top = hn::Max(top, hn::Add(hn::BitCast(halves, left[k]),
                               hn::BitCast(halves, hn::Set(di, right[k * stride]))));
  }
  const IntVec words = hn::BitCast(di, top);
  return hn::ShiftRight<16>(
      hn::BitCast(di, hn::Max(top, hn::BitCast(halves, hn::ShiftLeft<16>(words)))));
#endif
}

HWY_INLINE FloatVec PowerOfTwo(IntVec exponent) {
  return hn::BitCast(Floats(), hn::ShiftLeft<23>(hn::Add(exponent, hn::Set(Ints(), 127))));
}

// The exponent pairs of one block of `right`, laid out like it.
struct RightExponents {
  const int32_t* pairs;
  ptrdiff_t column_stride;
  ptrdiff_t pair_stride;
};

// A block takes three steps, each over a run of columns. As one loop, their chain of dependent
// instructions would be too long for the processor to overlap two columns.
constexpr int kRunColumns = 32;

struct Run {
  int columns;
  float* sums;                                   // [column][kTileRows], at this vector's rows.
  alignas(64) int32_t top[kRunColumns][kLanes];  // The block's exponent.
  alignas(64) float to_quanta[kRunColumns][kLanes];
  alignas(64) int32_t quanta[kRunColumns][kLanes];
};

// The products add up to under 2^31 quanta, and c is under 2^26. So if their sum has wrapped round,
// its magnitude is above this.
constexpr int32_t kMostFastQuanta = INT32_MAX - (1 << 26);

// The range of the exponents and sums of some blocks.
class Extremes {
 public:
  HWY_INLINE Extremes()
      : highest_(hn::Zero(Ints())),
        lowest_(hn::Set(Unsigned(), UINT32_MAX)),
        largest_(hn::Zero(Unsigned())) {}
  HWY_INLINE void AddExponent(IntVec top) {
    highest_ = hn::Max(highest_, top);
    // As unsigned numbers, the stand-ins for zero then rank last.
    lowest_ = hn::Min(lowest_, hn::BitCast(Unsigned(), hn::Sub(top, hn::Set(Ints(), kOrigin))));
  }
  HWY_INLINE void AddQuanta(IntVec quanta) {
    largest_ = hn::Max(largest_, hn::BitCast(Unsigned(), hn::Abs(quanta)));
  }
  HWY_INLINE bool AreFast() const {
    const Unsigned du;
    return hn::AllFalse(Ints(), hn::Gt(highest_, hn::Set(Ints(), kHighestFastExponent))) &&
           hn::AllFalse(du, hn::Or(hn::Lt(lowest_, hn::Set(du, kLowestFastExponent - kOrigin)),
                                   hn::Gt(largest_, hn::Set(du, kMostFastQuanta))));
  }

 private:
  using Unsigned = hn::RebindToUnsigned<Floats>;
  static constexpr int kOrigin = kZeroExponent / 2;
  IntVec highest_;
  hn::Vec<Unsigned> lowest_;
  hn::Vec<Unsigned> largest_;
};

template <int kLength>
HWY_INLINE void FindExponents(const int32_t* left_pairs, const RightExponents right, int kept_bits,
                              Run& run, Extremes& extremes) {
  const Ints di;
  IntVec left[kLength / 2];
  for (int k = 0; k < kLength / 2; ++k) left[k] = hn::LoadU(di, left_pairs + k * kLanes);
  const float* sums = run.sums;
  for (ptrdiff_t column = 0, columns = run.columns; column < columns; ++column) {
    const IntVec c_bits = hn::BitCast(di, hn::Abs(hn::LoadU(Floats(), sums + column * kTileRows)));
    const IntVec c_exponent =
        hn::IfThenElse(hn::Eq(c_bits, hn::Zero(di)), hn::Set(di, kZeroExponent),
                       hn::Sub(hn::ShiftRight<23>(c_bits), hn::Set(di, 127)));
    const IntVec top = hn::Max(
        c_exponent, TopExponent<kLength / 2>(left, right.pairs + column * right.column_stride,
                                             right.pair_stride));
    extremes.AddExponent(top);
    hn::Store(top, di, run.top[column]);
    const IntVec clamped = hn::Max(top, hn::Set(di, kLowestFastExponent));
    hn::Store(PowerOfTwo(hn::Sub(hn::Set(di, kept_bits), clamped)), Floats(),
              run.to_quanta[column]);
  }
}

// The sum of the products must fit 31 bits: kLength * 4 * 2^kept_bits <= 2^31.
template <int kLength>
HWY_INLINE void SumTerms(const float* rows, const float* right, ptrdiff_t column_stride,
                         ptrdiff_t depth_stride, Run& run, Extremes& extremes) {
  const Floats d;
  FloatVec left[kLength];
#pragma GCC unroll 32
  for (ptrdiff_t k = 0; k < kLength; ++k) left[k] = hn::LoadU(d, rows + k * kTileRows);
  const float* sums = run.sums;
  for (int column = 0, columns = run.columns; column < columns; ++column) {
    const FloatVec to_quanta = hn::Load(d, run.to_quanta[column]);
    IntVec quanta = TruncateInRange(hn::Mul(hn::LoadU(d, sums), to_quanta));
#pragma GCC unroll 32
    for (int k = 0; k < kLength; ++k) {
      const FloatVec term = hn::Mul(left[k], hn::Set(d, right[k * depth_stride]));
      quanta = hn::Add(quanta, TruncateInRange(hn::Mul(term, to_quanta)));
    }
    extremes.AddQuanta(quanta);
    hn::Store(quanta, Ints(), run.quanta[column]);
    right += column_stride;
    sums += kTileRows;
  }
}

// Returns a bit for each column that is out of the fast range.
HWY_INLINE uint32_t SlowColumns(const Run& run) {
  uint32_t slow = 0;
  for (int column = 0; column < run.columns; ++column) {
    Extremes own;
    own.AddExponent(hn::Load(Ints(), run.top[column]));
    own.AddQuanta(hn::Load(Ints(), run.quanta[column]));
    slow |= static_cast<uint32_t>(!own.AreFast()) << column;
  }
  return slow;
}

// Leaves the `skipped` columns as they were.
HWY_INLINE void StoreSums(int result_bits, uint32_t skipped, const Run& run) {
  const Floats d;
  const Ints di;
  const FloatVec result_mask = hn::BitCast(d, hn::Set(di, -(1 << (23 - result_bits))));
  float* sums = run.sums;
  for (int column = 0, columns = run.columns; column < columns; ++column, sums += kTileRows) {
    if (HWY_UNLIKELY(skipped >> column & 1)) continue;
    const FloatVec sum = ConvertTowardZero(hn::Load(di, run.quanta[column]));
    // The reciprocal of a power of two.
    const IntVec quantum =
        hn::Sub(hn::Set(di, 254 << 23), hn::BitCast(di, hn::Load(d, run.to_quanta[column])));
    hn::StoreU(hn::Mul(hn::And(sum, result_mask), hn::BitCast(d, quantum)), d, sums);
  }
}

// One block of k, for one vector of rows and every column.
template <int kLength, bool kAdjacent>
HWY_NOINLINE void MultiplyBlock(const TileProduct& product, const BlockRule rule, int first,
                                int first_row, const RightExponents exponents, float* sums) {
  const Floats d;
  const float* rows = product.left + ptrdiff_t{first} * kTileRows + first_row;
  int32_t left_pairs[kLength / 2 * kLanes];
  for (ptrdiff_t k = 0; k < kLength; k += 2) {
    PairExponents(rows + k * kTileRows, rows + (k + 1) * kTileRows, kLanes,
                  product.operands.MinExponent(), left_pairs + k / 2 * kLanes);
  }
  const ptrdiff_t depth_stride = kAdjacent ? 1 : product.depth_stride;
  const ptrdiff_t column_stride = product.column_stride;
  Run run;
  for (ptrdiff_t column = 0; column < product.columns; column += kRunColumns) {
    const float* right = product.right + first * depth_stride + column * column_stride;
    run.columns = static_cast<int>(std::min<ptrdiff_t>(kRunColumns, product.columns - column));
    run.sums = sums + column * kTileRows + first_row;
    Extremes extremes;
    FindExponents<kLength>(left_pairs,
                           {exponents.pairs + column * exponents.column_stride,
                            exponents.column_stride, kAdjacent ? 1 : exponents.pair_stride},
                           rule.kept_bits, run, extremes);
    SumTerms<kLength>(rows, right, column_stride, depth_stride, run, extremes);
    uint32_t slow = extremes.AreFast() ? 0 : SlowColumns(run);
    StoreSums(rule.result_bits, slow, run);
    for (; slow != 0; slow &= slow - 1) {
      const ptrdiff_t i = std::countr_zero(slow);
      float redone[kTileRows] = {};
      hn::StoreU(hn::LoadU(d, run.sums + i * kTileRows), d, redone + first_row);
      MultiplyTileWidely({product.unit, product.operands, rows - first_row,
                          right + i * column_stride, column_stride, depth_stride, kLength, 1},
                         redone);
      hn::StoreU(hn::LoadU(d, redone + first_row), d, run.sums + i * kTileRows);
    }
  }
}

template <int kLength>
void MultiplyBlocks(const TileProduct& product, const BlockRule& rule, float* sums) {
  const int whole = product.depth / kLength * kLength;
  const int min_exponent = product.operands.MinExponent();
  const bool adjacent = product.depth_stride == 1;
  const ptrdiff_t columns = product.columns;
  thread_local Array<int32_t> pairs;
  pairs.resize(std::max<size_t>(pairs.size(), columns * whole / 2));
  for (ptrdiff_t column = 0; adjacent && column < columns; ++column) {
    PairAdjacentExponents(product.right + column * product.column_stride, whole, min_exponent,
                          pairs.data() + column * whole / 2);
  }
  for (int first = 0; first < whole; first += kLength) {
    for (ptrdiff_t k = 0; !adjacent && k < kLength; k += 2) {
      const float* even = product.right + (first + k) * product.depth_stride;
      PairExponents(even, even + product.depth_stride, columns, min_exponent,
                    pairs.data() + k / 2 * columns);
    }
    for (int row = 0; row < kTileRows; row += kLanes) {
      if (adjacent) {
        MultiplyBlock<kLength, true>(product, rule, first, row,
                                     {pairs.data() + first / 2, whole / 2, 1}, sums);
      } else {
        MultiplyBlock<kLength, false>(product, rule, first, row, {pairs.data(), 1, columns}, sums);
      }
    }
  }
  if (whole < product.depth) MultiplyTileWidely(Remainder(product, whole), sums);
}

// Several columns at once hide the latency of each one's chain.
template <int kColumns>
HWY_INLINE void FmaColumns(const TileProduct& product, ptrdiff_t first, float* sums) {
  const Floats d;
  const float* right = product.right + first * product.column_stride;
  for (int row = 0; row < kTileRows; row += kLanes) {
    float* own = sums + first * kTileRows + row;
    FloatVec sum[kColumns];
    for (ptrdiff_t i = 0; i < kColumns; ++i) sum[i] = hn::LoadU(d, own + i * kTileRows);
    for (ptrdiff_t k = 0; k < product.depth; ++k) {
      const FloatVec left = hn::LoadU(d, product.left + k * kTileRows + row);
#pragma GCC unroll 8
      for (ptrdiff_t i = 0; i < kColumns; ++i) {
        const float value = right[i * product.column_stride + k * product.depth_stride];
        sum[i] = Fma(d, left, hn::Set(d, value), sum[i]);
      }
    }
    for (ptrdiff_t i = 0; i < kColumns; ++i) hn::StoreU(sum[i], d, own + i * kTileRows);
  }
}

void MultiplyWithFma(const TileProduct& product, float* sums) {
  constexpr int kTogether = 8;
  int column = 0;
  for (; column + kTogether <= product.columns; column += kTogether) {
    FmaColumns<kTogether>(product, column, sums);
  }
  for (; column < product.columns; ++column) FmaColumns<1>(product, column, sums);
}

void Multiply(const TileProduct& product, float* sums) {
  if (product.unit == MatrixUnit::kIeee) return MultiplyWithFma(product, sums);
  const std::optional<BlockRule> rule = BlockRuleOf(product.unit, product.operands);
  if (!rule || rule->kept_bits > 25 ||
      (int64_t{rule->length} << (rule->kept_bits + 2)) > (int64_t{1} << 31)) {
    return MultiplyTileWidely(product, sums);
  }
  if (rule->length == 8) return MultiplyBlocks<8>(product, *rule, sums);
  if (rule->length == 16) return MultiplyBlocks<16>(product, *rule, sums);
  MultiplyBlocks<32>(product, *rule, sums);
}

void Scale(const float* factors, int count, float* values) {
  const Floats d;
  for (int row = 0; row < kTileRows; row += kLanes) {
    const FloatVec factor = hn::LoadU(d, factors + row);
    for (ptrdiff_t i = 0; i < count; ++i) {
      float* lanes = values + i * kTileRows + row;
      hn::StoreU(hn::Mul(hn::LoadU(d, lanes), factor), d, lanes);
    }
  }
}

}  // namespace lastbit::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace lastbit {

void MultiplyTile(const TileProduct& product, float* sums) {
  LASTBIT_DISPATCH(Multiply)(product, sums);
}

void MultiplyTileSlowly(const TileProduct& product, float* sums) {
  for (int column = 0; column < product.columns; ++column) {
    for (int row = 0; row < kTileRows; ++row, ++sums) {
      *sums = SlowElement(product, column, row, *sums);
    }
  }
}

void ScaleTile(const float* factors, int count, float* values) {
  LASTBIT_DISPATCH(Scale)(factors, count, values);
}

}  // namespace lastbit
#endif
