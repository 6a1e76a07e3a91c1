// What the host and the judge's kernels tell each other. Tiles are judged a wave at a time, and
// every kernel's one argument is the Wave.
#pragma once

#include <array>
#include <cstdint>

#include "verify/ops/attention/budget/formulas/element_tests.h"
#include "verify/ops/attention/budget/formulas/key_trends.h"

namespace lastbit::cuda {

inline constexpr int kWarp = 32;
inline constexpr int kThreads = 128;  // In a block, unless one of the next says otherwise.
inline constexpr int kTileThreads = kTileRows * kWarp;
inline constexpr int kTrendThreads = 8 * kWarp;
inline constexpr int kWideThreads = 256;
inline constexpr int kValueThreads = 2 * kThreads;
inline constexpr int kRowThreads = kClassings * kWarp;

inline constexpr int kStepElements = 32;  // A warp multiplies this many elements of a key at once.
inline constexpr int kBlockChannels = 128;  // A block sums this many channels of the values.
inline constexpr int kSummaryRows = 256;
inline constexpr int kMostChannels = 2048;

// How the codes of a format become floats.
struct Codes {
  int bits = 0;
  int shift = 0;     // Moves a magnitude to where fp32 has its own,
  float factor = 1;  // and this corrects the bias.
  uint32_t magnitude_mask = 0;
  uint32_t max_code = 0;
  uint32_t infinity = 0;  // The magnitude, or 0 if there is none.
  uint32_t lone_nan = 0;  // The code for -0 where that is NaN; else one that does not occur.
  bool exponent_only = false;
};

// RowAddresses, in the GPU's memory.
struct StoredRows {
  struct Tensor {
    const uint8_t* base = nullptr;
    int64_t inner = 1;
    int64_t heads = 1;
    int64_t outer_bytes = 0;
    int64_t inner_bytes = 0;
    int64_t head_bytes = 0;
  };
  Tensor own;
  Tensor rest;
  int64_t own_rows = 0;
};

// A RowPart.
struct Part {
  const StoredRows* stored = nullptr;
  const StoredRows* stored_scales = nullptr;  // Null if it has one scale, or none.
  // Of keys and values: where the row and its scales start, for each position of the wave.
  const uint8_t** rows = nullptr;
  const uint8_t** scales = nullptr;
  Codes codes;
  Codes scale_codes;
  int width = 0;        // As far as it is read.
  int group_shift = 0;  // From an element to its scale.
  float scale = 1;
  bool scaled = false;
  bool aligned = false;  // Each run of 8 elements can be loaded at once.
};

struct Operand {
  std::array<Part, 2> parts;
  int count = 0;
  bool one_scale_a_row = false;
  // The dequantisation's r, to bf16 or else to fp16.
  bool rounds = false;
  bool rounds_scale = false;
  bool rounds_to_bf16 = false;
};

struct ListedRequest {
  int64_t first_page;  // In Call::page_starts.
  int64_t page_size;
  int64_t first_listed;
  int64_t first_split;  // In Call::split_starts.
  int64_t splits;
  int64_t first_row;
  int64_t rows;
};

template <typename T>
struct Table {
  const T* entries = nullptr;
  int heads = 1;
  int64_t width = 0;
};

// The problem and the kernel's results. What the case lacks is null.
struct Call {
  Operand queries;
  Operand keys;
  Operand values;
  Operand out;
  const float* lse = nullptr;
  const float* sinks = nullptr;
  const float* slopes = nullptr;
  const int64_t* alibi_zeros = nullptr;  // Of each token.
  Table<uint8_t> mask;
  Table<float> bias;
  const ListedRequest* requests = nullptr;
  const int64_t* page_starts = nullptr;
  const int64_t* split_starts = nullptr;
  const uint8_t* zeros = nullptr;  // Stands for the row and the scales of a missing key.
  int64_t request_count = 0;
  int64_t tokens = 0;
  int heads = 0;
  int kv_heads = 0;
  int width = 0;  // Of a value.
  // Each part of a key is padded to whole steps, and each of a value to whole kBlockChannels.
  int key_steps = 0;
  int padded_width = 0;
  bool ruled = false;  // The scores are capped or biased.
};

// A RowTile, and where its share of the wave's arrays starts.
struct WaveTile {
  std::array<uint32_t, kTileRows> rows;
  std::array<int, kTileRows> first;
  std::array<int, kTileRows> visible;
  int64_t first_pair;     // Arrays over pairs are laid out [tile][lane][padded position],
  int64_t first_element;  // those over elements [tile][lane][channel],
  int64_t first_partial;  // and a chunk's sums [tile][chunk][lane][padded channel].
  int first_position;
  int first_chunk;
  int chunks;
  int first_wanted;
  uint32_t wanted;  // A bit for each lane that is tested.
  int request;
  int kv_head;
  int size;
  int origin;
  int start;
  int length;
  int padded;  // To whole blocks of keys.
};

// A run of a tile's positions that lies in one split.
struct Chunk {
  int tile;
  int begin;
  int end;
  bool ends_split;
};

// Starts out as zeros.
struct TileState {
  // The bits of a magnitude, in which NaN ranks above infinity.
  uint32_t largest_key;
  uint32_t largest_value;
  uint32_t unusable;  // A query in use is not finite, or a score overflows.
  uint32_t noisy;
};

enum RowTest { kOutputTest, kLseTest, kSizeTest, kRowTests };

// What a row's scores come to. Exponentials are taken against `top`.
struct RowWeights {
  double top;
  double highest;   // The largest s + delta.
  double sum;       // Of the exponentials. The next four sum them times
  double gap;       // s - top,
  double itself;    // themselves,
  double tilt;      // the key's tilt,
  double position;  // and its position.
  double rises;     // As in RowOrder.
  double spread;    // As RowSums::weight_spread.
};

struct RowState {
  RowWeights weights;
  RowSums sums;
  RowFactors factors;
  KeyRules<1> rules;
  std::array<RowCheck, kRowTests> checks;
  double largest_query;
  double query_scale;     // That is left out of `unit_queries`.
  double largest_weight;  // It turns exponentials into weights.
  double largest_output;
  int nonzero;
  int used_runs;
  bool finite_query;
  bool excused;
};

// Of up to kSummaryRows rows.
struct Summary {
  struct Worst {
    RowCheck check;
    Terms terms;
    int64_t failed;
    int64_t row;
    bool empty_row;
  };
  std::array<Worst, kRowTests> tests;
  int weighted_rows;
  int nan_empty_rows;
};

// Of a row in a study: for the kernel, and for one that rounds as the contract says.
struct StudiedRow {
  std::array<double, 2> squared_error;
  std::array<double, 2> gain;
  bool counts;
};

// Its arrays are laid out [tile of the study][kTileRows], and then [channel] if they have one.
struct Study {
  double* reference = nullptr;
  std::array<uint32_t*, 2> ulps = {};  // The bits of floats; all ones where there is none.
  StudiedRow* rows = nullptr;
  float* quantiles = nullptr;  // The median and the 99th percentile of each.
  int64_t elements = 0;
};

// Those of Wave::chunk_sizes, and the reference's.
enum SumKind { kMagnitudes, kKeywise, kSquares, kTilts, kFlushable, kMeans };

struct Wave {
  Call call;
  Precision precision;
  float narrow_roundoff = 0;  // Its weight_roundoff and weight_truncation.
  float narrow_truncation = 0;
  OutputRules output_rules;
  BudgetMethod method = BudgetMethod::kWorstCase;
  bool keeps_partials = false;  // To find ties among them.
  bool tests_elements = false;
  bool tests_pools = false;
  bool rounds_weights = false;  // As the contract says, for a study.

