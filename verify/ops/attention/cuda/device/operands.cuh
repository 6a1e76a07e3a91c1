// Reads stored rows where they lie.
#pragma once

#include "verify/ops/attention/cuda/device/teams.cuh"

namespace lastbit::cuda {

inline uint32_t BitsOf(float value) { return std::bit_cast<uint32_t>(value); }
inline uint32_t SizeBits(float value) { return BitsOf(value) & 0x7FFFFFFF; }
inline float FloatOf(uint32_t bits) { return std::bit_cast<float>(bits); }

// These are for the matrix unit, which drops the low 13 bits. A magnitude is rounded up, so that a
// sum of their products can only grow.
inline float Tf32Above(float size) { return FloatOf(BitsOf(size) + 0x1FFF); }
inline float NearestTf32(float value) { return FloatOf(BitsOf(value) + 0x1000); }

// Of numbers that are not negative. Most divisors are powers of two.
inline int64_t Quotient(int64_t dividend, int64_t divisor) {
  const auto low = static_cast<uint32_t>(divisor);
  if (low == divisor && (low & (low - 1)) == 0) return dividend >> (31 - std::countl_zero(low));
  return dividend / divisor;
}

inline const uint8_t* RowAt(const StoredRows& stored, int64_t index) {
  const bool is_own = index < stored.own_rows;
  const StoredRows::Tensor& tensor = is_own ? stored.own : stored.rest;
  if (!is_own) index -= stored.own_rows;
  const int64_t slot = Quotient(index, tensor.heads);
  const int64_t outer = Quotient(slot, tensor.inner);
  return tensor.base + (index - slot * tensor.heads) * tensor.head_bytes +
         outer * tensor.outer_bytes + (slot - outer * tensor.inner) * tensor.inner_bytes;
}

// Needs no alignment.
inline uint32_t CodeAt(const uint8_t* row, int bits, int i) {
  const auto byte = [&](int at) -> uint32_t { return Load<uint8_t>(row + at); };
  if (bits == 16) return byte(2 * i) | byte(2 * i + 1) << 8;
  if (bits == 8) return byte(i);
  if (bits == 4) return byte(i / 2) >> (i % 2 * 4) & 0xF;
  return byte(4 * i) | byte(4 * i + 1) << 8 | byte(4 * i + 2) << 16 | byte(4 * i + 3) << 24;
}

inline float ValueOf(uint32_t code, const Codes& codes) {
  const uint32_t magnitude = code & codes.magnitude_mask;
  const uint32_t sign = code << (32 - codes.bits) & 0x80000000;
  const float finite = FloatOf(sign | magnitude << codes.shift) * codes.factor;
  const float special = FloatOf(sign | (magnitude == codes.infinity ? 0x7F800000 : 0x7FC00000));
  return magnitude > codes.max_code || code == codes.lone_nan ? special : finite;
}

// One row of one part.
struct Cursor {
  const uint8_t* row;
  const uint8_t* scales;
};

inline Cursor CursorOfRow(const Part& part, int64_t index) {
  return {RowAt(*part.stored, index),
          part.stored_scales != nullptr ? RowAt(*part.stored_scales, index) : nullptr};
}

inline Cursor CursorAt(const Part& part, int position) {
  return {part.rows[position], part.scales != nullptr ? part.scales[position] : nullptr};
}

inline float ScaleOf(const Part& part, const Cursor& cursor, int i) {
  if (cursor.scales == nullptr) return part.scale;
  const uint32_t code = CodeAt(cursor.scales, part.scale_codes.bits, i >> part.group_shift);
  if (!part.scale_codes.exponent_only) return ValueOf(code, part.scale_codes);
  return code == 0xFF ? NAN : FloatOf(Larger(code << 23, 1U << 22));
}

// A double holds the product exactly.
struct Scaled {
  float element = 0;
  float scale = 1;

