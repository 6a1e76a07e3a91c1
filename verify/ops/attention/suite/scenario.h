// A scenario describes one generated attention call. Its dimensions are independent, so a family
// of trials fixes a few of them and the rest are drawn at random.
#pragma once

#include <string>
#include <vector>

#include "emulator/attention/rules.h"
#include "emulator/cache/kv_cache.h"
#include "emulator/case/case.h"
#include "support/random.h"
#include "verify/profile/supports.h"

namespace lastbit::suite {

enum class Scores {
  kRandom,  // From queries that are random in every dimension; `score_range` is their deviation.
  // Scores that every matrix unit adds exactly, even in 13 bits: sums of a few small whole numbers,
  // with the deviation `score_range`.
  kWhole,
  // Every second key is the top one. The weights of the others lie just either side of one number,
  // which differs by row, so in some rows too coarse a grid rounds them far apart.
  kStraddling,
  // The rest are written into a few rope dimensions, and span `score_range`.
  kUniform,
  kRising,
  kFalling,
  kTied,         // Three levels.
  kStrongFirst,  // One key, that far above all the others.
  kStrongMiddle,
  kStrongLast,
  kStrongDecoys,  // Only the keys that no row may see.
};

enum class Values {
  kWitness,     // Each key lights one channel, so that nothing cancels and no key can hide.
  kDense,       // Random, in blocks of unlike size.
  kLevel,       // Nearly one number a channel, which isolates errors that scale a whole row.
  kCancelling,  // The second half of the keys undoes the first.
};

enum class Sinks {
  kNone,
  kNearLse,
  // Infinite, far below and far above, among ones near the LSE. With separate caches, where
  // vLLM's kernels do not take +inf, it is only very far above.
  kExtreme,
  kInfinite,  // The same, with +inf in every op.
};

// What lies in the slots that no row refers to.
enum class Unused {
  kNan,    // And infinities, where the format has them.
  kDecoy,  // Finite keys that would take much of the weight.
};

// Where a top-k list has no key.
enum class Holes { kAtEnd, kAnywhere, kLeading, kPastLength, kPastCache };

// Which pages hold the keys. All but the first use page 0 and the last page too.
enum class PageOrder {
  kShuffledInside,
  kAscending,   // From page 0, as a fresh allocator deals them out.
  kDescending,  // Page 0 is the last request's last.
  kShuffled,    // Page 0 comes halfway.
};

enum class QueryLayout { kPacked, kPaddedHeads, kHeadMajor, kSliced };

// Where the rows of separate key and value caches lie.
enum class CacheLayout {
  kPacked,
  kHeadsFirst,
  kSharedRows,            // A key and its value take turns.
  kSharedRowsHeadsFirst,  // As in vLLM.
  kStacked,               // A page of keys and one of values take turns.
  kValuesHeadsFirst,      // And keys packed.
};

enum class Mask {
  kNone,
  kTree,       // Over a request's queries, which all see its earlier keys.
  kScattered,  // Single keys are hidden,
  kBlocks,     // or runs of 64,
  kPadded,     // or a request's first keys, from all of its queries.
};

enum class Bias { kNone, kShared, kByHead, kMasking };  // The last has -inf too.

// What the keys hold that no query of their request sees. Decoys lie only behind a window.
enum class Unseen { kKeys, kDecoys, kNan };

struct Rules {
  int64_t window_left = kNoWindow;
  int64_t window_right = kNoWindow;
  int64_t chunk = 0;
  bool top_left = false;
  Mask mask = Mask::kNone;
  double softcap = 0;
  double steepest_slope = 0;  // Of ALiBi; 0 for none.
  bool usual_slopes = false;  // Those of ALiBi's paper instead, which some kernels derive from H.
  Bias bias = Bias::kNone;
  Unseen unseen = Unseen::kKeys;
  int draw = 0;  // Another gives another mask, bias and slopes.

  bool operator==(const Rules&) const = default;
};

struct Types {
  Format query = kBf16;
  std::string cache = "bf16";  // The name of a format or of a packing.
};

struct Scenario {
  uint64_t seed = 0;
  bool expanded = false;  // The op `attention` rather than `mla_attention`.
  bool separate = false;  // The op `paged_attention`.
  Types types;
  int heads = 16;
  int kv_heads = 1;
  int value_width = 512;
  int key_width = 0;  // If not 0, a key shares nothing with its value.

  std::vector<int64_t> lengths;
  std::vector<int64_t> tokens;  // Repeats if shorter than `lengths`.
  bool causal = false;
  Rules rules;
  size_t kept_requests = 0;  // If not 0, later requests are generated and then left out.
  int64_t capacity = 0;      // If not 0, shapes are those of requests this long, whatever they are.

  Scores scores = Scores::kRandom;
  double score_range = 1;
  double score_offset = 0;
  bool offset_by_row = false;  // Each row has the offset, its opposite, or none.
  double sm_scale = 0.1;
  Values values = Values::kWitness;
  double magnitude = 1;  // Of the cached values.
  Sinks sinks = Sinks::kNone;
  bool separate_scales = false;  // An fp8 cache has one scale for each half.
  ScaleForm scale_form = ScaleForm::kTensor;
  double fp8_out_range = 0;    // If not 0, the output is fp8, with codes for values up to this.
  bool unused_scales = false;  // A 16-bit cache comes with a scale.

  int64_t page_size = 64;
  bool shared_pages = false;    // Even where memory would allow each request its own.
  bool repeated_pages = false;  // A request goes round the same two pages.
  PageOrder page_order = PageOrder::kShuffledInside;
  bool top_k = false;
  bool shuffled_lists = false;  // A top-k list's keys come in no order, as an indexer leaves them.
  int64_t extra_page_size = 0;  // If not 0, most of each top-k list lies in a second cache.
  Holes holes = Holes::kAtEnd;
  Unused unused = Unused::kNan;
  QueryLayout query_layout = QueryLayout::kPacked;
  CacheLayout cache_layout = CacheLayout::kPacked;
  bool interleaved_layers = false;
  int64_t page_boundary = 0;  // If not 0, the pages' true ids lie on both sides of this one,
  int64_t last_page_id = 0;   // unless this says where they end.

  int64_t Tokens(size_t request) const {
    return tokens.empty() ? 1 : tokens[request % tokens.size()];
  }
  int64_t Longest() const;
  CacheForm Form() const {
    return expanded ? CacheForm::kExpanded : separate ? CacheForm::kPaged : CacheForm::kLatent;
  }
  bool IsV4() const { return types.cache == Name(CachePacking::kDsV4); }
};

// The inputs of the call. They are the same on every machine.
Case BuildCase(const Scenario& scenario);

}  // namespace lastbit::suite
