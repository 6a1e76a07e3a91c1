#include "verify/ops/attention/faults/suspects.h"

#include <algorithm>
#include <map>
#include <utility>

#include "verify/ops/attention/faults/attention_faults.h"
#include "verify/ops/attention/faults/faulty_replay.h"
#include "verify/ops/attention/faults/fit.h"
#include "verify/ops/catalogue.h"

namespace lastbit {
namespace {

// Work is counted in keys replayed for one tile of rows, which take about a microsecond each in 16
// bits, and several in fp8.
constexpr int64_t kAllowance = 4'000'000;
constexpr int64_t kCostOfFp8 = 4;
// A long row could try only a few faults with all of that.
constexpr int64_t kAllowanceOfLongRows = 400'000;
constexpr int64_t kLongRow = 32'768;
constexpr int64_t kAllowanceOnceExplained = 400'000;
constexpr int64_t kKeysOfSample = 16'384;  // For the failing tiles, and again for the passing.
constexpr size_t kFailingTiles = 8;
constexpr size_t kPassingTiles = 16;

// Handicaps in units of Fit::Score: the more that was searched, the likelier a chance fit.
constexpr double kForVariant = 0.05;
constexpr double kForStructure = 0.2;
// A fault that needs both an invented structure and an unknown condition fits almost anything.
constexpr double kForStructureAndCondition = 10;
constexpr double kForPlaceInList = 0.001;

// A case that is explained on its own gets as many replays in fp8 as in 16 bits.
int64_t AllowanceFor(const AttentionProblem& problem, double effort, int64_t keys) {
  const bool is_long = keys > kLongRow;
  const bool is_costly = problem.query_format.Bits() == 8 && (is_long || effort < 1);
  const int64_t whole =
      (is_long ? kAllowanceOfLongRows : kAllowance) / (is_costly ? kCostOfFp8 : 1);
  return std::llround(effort * static_cast<double>(whole));
}

// The shortest tile first, since it rejects most faults, and then others from all over the case.
std::vector<RowTile> Spread(const std::vector<RowTile>& tiles, size_t most, bool at_least_one) {
  if (tiles.empty()) return {};
  std::vector<size_t> order = {
      static_cast<size_t>(std::ranges::min_element(tiles, {}, &RowTile::length) - tiles.begin())};
  for (size_t i = 0; i < most; ++i) order.push_back(i * (tiles.size() - 1) / (most - 1));
  std::vector<RowTile> chosen;
  int64_t keys = 0;
  for (auto index = order.begin(); index != order.end(); ++index) {
    const RowTile& tile = tiles[*index];
    const bool affordable = keys + tile.length <= kKeysOfSample || (at_least_one && chosen.empty());
    if (!affordable || std::find(order.begin(), index, *index) != index) continue;
    chosen.push_back(tile);
    keys += tile.length;
  }
  return chosen;
}

// Another kernel's tiles and splits.
struct Structure {
  Depends matters_to;
  Recipe recipe;
  std::string text;
};

std::vector<Structure> Structures(const CallContext& context) {
  const bool fixed =
      context.problem.num_kv_splits || !context.problem.requests.front().split_starts.empty();
  std::vector<Structure> structures;
  Recipe unsplit = context.recipe;
  if (!fixed) unsplit.split_plan = SplitPlan::kNone;
  for (const int tile : {64, 32, 128, 16, 256, 1 << 14}) {
    for (Recipe recipe : {unsplit, context.recipe}) {
      recipe.tile = tile;
      structures.push_back({Depends::kOnTile, recipe, Text("tiles of {} keys", tile)});
    }
  }
  if (fixed) return structures;
  structures.push_back({Depends::kOnSplits, unsplit, "no splits"});
  Recipe recipe = context.recipe;
  recipe.split_tail = 0;
  recipe.split_plan = SplitPlan::kChunks;
  for (const int length : {256, 128, 512, 64, 1024, 2048, 32, 4096}) {
    recipe.split_length = length;
    structures.push_back({Depends::kOnSplits, recipe, Text("splits of {} keys", length)});
  }
  recipe.split_plan = SplitPlan::kEven;
  for (const int granule : {1, 64, 32, 16, 128}) {
    for (const int count : {4, 2, 8, 3, 16, 5, 6, 7, 32}) {
      recipe.split_granule = granule;
      recipe.split_count = count;
      structures.push_back({Depends::kOnSplits, recipe, Text("{} splits", count)});
    }
  }
  // Tiles count from the start of a split, so a fault of the tiles depends on both.
  for (const int tile : {64, 32, 128, 1 << 14}) {
    recipe.tile = tile;
    for (const int granule : {1, std::min(tile, 128)}) {
      for (const int count : {4, 2, 8, 3}) {
        recipe.split_granule = granule;
        recipe.split_count = count;
        structures.push_back(
            {Depends::kOnTile, recipe, Text("{} splits and tiles of {} keys", count, tile)});
      }
    }
    for (const int length : {256, 512, 1024}) {
      Recipe chunked = recipe;
      chunked.split_plan = SplitPlan::kChunks;
      chunked.split_length = length;
      structures.push_back(
          {Depends::kOnTile, chunked, Text("splits of {} keys and tiles of {}", length, tile)});
    }
  }
  return structures;
}

class Search {
 public:
  Search(CallContext& context, const Failure& failure, std::span<const float> row_ratios,
         const Contract& contract, int threads)
      : context_(context), threads_(threads), measured_(failure.measured), faults_(failure.likely) {
    for (const Fault& fault : AttentionFaultModel().List()) {
      if (!failure.hurried && std::ranges::count(faults_, &fault) == 0) faults_.push_back(&fault);
    }
    std::vector<RowTile> failing;
    std::vector<RowTile> passing;
    for (const RowTile& tile : RowTiles(context.problem)) {
      const bool fails = std::any_of(tile.rows.begin(), tile.rows.begin() + tile.size,
                                     [&](int64_t row) { return row_ratios[row] > 1; });
      (fails ? failing : passing).push_back(tile);
    }
    failing_tiles_ = failing.size();
    const StoredOutputs stored = ResolveOutputs(context.source, context.problem);
    for (const std::vector<RowTile>& tiles :
         {Spread(failing, kFailingTiles, true), Spread(passing, kPassingTiles, false)}) {
      for (const RowTile& tile : tiles)
        sample_.emplace_back(context, stored, contract, tile, row_ratios);
    }
    correct_.resize(sample_.size());
    memo_.keys_left = AllowanceFor(context.problem, failure.effort, sample_.front().tile.length);
  }