  float Value() const { return element * scale; }
  double Exact() const { return double{element} * scale; }
};

inline Scaled Dequantized(const Operand& operand, const Part& part, const Scaled& stored) {
  if (!operand.rounds || !part.scaled) return stored;
  const bool bf16 = operand.rounds_to_bf16;
  const float scale = operand.rounds_scale ? RoundToHalf(stored.scale, bf16) : stored.scale;
  return {RoundToHalf(stored.element * scale, bf16), 1};
}

inline Scaled StoredAt(const Part& part, const Cursor& cursor, int i) {
  const uint32_t code = part.aligned && part.codes.bits == 16
                            ? Load<uint16_t>(cursor.row + 2 * i)
                            : CodeAt(cursor.row, part.codes.bits, i);
  return {ValueOf(code, part.codes), ScaleOf(part, cursor, i)};
}

// One row of the queries or the outputs.
class WholeRow {
 public:
  WholeRow(const Operand& operand, int64_t index)
      : operand_(operand),
        first_(CursorOfRow(operand.parts[0], index)),
        second_(operand.count > 1 ? CursorOfRow(operand.parts[1], index) : first_) {}

  // The warp's lanes share out the first part.
  void Prefetch() const {
    const Part& part = operand_.parts[0];
    for (int byte = 32 * Lane(); byte < part.width * part.codes.bits / 8; byte += 32 * kWarp)
      PrefetchNear(first_.row + byte);
  }

  Scaled operator[](int i) const {
    const int width = operand_.parts[0].width;
    return i < width ? StoredAt(operand_.parts[0], first_, i)
                     : StoredAt(operand_.parts[1], second_, i - width);
  }

 private:
  const Operand& operand_;
  Cursor first_;
  Cursor second_;
};

// One element of the key or the value at a position of the wave.
inline Scaled ElementAt(const Operand& operand, int position, int i, bool dequantizes) {
  const int width = operand.parts[0].width;
  const Part& part = operand.parts[i < width ? 0 : 1];
  const Scaled stored = StoredAt(part, CursorAt(part, position), i < width ? i : i - width);
  return dequantizes ? Dequantized(operand, part, stored) : stored;
}

// The first two are for aligned rows that have no scales.
enum class Reading { kBf16, kFp16, kAny };

// kCount consecutive elements, from a multiple of kCount on. Past the part's end they are zeros.
template <Reading kReading, int kCount>
class Run {
 public:
  Run() = default;
  Run(const Operand&, const Part& part, const Cursor& cursor, int offset)
      : words_(offset < part.width ? Load<Words>(cursor.row + 2 * offset) : Words{}) {}
  explicit Run(const uint8_t* copied) : words_(*reinterpret_cast<const Words*>(copied)) {}

  float Value(int i) const {
    const uint32_t word = words_.at[i / 2];
    if (kReading == Reading::kBf16) return FloatOf(i % 2 == 0 ? word << 16 : word & 0xFFFF0000);
    return FromFp16(static_cast<uint16_t>(i % 2 == 0 ? word : word >> 16));
  }
  double Exact(int i) const { return Value(i); }
  // TF32 holds every 16-bit number.
  float Size(int i) const {
    const bool low_bf16 = kReading == Reading::kBf16 && i % 2 == 0;
    return FloatOf(low_bf16 ? (TwoCodes(i) & 0x7FFF7FFF) << 16 : SizeBits(Value(i)));
  }
  float Nearest(int i) const { return Value(i); }
  uint32_t TwoCodes(int i) const { return words_.at[i / 2]; }

 private:
  using Words = Pack<uint32_t, kCount / 2>;
  Words words_;
};

template <int kCount>
class Run<Reading::kAny, kCount> {
 public:
  Run() = default;
  Run(const Operand& operand, const Part& part, const Cursor& cursor, int offset,
      bool dequantizes = true) {
    uint32_t codes[kCount] = {};
    if (part.aligned && offset + kCount <= part.width) {
      LoadCodes(part.codes.bits, cursor.row, offset, codes);
    } else {
      for (int i = Smaller(kCount, part.width - offset) - 1; i >= 0; --i) {
        LASTBIT_UNROLL
        for (int later = kCount - 1; later > 0; --later) codes[later] = codes[later - 1];
        codes[0] = CodeAt(cursor.row, part.codes.bits, offset + i);
      }
    }
    const float scale = offset < part.width ? ScaleOf(part, cursor, offset) : 1;
    scale_ = scale;
    LASTBIT_UNROLL
    for (int i = 0; i < kCount; ++i) elements_[i] = ValueOf(codes[i], part.codes);
    if (!dequantizes || !operand.rounds || !part.scaled) return;
    LASTBIT_UNROLL
    for (float& element : elements_) element = Dequantized(operand, part, {element, scale}).element;
    scale_ = 1;
  }

