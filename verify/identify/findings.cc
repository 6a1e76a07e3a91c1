#include "verify/identify/findings.h"

#include <algorithm>

#include "verify/profile/clauses.h"
#include "verify/profile/evidence.h"
#include "verify/profile/narrowest_contract.h"

namespace lastbit {
namespace {

std::vector<Clause> SettingsOf(const Recipe& recipe) {
  std::vector<Clause> settings;
  ForEachField(recipe, [&](const char* key, const auto& field) {
    settings.push_back({key, TomlOf(field)});
  });
  return settings;
}

bool IsUnsettled(const Identification& found, std::string_view key) {
  return std::ranges::count(found.unsettled, key) > 0;
}

// The generic contract, apart from what the recipe is known to do outside it.
std::string ContractText(const Identification& found, const Provenance& provenance) {
  const Conventions& conventions = provenance.conventions;
  Contract contract = GenericContractFor(found.recipe);
  if (found.fp8_cache_recipe) {
    Contract of_fp8 = GenericContractFor(*found.fp8_cache_recipe);
    if (of_fp8.weights == PromisedWeights::kE4m3 && contract.weights == PromisedWeights::kQuery) {
      of_fp8.weights = PromisedWeights::kCache;
    }
    contract = Loosened(contract, of_fp8);
  }
  for (const RecipeOverride& change : found.overrides) {
    Recipe changed = found.recipe;
    change.ApplyTo(changed);
    contract = Loosened(contract, GenericContractFor(changed));
  }
  if (IsUnsettled(found, "empty_output")) contract.empty_rows_nan = false;
  if (IsUnsettled(found, "empty_lse")) contract.empty_lse = Contract().empty_lse;
  contract.conventions.masks_invalid_indices = conventions.masks_invalid_indices;
  contract.conventions.alibi_origins = conventions.alibi_origins;
  contract = WithClauses(contract, provenance.clauses);
  std::string text = Text("lse_base = {}\nlse_sink = {}\n", TomlOf(conventions.lse_base),
                          TomlOf(conventions.lse_sink));
  for (const Clause& clause : Changes(Contract(), contract)) text += clause.Line() + '\n';
  return text;
}

std::string SupportsText(const Supports& supports) {
  std::string text;
  ForEachLimit(supports, [&]<typename T>(std::string_view key, const T& limit) {
    if constexpr (std::is_same_v<T, bool>) {
      if (!limit) text += Text("{} = false\n", key);
    } else if constexpr (std::is_same_v<T, std::vector<std::string>>) {
      if (!limit.empty()) text += Text("{} = [\"{}\"]\n", key, Join(limit, "\", \""));
    } else if (!limit.empty()) {
      text += Text("{} = {}\n", key, TomlOf(limit));
    }
  });
  return text.empty() ? "" : "\n[supports]\n" + text;
}

std::string MatchText(const Mismatch& mismatch) {
  if (mismatch.compared == 0) return "none: there are too few rows";
  // Rounded down, so that only a full match reads as 100%.
  const double percent = std::floor(mismatch.MatchRate() * 1e6) / 1e4;
  return Text("{:.4f}% match: {} of {} words differ", percent, mismatch.differing,
              mismatch.compared);
}

// Indented to stand beside a label.
std::string Wrapped(const std::vector<std::string>& items) {
  constexpr size_t kIndent = 14;
  constexpr size_t kWidth = 84;
  std::vector<std::string> lines(1);
  for (const std::string& item : items) {
    if (lines.back().size() + item.size() > kWidth) lines.emplace_back();
    lines.back() += (lines.back().empty() ? "" : ", ") + item;
  }
  return items.empty() ? "none" : Join(lines, ",\n" + std::string(kIndent, ' '));
}

std::string SomeIds(std::vector<std::string> ids) {
  constexpr size_t kMostShown = 6;
  if (ids.size() > kMostShown) {
    ids.resize(kMostShown);
    ids.emplace_back("...");
  }
  return Wrapped(ids);
}

std::string TallyText(const SuiteTally& suite) {
  return Text("{} passed at the tier exact, and {} failed", Count(suite.passed, "trial"),
              suite.Failures());
}

std::string SuiteText(const SuiteTally& suite) {
  std::string text = Text("  quick       {}\n", TallyText(suite));
  if (!suite.differing.empty()) text += Text("  differing   {}\n", SomeIds(suite.differing));
  if (!suite.wrong.empty()) text += Text("  wrong       {}\n", SomeIds(suite.wrong));
  if (suite.Failures() == 0) return text;
  for (const std::string& shapes : suite.holds_for) text += Text("  holds for   {}\n", shapes);
  return suite.holds_for.empty() ? text + "  holds for   no type or size in every trial\n" : text;
}

}  // namespace

std::string ProfileText(const Identification& found, const Provenance& provenance) {
  const std::string description =
      (found.IsExact() ? "Identified from " : "The closest recipe found for ") + provenance.origin;
  std::string text = Text("# Searched: {}\n# Held out: {}\n", MatchText(found.searched),
                          MatchText(found.held_out));
  if (const std::optional<SuiteTally>& suite = found.suite) {
    text += Text("# Quick suite: {}\n", TallyText(*suite));
    for (size_t i = 0; suite->Failures() > 0 && i < suite->holds_for.size(); ++i) {
      text += Text("# Holds for {}\n", suite->holds_for[i]);
    }
  }
  text += Text("version = 1\nextends = \"generic\"\ndescription = {}\n", TomlString(description));
  text += "\n[contract]\n" + ContractText(found, provenance) + SupportsText(provenance.supports);

  const EvidenceLevel level =
      found.IsExact() ? EvidenceLevel::kConfirmed : EvidenceLevel::kModelled;
  text +=
      Text("\n[evidence]\nlevel = {}\narchitecture = {}\nlibrary = {}\n", TomlString(Name(level)),
           TomlString(ArchitectureOf(provenance.device)), TomlString(provenance.library));
  std::vector<std::string> widths;
  for (const int width : found.query_widths) widths.push_back(Text("{}", width));
  text += Text("query_widths = [{}]\n", Join(widths, ", "));

  text += "\n[recipe]\n";
  const std::vector<Clause> settings = SettingsOf(found.recipe);
  for (const auto& [key, value] : settings) {
    text += Text("{} = {}{}\n", key, value, IsUnsettled(found, key) ? "  # unsettled" : "");
  }
  if (found.fp8_cache_recipe) {
    text += "\n[recipe.fp8_cache]\n";
    const std::vector<Clause> changed = SettingsOf(*found.fp8_cache_recipe);
    for (size_t i = 0; i < changed.size(); ++i) {
      if (changed[i].value == settings[i].value) continue;
      text += Text("{} = {}\n", changed[i].key, changed[i].value);
    }
  }
  for (const RecipeOverride& change : found.overrides) text += "\n" + OverrideText(change);
  return text;
}

std::string ReportText(const Identification& found) {
  const Recipe& recipe = found.recipe;
  std::string text = found.IsExact() ? "EXACT: the recipe reproduces every word\n\n"
                                     : "NO EXACT RECIPE was found; this is the closest\n\n";
  const bool unconfirmed = found.FitsEveryWord() && !found.IsExact();
  const bool untested = unconfirmed && !found.suite;
  if (untested) {
    text = "NOT CONFIRMED: the recipe fits, but no word was held out to test it\n\n";
  } else if (unconfirmed) {
    text = "NOT CONFIRMED: the recipe fits the probes, but not the whole quick suite\n\n";
  }
  text += Text("  recipe      {}, tiles of {}, {}, splits {}\n", Name(recipe.matrix_unit),
               recipe.tile, Name(recipe.traversal), Name(recipe.split_plan));
  if (!found.overrides.empty()) {
    text += Text("  overrides   {}, for other shapes\n", found.overrides.size());
  }
  text += Text("  searched    {}\n  held out    {}\n", MatchText(found.searched),
               MatchText(found.held_out));
  if (found.suite) text += SuiteText(*found.suite);
  text += Text("  unsettled   {}\n\n", Wrapped(found.unsettled));
  if (found.rejected_plan) {
    text += Text(
        "  The kernel seems to split the keys, but even '{}' does not fit, so no plan is\n"
        "  written.\n",
        Name(*found.rejected_plan));
  } else if (recipe.split_plan != SplitPlan::kNone && IsUnsettled(found, "split_plan")) {
    text += "  Several plans cut these requests alike. Other lengths may tell them apart.\n";
  }
  if (found.refitted) {
    text += "  The held-out rows disagreed, so the recipe was then fitted to them too.\n";
  }
  if (untested) return text + "  Many recipes fit so few words. Give cases with more rows.\n";
  if (unconfirmed) {
    return text +
           "  In a wrong trial the kernel itself fails: see `lastbit verify`. To confirm the "
           "recipe\n"
           "  for some shapes, name them with --dtypes, --heads, --head-dims or --page-sizes.\n";
  }
  if (found.IsExact()) {
    return text +
           "  Other values of an unsettled field fit too. Other inputs may tell them apart.\n";
  }
  return text +
         "  The kernel may compute in a way that no recipe describes, or be wrong: try `lastbit\n"
         "  verify`. Recorded splits, an LSE or a larger --effort help the search.\n";
}

}  // namespace lastbit