  TileState* tile_states = nullptr;
  int64_t first_tile = 0;  // Of all that are judged.
  int tile_count = 0;
  int chunk_count = 0;
  int positions = 0;
  int chunk_length = 0;  // At most.
  int stretches = 1;

  // The wave's own arrays. Those that it has no use for are null.
  WaveTile* tiles = nullptr;
  Chunk* chunks = nullptr;
  int* tile_of_block = nullptr;
  RowState* row_states = nullptr;  // [tile][kTileRows]
  float* queries = nullptr;        // These two are in the order of the matrix unit's registers.
  float* query_scales = nullptr;
  float* unit_queries = nullptr;  // [tile][kTileRows][element], as a 13-bit unit sees them.

  // Over pairs.
  double* scores = nullptr;
  double* exponentials = nullptr;
  float* magnitudes = nullptr;
  float* flushable = nullptr;
  double* tilts = nullptr;  // These three are for ruled scores.
  float* cap_slopes = nullptr;
  ScoreError* score_errors = nullptr;
  float* chop_reaches = nullptr;
  KeyChops<1>* chops = nullptr;
  std::array<uint16_t*, kClassings - 1> classes = {};  // But for those by score.
  float* tied = nullptr;  // The exponential in fp32, and then the key's factor in Q, as TF32.
  KeyError* key_errors = nullptr;
  std::array<float*, 6> projected = {};  // Of each direction: g in each half, and the squares.

  // The sums of each chunk.
  double* chunk_means = nullptr;
  std::array<float*, 5> chunk_sizes = {};  // A, U, Q, the tilt, and the flushable part.
  KeySums* chunk_errors = nullptr;         // These two are laid out [chunk][kTileRows].
  double* chunk_weights = nullptr;

  // Over elements.
  double* means = nullptr;
  std::array<float*, 5> sizes = {};  // As a chunk has them.
  double* split_totals = nullptr;    // These two are for requests whose splits are known.
  double* split_spreads = nullptr;
  PartialSums<1>* stretch_sums = nullptr;
  ValueChain* chains = nullptr;
  double* allowances = nullptr;
  double* errors = nullptr;
  float* stored = nullptr;
  std::array<double*, kTrends> probes = {};
  std::array<float*, kTrends> directions = {};

  // Results.
  Summary* summaries = nullptr;
  RowTrendBudgets* trend_budgets = nullptr;  // Of the wave's wanted rows.
  float* row_ratios = nullptr;               // These three are over all rows of the call.
  JudgedRow* judged_rows = nullptr;
  TrendFits* row_fits = nullptr;
  TrendFits* pool_fits = nullptr;  // Of the requests, and then of the heads.
  Study study;
};

static_assert(sizeof(Wave) <= 4096, "a kernel's arguments may take no more");

}  // namespace lastbit::cuda