  // With the context's own recipe, or with another structure for the faults that it matters to.
  void TryAll(const Structure* structure = nullptr) {
    bool follows = structure == nullptr;
    for (const Fault* fault : faults_) {
      if (structure != nullptr && MechanismOf(*fault).depends != structure->matters_to) continue;
      if (!std::exchange(follows, true)) {
        context_.Follow(structure->recipe);
        correct_.assign(sample_.size(), std::nullopt);
      }
      Try(*fault, structure);
    }
  }

  bool IsExplained() const { return explained_; }
  bool WasCutShort() const { return cut_short_; }

  std::vector<Suspect> Ranking() const {
    std::vector<std::pair<double, Suspect>> ranked;
    for (const auto& [fault, scored] : best_) ranked.push_back(scored);
    std::ranges::stable_sort(ranked, {}, &std::pair<double, Suspect>::first);
    std::vector<Suspect> suspects;
    for (const auto& [score, suspect] : ranked) suspects.push_back(suspect);
    return suspects;
  }

 private:
  void Try(const Fault& fault, const Structure* structure) {
    const std::vector<PlantedFault> variants = VariantsOf(fault);
    for (const PlantedFault& planted : variants) {
      const std::optional<Fit> fit = FitOf(planted);
      const std::optional<double> score = fit ? fit->Score() : std::nullopt;
      if (!fit || !score || (measured_ && !fit->IsClose())) continue;
      // Of the many structures, one will match an error the size of the noise by chance.
      if (structure != nullptr && fit->IsWithinNoise()) continue;
      // And one will leave any single tile unwritten.
      if (structure != nullptr && fit->HasOnlyZeros() && failing_tiles_ < 2) continue;
      const double for_structure =
          fit->IsContradicted() ? kForStructureAndCondition : kForStructure;
      const auto place = static_cast<double>(std::ranges::find(faults_, &fault) - faults_.begin());
      const double total = *score + kForPlaceInList * place +
                           (&planted != variants.data() ? kForVariant : 0) +
                           (structure != nullptr ? for_structure : 0);
      if (best_.contains(&fault) && best_.at(&fault).first <= total) continue;
      const std::string with = structure != nullptr ? Text("with {} ", structure->text) : "";
      best_[&fault] = {total, {planted, with + fit->Evidence(), !fit->IsConvincing()}};
      if (fit->IsComplete()) explained_ = true;
      if (explained_) memo_.keys_left = std::min(memo_.keys_left, kAllowanceOnceExplained);
    }
  }

