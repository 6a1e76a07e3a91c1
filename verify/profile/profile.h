// A profile describes one kernel: what it promises and, if known, how it computes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "emulator/attention/recipe.h"
#include "emulator/case/case.h"
#include "emulator/indexer/replay.h"
#include "verify/profile/contract.h"
#include "verify/profile/evidence.h"
#include "verify/profile/recipe_override.h"
#include "verify/profile/supports.h"

namespace lastbit {

struct Profile {
  std::string name = "generic";  // A built-in name, or the path that it was read from.
  bool built_in = false;
  std::string description;
  Contract contract;
  Supports supports;
  Evidence evidence;
  std::optional<Recipe> recipe;
  std::optional<IndexerRecipe> indexer;
  std::optional<Recipe> fp8_cache_recipe;  // If the kernel takes another path for an fp8 cache.
  std::vector<RecipeOverride> overrides;   // Of either, in order.
};

// `origin` names the text in messages, and is the file that an `extends` path is relative to.
Profile ParseProfile(std::string_view text, const std::string& origin);

// A built-in name wins over a file of the same name.
Profile LoadProfile(const std::string& name_or_path);

// `chosen` if there is one, else the built-in profile that the case names, else `generic`.
Profile ProfileFor(const Case& source, const std::optional<Profile>& chosen);

const IndexerRecipe& RequireIndexerRecipe(const Profile& profile);

const Recipe& RequireRecipe(const Profile& profile);

// The recipe that the kernel follows for this problem's cache and shape.
Recipe RequireRecipe(const Profile& profile, const AttentionProblem& problem);

bool HasFp8Cache(const AttentionProblem& problem);

}  // namespace lastbit