  Scaled operator[](int i) const { return {elements_[i], scale_}; }
  float Value(int i) const { return elements_[i] * scale_; }
  double Exact(int i) const { return double{elements_[i]} * scale_; }
  float Size(int i) const { return Tf32Above(FloatOf(SizeBits(Value(i)))); }
  float Nearest(int i) const { return NearestTf32(Value(i)); }

 private:
  template <typename Word, int kBits>
  static void LoadAs(const uint8_t* row, int offset, uint32_t (&codes)[kCount]) {
    constexpr int kInWord = 8 * sizeof(Word) / kBits;
    const auto words = Load<Pack<Word, kCount / kInWord>>(row + offset * kBits / 8);
    LASTBIT_UNROLL
    for (int i = 0; i < kCount; ++i) {
      codes[i] = words.at[i / kInWord] >> (i % kInWord * kBits) & 0xFFFFFFFF >> (32 - kBits);
    }
  }

  static void LoadCodes(int bits, const uint8_t* row, int offset, uint32_t (&codes)[kCount]) {
    if (bits == 8) return LoadAs<uint32_t, 8>(row, offset, codes);
    if (bits == 16) return LoadAs<uint32_t, 16>(row, offset, codes);
    if (bits == 4) return LoadAs<uint16_t, 4>(row, offset, codes);
    LoadAs<uint32_t, 32>(row, offset, codes);
  }

  float elements_[kCount];
  float scale_;
};

// The largest magnitude in a lane's runs. As integers, NaN ranks above infinity.
template <Reading kReading>
class LargestElement {
 public:
  template <int kCount>
  void Add(const Run<kReading, kCount>& run) {
    LASTBIT_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      if constexpr (kReading == Reading::kAny) {
        bits_ = Larger(Larger(SizeBits(run.Value(i)), SizeBits(run.Value(i + 1))), bits_);
      } else {
        bits_ = LargerHalves(run.TwoCodes(i) & 0x7FFF7FFF, bits_);
      }
    }
  }

  // The whole warp raises the bits of a float to its own largest.
  void Raise(uint32_t& largest) const {
    const uint32_t code = Larger(bits_ >> 16, bits_ & 0xFFFF);
    const uint32_t own = kReading == Reading::kAny ? bits_
                         : kReading == Reading::kBf16
                             ? code << 16
                             : SizeBits(FromFp16(static_cast<uint16_t>(code)));
    const uint32_t of_warp = WarpMax(own);
    if (Lane() == 0) AtomicMax(&largest, of_warp);
  }

 private:
  uint32_t bits_ = 0;
};

// Eight elements of a key or a value, wherever they start. Past its end they are zeros.
inline std::array<Scaled, 8> EightAt(const Operand& operand, int position, int first,
                                     bool dequantizes) {
  const int boundary = operand.parts[0].width;
  const int index = first >= boundary && operand.count > 1 ? 1 : 0;
  const int offset = first - index * boundary;
  std::array<Scaled, 8> eight;
  if (offset % 8 == 0 && (index + 1 == operand.count || first + 8 <= boundary)) {
    const Part& part = operand.parts[index];
    const Run<Reading::kAny, 8> run(operand, part, CursorAt(part, position), offset, dequantizes);
    LASTBIT_UNROLL
    for (int i = 0; i < 8; ++i) eight[i] = run[i];
    return eight;
  }
  for (int i = Smaller(8, boundary + operand.parts[1].width - first) - 1; i >= 0; --i) {
    LASTBIT_UNROLL
    for (int later = 7; later > 0; --later) eight[later] = eight[later - 1];
    eight[0] = ElementAt(operand, position, first + i, dequantizes);
  }
  return eight;
}

}  // namespace lastbit::cuda