  // Nothing if a tile rules the fault out, or the allowance is spent.
  std::optional<Fit> FitOf(const PlantedFault& planted) {
    const FaultHooks hooks = Plant(context_, planted);
    Fit fit;
    for (size_t i = 0; i < sample_.size(); ++i) {
      const RowTile& tile = sample_[i].tile;
      if (!correct_[i])
        correct_[i] = ReplayFaultyTile(context_, Plant(context_, {}), tile, memo_, threads_);
      const std::optional<AttentionOutputs>& correct = correct_[i];
      const std::optional<AttentionOutputs> faulty =
          correct ? ReplayFaultyTile(context_, hooks, tile, memo_, threads_) : std::nullopt;
      if (!correct || !faulty) {
        cut_short_ = true;
        return std::nullopt;
      }
      fit.Add(sample_[i], *faulty, *correct);
      if (fit.IsRefuted()) return std::nullopt;
    }
    return fit;
  }

  CallContext& context_;
  int threads_;
  bool measured_;
  std::vector<const Fault*> faults_;  // To be tried, likeliest first.
  std::vector<ObservedTile> sample_;  // The failing tiles come first.
  std::vector<std::optional<AttentionOutputs>> correct_;
  SplitMemo memo_;
  std::map<const Fault*, std::pair<double, Suspect>> best_;
  size_t failing_tiles_ = 0;
  bool explained_ = false;
  bool cut_short_ = false;
};

// Faults that no row shows: those that cause the same breach, or break the same agreement.
void AddBySymptom(const CallContext& context, const Failure& failure,
                  std::vector<Suspect>& suspects) {
  for (const Fault& fault : AttentionFaultModel().List()) {
    const auto is_same = [&](const Suspect& suspect) { return suspect.planted.fault == &fault; };
    if (std::ranges::any_of(suspects, is_same)) continue;
    const PlantedFault planted = VariantsOf(fault).front();
    const bool disagrees =
        failure.broken != Agreement::kNone && failure.broken == MechanismOf(fault).breaks;
    if (disagrees ||
        (!failure.breaches.empty() && Plant(context, planted).breaches == failure.breaches)) {
      suspects.push_back({planted, "has the same symptom", true});
    }
  }
}

}  // namespace

void FindSuspects(CallContext& context, const Failure& failure, std::span<const float> row_ratios,
                  const Contract& contract, int threads, CatalogueMatches& matches) {
  if (failure.hurried && failure.likely.empty()) {
    matches.exhaustive = matches.replayed = false;
  } else if (std::ranges::any_of(row_ratios, [](float ratio) { return ratio > 1; })) {
    Search search(context, failure, row_ratios, contract, threads);
    search.TryAll();
    matches.replayed = !search.WasCutShort();
    for (const Structure& structure : Structures(context)) {
      if (!search.IsExplained() && !search.WasCutShort()) search.TryAll(&structure);
    }
    matches.suspects = search.Ranking();
    matches.exhaustive = !failure.hurried && !search.WasCutShort();
  }
  AddBySymptom(context, failure, matches.suspects);
}

}  // namespace lastbit
