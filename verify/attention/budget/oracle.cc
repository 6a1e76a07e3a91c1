#include "verify/attention/budget/oracle.h"

#include <cmath>

#include "numerics/convert.h"
#include "support/parallel.h"
#include "verify/attention/budget/oracle_kernels.h"

namespace lastbit {
namespace {

// Fills the row of `block` that begins at `start`.
void ReadRow(const RowSource& source, int64_t row, Dequantization form, const Format& rounded_to,
             size_t width, size_t start, OperandBlock& block) {
  const std::span<float> values(&block.magnitudes[start], width);
  const auto plain_bf16 = [](const RowPart& part) {
    return part.format == kBf16 && part.width % 16 == 0;
  };
  if (row != kNoKey && width % 16 == 0 &&
      std::all_of(source.parts.begin(), source.parts.end(), plain_bf16)) {
    size_t done = 0;
    for (const RowPart& part : source.parts) {
      const auto piece = values.subspan(done, std::min<size_t>(part.width, width - done));
      block.largest = std::max(
          block.largest, WidenBf16(part.rows.Row(row), piece, block.exact.data() + start + done));
      done += piece.size();
    }
    return;
  }
  const float* scales = nullptr;
  if (row == kNoKey) {
    std::fill(values.begin(), values.end(), 0.0F);
  } else if (form == Dequantization::kExact && source.IsScaled()) {
    source.ReadElements(row, values);
    source.ReadScales(row, {block.scales.data(), width});
    scales = block.scales.data();
  } else {
    source.ReadOperands(row, form, rounded_to, values);
  }
  block.largest = std::max(block.largest, Widen(values, scales, &block.exact[start]));
}

void Reserve(size_t rows, size_t width, OperandBlock& block) {
  if (block.exact.size() >= rows * width) return;
  block.exact.resize(rows * width);
  block.magnitudes.resize(rows * width);
  block.scales.resize(width);
}

}  // namespace

// Laid out [dimension][kTileRows].
struct TileOracle::Queries {
  Array<double> exact;
  Array<float> magnitudes;
  std::vector<size_t> flushable;  // Indices of the magnitudes below `flush_below`.
};

TileOracle::TileOracle(const AttentionProblem& problem, const RowTile& tile, Dequantization form,
                       double flush_below, int threads)
    : problem_(problem),
      tile_(tile),
      form_(form),
      flush_below_(flush_below),
      threads_(threads),
      scores_(tile.length * kTileRows),
      magnitudes_(scores_.size()),
      flushable_(flush_below > 0 ? scores_.size() : 0) {
  const Queries queries = ReadQueries();
  std::vector<float> largest(ChunkCount(tile));
  ForEachChunk(*this, [&](int64_t chunk, int64_t begin, int64_t end) {
    largest[chunk] = ScoreChunk(queries, begin, end);
  });
  largest_key_ = LargestMagnitude(largest);
  SumExponentials();
}

double TileOracle::Sink(int lane) const {
  return problem_.sinks.empty() ? -INFINITY : problem_.sinks[tile_.rows[lane] % problem_.heads];
}

TileOracle::Queries TileOracle::ReadQueries() {
  const size_t width = problem_.qk_width;
  Queries queries{Array<double>(width * kTileRows), Array<float>(width * kTileRows), {}};
  OperandBlock row;
  Reserve(1, width, row);
  for (int lane = 0; lane < tile_.size; ++lane) {
    row.largest = 0;
    ReadRow(problem_.queries, tile_.rows[lane], Dequantization::kExact, kFp32, width, 0, row);
    if (std::isinf(row.largest)) {
      RequireFiniteOperands(problem_, tile_, form_);
      continue;  // Not refused, so the row has no keys and its query does not matter.
    }
    largest_query_[lane] = row.largest;
    for (size_t i = 0; i < width; ++i) {
      queries.exact[i * kTileRows + lane] = row.exact[i];
      queries.magnitudes[i * kTileRows + lane] = row.magnitudes[i];
      nonzero_[lane] += row.exact[i] != 0 ? 1 : 0;
    }
  }
  ForEachBelow(queries.magnitudes, flush_below_, [&](size_t i) { queries.flushable.push_back(i); });
  return queries;
}

void TileOracle::ReadBlock(const RowSource& source, int width, int64_t first, int count,
                           OperandBlock& block) const {
  const size_t stride = PaddedWidth(width);
  Reserve(count, stride, block);
  for (int i = 0; i < count; ++i) {
    PrefetchAhead(problem_, tile_, source, first + i);
    ReadRow(source, KeyRow(problem_, tile_, first + i), form_, problem_.query_format, width,
            i * stride, block);
  }
  if (std::isinf(block.largest)) RequireFiniteOperands(problem_, tile_, form_);
}

void TileOracle::ReadValues(int64_t first, int count, OperandBlock& block) const {
  ReadBlock(problem_.values, problem_.value_width, first, count, block);
}

void TileOracle::ReadValues(int64_t first, int count, std::span<float> values) const {
  const size_t width = problem_.value_width;
  for (int i = 0; i < count; ++i) {
    const std::span<float> value =
        values.subspan(i * static_cast<size_t>(PaddedWidth(problem_.value_width)), width);
    PrefetchAhead(problem_, tile_, problem_.values, first + i);
    const int64_t row = KeyRow(problem_, tile_, first + i);
    if (row == kNoKey) {
      std::fill(value.begin(), value.end(), 0.0F);
    } else {
      problem_.values.ReadOperands(row, form_, problem_.query_format, value);
    }
  }
}

float TileOracle::ScoreChunk(const Queries& queries, int64_t begin, int64_t end) {
  const int width = problem_.qk_width;
  const double scale = problem_.sm_scale;
  const auto scale_magnitude = static_cast<float>(std::fabs(scale));
  // Few enough keys to stay in the first-level cache, while the next few are fetched.
  constexpr int64_t kStep = 8;
  OperandBlock keys;
  for (int64_t first = begin; first < end; first += kStep) {
    const auto count = static_cast<int>(std::min(kStep, end - first));
    ReadBlock(problem_.keys, width, first, count, keys);
    double* scores = &scores_[first * kTileRows];
    float* magnitudes = &magnitudes_[first * kTileRows];
    const LaneProduct shape{kTileRows, width, count, PaddedWidth(width), 1};
    MultiplyAdd(shape, queries.exact.data(), keys.exact.data(), scores);
    MultiplyAdd(shape, queries.magnitudes.data(), keys.magnitudes.data(), magnitudes);
    if (flush_below_ > 0) TallyFlushable(queries, keys, first, count);

    for (int64_t position = first; position < first + count; ++position) {
      const bool present = KeyRow(problem_, tile_, position) != kNoKey;
      for (int lane = 0; lane < kTileRows; ++lane, ++scores, ++magnitudes) {
        const bool seen = present && position < tile_.visible[lane];
        *scores = seen ? *scores * scale : -INFINITY;
        *magnitudes = seen ? *magnitudes * scale_magnitude : 0;
      }
    }
  }
  return keys.largest;
}

void TileOracle::TallyFlushable(const Queries& queries, const OperandBlock& keys, int64_t first,
                                int count) {
  const size_t width = PaddedWidth(problem_.qk_width);
  const auto scale = static_cast<float>(std::fabs(problem_.sm_scale));
  const auto tally = [&](size_t key, size_t query_index) {
    flushable_[(first + key) * kTileRows + query_index % kTileRows] +=
        scale * queries.magnitudes[query_index] *
        keys.magnitudes[key * width + query_index / kTileRows];
  };
  ForEachBelow(std::span(keys.magnitudes).first(count * width), flush_below_, [&](size_t i) {
    for (int lane = 0; lane < kTileRows; ++lane) tally(i / width, i % width * kTileRows + lane);
  });
  for (const size_t index : queries.flushable) {
    for (int key = 0; key < count; ++key) tally(key, index);
  }
}

void TileOracle::Exponentials(int64_t first, int count, double* values) const {
  const double* scores = &scores_[first * kTileRows];
  const PerLane<double> top = top_;
  Vectorized([=] {
    for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) values[i + lane] = scores[i + lane] - top[lane];
    }
  });
  ExpInPlace({values, static_cast<size_t>(count) * kTileRows});
}

