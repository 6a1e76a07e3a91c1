#include "verify/ops/attention/budget/oracle.h"

#include <cmath>

#include "numerics/convert.h"
#include "support/parallel.h"

namespace lastbit {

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
      flushable_(flush_below > 0 ? scores_.size() : 0),
      parts_(problem.score.IsPlain() ? 0 : scores_.size()),
      tilts_(parts_.size()) {
  const Queries queries = ReadQueries();
  std::vector<float> largest(ChunkCount(tile));
  ForEachChunk(*this, [&](int64_t chunk, int64_t begin, int64_t end) {
    largest[chunk] = ScoreChunk(queries, begin, end);
    if (!parts_.empty() || problem.visibility.mask) ApplyRules(begin, end);
  });
  largest_key_ = LargestMagnitude(largest);
  SumExponentials();
  SumTilts();
}

double TileOracle::Sink(int lane) const {
  return problem_.sinks.empty() ? -INFINITY : problem_.sinks[tile_.rows[lane] % problem_.heads];
}

RowKeys TileOracle::KeysOf(int lane) const {
  const KeyRange span = tile_.SpanOf(lane);
  const std::vector<int64_t>& starts = problem_.requests[tile_.request].split_starts;
  return {span.begin, span.end, starts.data(), std::ssize(starts)};
}

TileOracle::Queries TileOracle::ReadQueries() {
  const size_t width = problem_.qk_width;
  Queries queries{Array<double>(width * kTileRows), Array<float>(width * kTileRows), {}};
  std::vector<float> row(width);
  std::vector<float> elements(width);
  std::vector<float> scales(width);
  for (int lane = 0; lane < tile_.size; ++lane) {
    problem_.queries.ReadOperands(tile_.rows[lane], Dequantization::kExact, kFp32, row);
    const float largest = LargestMagnitude(row);
    if (std::isinf(largest)) {
      RequireFiniteOperands(problem_, tile_, form_);
      continue;  // Not refused, so the row has no keys and its query does not matter.
    }
    largest_query_[lane] = largest;
    problem_.queries.ReadElements(tile_.rows[lane], elements);
    problem_.queries.ReadScales(tile_.rows[lane], scales);
    for (size_t i = 0; i < width; ++i) {
      const double exact = double{elements[i]} * scales[i];
      queries.exact[i * kTileRows + lane] = exact;
      queries.magnitudes[i * kTileRows + lane] = std::fabs(row[i]);
      nonzero_[lane] += exact != 0 ? 1 : 0;
    }
  }
  ForEachBelow(queries.magnitudes, flush_below_, [&](size_t i) { queries.flushable.push_back(i); });
  return queries;
}

float TileOracle::ScoreChunk(const Queries& queries, int64_t begin, int64_t end) {
  const double scale = problem_.score.scale;
  const auto scale_magnitude = static_cast<float>(std::fabs(scale));
  OperandReader keys(problem_, tile_, problem_.keys, problem_.qk_width, form_,
                     OperandReader::Cut::kFewKeys);
  ForEachBlock(begin, end, [&](int64_t first, int count) {
    double* scores = &scores_[first * kTileRows];
    float* magnitudes = &magnitudes_[first * kTileRows];
    std::fill_n(scores, count * kTileRows, 0.0);
    std::fill_n(magnitudes, count * kTileRows, 0.0F);
    keys.Read(first, count, [&](const Panel& panel, Decoding& next) {
      const size_t from = static_cast<size_t>(panel.offset) * kTileRows;
      const size_t to = static_cast<size_t>(panel.first_key) * kTileRows;
      const LaneProduct shape{kTileRows, panel.elements, panel.keys, panel.stride, 1};
      MultiplyAdd(shape, &queries.exact[from], panel.exact, scores + to, next);
      MultiplyAdd(shape, &queries.magnitudes[from], panel.values, magnitudes + to);
      if (flush_below_ > 0) TallyFlushable(queries, panel, first + panel.first_key);
    });
    Vectorized([&, from = tile_.first, visible = tile_.visible] {
      for (int64_t position = first; position < first + count; ++position) {
        const int64_t place = KeyRow(problem_, tile_, position) != kNoKey ? position : INT64_MAX;
#pragma omp simd
        for (int lane = 0; lane < kTileRows; ++lane) {
          const double score = scores[lane] * scale;
          const float magnitude = magnitudes[lane] * scale_magnitude;
          const int64_t limit = place < from[lane] ? 0 : visible[lane];
          scores[lane] = place < limit ? score : -INFINITY;
          magnitudes[lane] = place < limit ? magnitude : 0;
        }
        scores += kTileRows;
        magnitudes += kTileRows;
      }
    });
  });
  return keys.Largest();
}

// The holes of a mask, the cap and the biases.
void TileOracle::ApplyRules(int64_t begin, int64_t end) {
  PerLane<RowScores> rows;
  for (int lane = 0; lane < tile_.size; ++lane) rows[lane] = {problem_, tile_, lane};
  for (int64_t position = begin; position < end; ++position) {
    for (int lane = 0; lane < kTileRows; ++lane) {
      const size_t i = position * kTileRows + lane;
      if (!Sees(problem_, tile_, lane, position)) {
        scores_[i] = -INFINITY;
        magnitudes_[i] = 0;
      }
      if (parts_.empty()) continue;
      if (std::isfinite(scores_[i]))
        scores_[i] = rows[lane].Evaluate(scores_[i], position, parts_[i]);
      tilts_[i] = parts_[i].Tilt();
    }
  }
}

void TileOracle::TallyFlushable(const Queries& queries, const Panel& keys, int64_t first) {
  const auto scale = static_cast<float>(std::fabs(problem_.score.scale));
  const size_t stride = keys.stride;
  const size_t start = static_cast<size_t>(keys.offset) * kTileRows;
  // `index` counts the queries' elements from the panel's first.
  const auto tally = [&](size_t key, size_t index) {
    flushable_[(first + key) * kTileRows + index % kTileRows] +=
        scale * queries.magnitudes[start + index] * keys.values[key * stride + index / kTileRows];
  };
  ForEachBelow({keys.values, keys.keys * stride}, flush_below_, [&](size_t i) {
    for (int lane = 0; lane < kTileRows; ++lane) tally(i / stride, i % stride * kTileRows + lane);
  });
  for (const size_t index : queries.flushable) {
    if (index < start || index >= start + stride * kTileRows) continue;
    for (int key = 0; key < keys.keys; ++key) tally(key, index - start);
  }
}

void TileOracle::Exponentials(const double* scores, int count, double* values) const {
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
  top_ = LargestOverKeys(*this,
                         [](const KeyScores& key, int64_t, int lane) { return key.scores[lane]; });
  struct Moments {
    PerLane<double> sum = {};
    PerLane<double> gap = {};  // Weighted, from the top score.
    PerLane<double> squares = {};
  };
  std::vector<Moments> chunks(ChunkCount(tile_));
  ForEachChunk(*this, [&](int64_t chunk, int64_t begin, int64_t end) {
    ForEachBlock(begin, end, [&](int64_t first, int count) {
      double values[kBlockKeys * kTileRows];
      const double* scores = &scores_[first * kTileRows];
      Exponentials(scores, count, values);
      Vectorized([&, top = top_] {
        Moments own = chunks[chunk];
        for (int i = 0; i < count * kTileRows; i += kTileRows) {
#pragma omp simd
          for (int lane = 0; lane < kTileRows; ++lane) {
            const double value = values[i + lane];
            own.sum[lane] += value;
            own.gap[lane] += value * Larger(scores[i + lane] - top[lane], -DBL_MAX);
            own.squares[lane] += value * value;
          }
        }
        chunks[chunk] = own;
      });
    });
  });
  for (int lane = 0; lane < kTileRows; ++lane) {
    if (std::isinf(top_[lane])) Refuse("metadata 'sm_scale' is so large that a score overflows");
    double sum = 0;
    double gap = 0;
    double squares = 0;
    for (const Moments& own : chunks) {
      sum += own.sum[lane];
      gap += own.gap[lane];
      squares += own.squares[lane];
    }
    log_sum_[lane] = std::log(sum);
    if (sum == 0) continue;
    inverse_sum_[lane] = 1 / sum;
    mean_score_[lane] = top_[lane] + gap / sum;
    squared_weights_[lane] = squares / (sum * sum);
  }
}

void TileOracle::SumTilts() {
  if (tilts_.empty()) {
    mean_tilt_ = mean_score_;
    return;
  }
  ForEachBlock(0, tile_.length, [&](int64_t first, int count) {
    double weights[kBlockKeys * kTileRows];
    Weights(first, count, weights);
    const double* tilts = TiltsAt(first);
    for (int i = 0; i < count * kTileRows; ++i) mean_tilt_[i % kTileRows] += weights[i] * tilts[i];
  });
}

PerLane<double> TileOracle::WeightsOf(const PerLane<double>& scores) const {
  PerLane<double> weights;
  Exponentials(scores.data(), 1, weights.data());
  Normalize(1, weights.data());
  return weights;
}

void TileOracle::Weights(int64_t first, int count, double* weights) const {
  Exponentials(&scores_[first * kTileRows], count, weights);
  Normalize(count, weights);
}

void TileOracle::Normalize(int count, double* weights) const {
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