void TileOracle::SumExponentials() {
  PerLane<double> top;
  top.fill(-std::numeric_limits<double>::max());
  for (size_t i = 0; i < scores_.size(); i += kTileRows) {
    for (int lane = 0; lane < kTileRows; ++lane) top[lane] = std::max(top[lane], scores_[i + lane]);
  }
  top_ = top;
  std::vector<PerLane<double>> chunk_sums(ChunkCount(tile_));
  ForEachChunk(*this, [&](int64_t chunk, int64_t begin, int64_t end) {
    PerLane<double> sums = {};
    ForEachBlock(begin, end, [&](int64_t first, int count) {
      double values[kBlockKeys * kTileRows];
      Exponentials(first, count, values);
      for (int i = 0; i < count * kTileRows; i += kTileRows) {
        for (int lane = 0; lane < kTileRows; ++lane) sums[lane] += values[i + lane];
      }
    });
    chunk_sums[chunk] = sums;
  });
  for (int lane = 0; lane < kTileRows; ++lane) {
    if (std::isinf(top_[lane])) Refuse("metadata 'sm_scale' is so large that a score overflows");
    double sum = 0;
    for (const PerLane<double>& sums : chunk_sums) sum += sums[lane];
    log_sum_[lane] = std::log(sum);
    inverse_sum_[lane] = sum > 0 ? 1 / sum : 0;
  }
}

void TileOracle::Weights(int64_t first, int count, double* weights) const {
  Exponentials(first, count, weights);
  const PerLane<double> factors = inverse_sum_;
  Vectorized([=] {
    for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
      for (int lane = 0; lane < kTileRows; ++lane) weights[i + lane] *= factors[lane];
    }
  });
}

void ForEachChunk(const TileOracle& oracle,
                  const std::function<void(int64_t, int64_t, int64_t)>& task) {
  ParallelFor(ChunkCount(oracle.Tile()), oracle.Threads(), [&](int64_t chunk) {
    task(chunk, chunk * kChunkKeys, std::min((chunk + 1) * kChunkKeys, oracle.Tile().length));
  });
}

void ForEachBelow(std::span<const float> magnitudes, double limit,
                  const std::function<void(size_t)>& visit) {
  if (limit == 0) return;
  const auto is_below = [bound = static_cast<float>(limit)](float x) {
    return static_cast<int>(x > 0) & static_cast<int>(x < bound);
  };
  // They are rare, so runs are screened by a loop that vectorises.
  constexpr size_t kRun = 128;
  for (size_t first = 0; first < magnitudes.size(); first += kRun) {
    const size_t end = std::min(first + kRun, magnitudes.size());
    int found = 0;
    for (size_t i = first; i < end; ++i) found |= is_below(magnitudes[i]);
    for (size_t i = first; found != 0 && i < end; ++i) {
      if (is_below(magnitudes[i]) != 0) visit(i);
    }
  }
}

}  // namespace lastbit
