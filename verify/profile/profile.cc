#include "verify/profile/profile.h"

#include <algorithm>
#include <iterator>

#include "support/files.h"
#include "verify/profile/built_in.h"
#include "verify/profile/toml_table.h"

namespace lastbit {
namespace {

constexpr int kVersion = 1;
constexpr int kLongestChain = 16;

Profile Parse(std::string_view text, const std::string& origin, int depth);

std::optional<Profile> FindBuiltIn(std::string_view name, int depth) {
  for (const BuiltInProfile& entry : BuiltInProfiles()) {
    if (entry.name != name) continue;
    Profile profile = Parse(entry.text, std::string(name), depth);
    profile.built_in = true;
    return profile;
  }
  return std::nullopt;
}

[[noreturn]] void RefuseUnknown(std::string_view what, std::string_view name) {
  std::vector<std::string> known;
  for (const BuiltInProfile& entry : BuiltInProfiles()) known.emplace_back(entry.name);
  throw InputError(UnknownName(what, name, known));
}

Profile Load(const std::string& name, const std::string& path, int depth) {
  if (std::optional<Profile> profile = FindBuiltIn(name, depth)) return *profile;
  const bool looks_like_path = name.find('/') != std::string::npos || name.ends_with(".toml");
  if (!looks_like_path && !Exists(path)) RefuseUnknown("profile", name);
  return Parse(ReadTextFile(path), path, depth);
}

void ReadRecipes(const TomlValue& table, Profile& profile) {
  profile.evidence = {};  // That of the profile it extends was for another recipe.
  TomlReader reader(table);
  ForEachField(profile.recipe ? *profile.recipe : profile.recipe.emplace(), reader);
  if (profile.fp8_cache_recipe) ForEachField(*profile.fp8_cache_recipe, TomlReader(table));
  if (const TomlValue* changes = reader.Find("fp8_cache")) {
    if (!profile.fp8_cache_recipe) profile.fp8_cache_recipe = profile.recipe;
    TomlReader of_changes(*changes);
    ForEachField(*profile.fp8_cache_recipe, of_changes);
    of_changes.Finish();
  }
  // What is set here holds for every shape, whatever the extended profile overrides.
  for (RecipeOverride& inherited : profile.overrides) {
    for (const TomlValue& member : table.members) std::erase(inherited.keys, member.key);
  }
  if (const TomlValue* list = reader.Find("override")) {
    std::ranges::move(ReadOverrides(*list), std::back_inserter(profile.overrides));
  }
  reader.Finish();
}

Profile Parse(std::string_view text, const std::string& origin, int depth) {
  if (depth > kLongestChain) Refuse("{}: 'extends' goes round in a circle", origin);
  const TomlValue document = ParseToml(text, origin);
  TomlReader top(document);
  int version = 0;
  top("version", version);
  if (version > kVersion) {
    Refuse("{} has version {}, but this lastbit reads version {} profiles", origin, version,
           kVersion);
  }
  std::string base;
  top("extends", base);
  Profile profile = base.empty() ? Profile() : Load(base, RelativeTo(origin, base), depth + 1);
  profile.name = origin;
  profile.built_in = false;
  top("description", profile.description);

  if (const TomlValue* table = top.Find("contract")) {
    TomlReader reader(*table);
    ForEachClause(profile.contract, reader);
    reader.Finish();
  }
  if (const TomlValue* table = top.Find("supports")) {
    TomlReader reader(*table);
    ForEachLimit(profile.supports, reader);
    reader.Finish();
  }
  if (const TomlValue* table = top.Find("recipe")) ReadRecipes(*table, profile);
  if (const TomlValue* table = top.Find("indexer")) {
    profile.evidence = {};
    TomlReader reader(*table);
    ForEachIndexerField(profile.indexer ? *profile.indexer : profile.indexer.emplace(), reader);
    reader.Finish();
  }
  if (const TomlValue* table = top.Find("evidence")) {
    TomlReader reader(*table);
    ForEachEvidenceKey(profile.evidence, reader);
    reader.Finish();
  }
  top.Finish();
  if (version != kVersion) Refuse("{} needs the line 'version = {}'", origin, kVersion);
  try {
    Validate(profile.contract);
    Normalize(profile.supports);
    if (profile.indexer) Validate(*profile.indexer);
    if (profile.recipe) Validate(*profile.recipe);
    if (profile.fp8_cache_recipe) Validate(*profile.fp8_cache_recipe);
    for (const RecipeOverride& change : profile.overrides) {
      Recipe changed = RequireRecipe(profile);
      change.ApplyTo(changed);
      Validate(changed);
    }
  } catch (const InputError& error) {
    Refuse("{}: {}", origin, error.what());
  }
  return profile;
}

}  // namespace

Profile ParseProfile(std::string_view text, const std::string& origin) {
  return Parse(text, origin, 0);
}

Profile LoadProfile(const std::string& name_or_path) { return Load(name_or_path, name_or_path, 0); }

Profile ProfileFor(const Case& source, const std::optional<Profile>& chosen) {
  if (chosen) return *chosen;
  // Never a path: a case file must not make lastbit read other files.
  const std::string name = source.String("profile").value_or("");
  const std::optional<Profile> named = FindBuiltIn(name.empty() ? "generic" : name, 0);
  if (!named) RefuseUnknown("profile in the case's metadata (choose one with --profile):", name);
  return *named;
}

const IndexerRecipe& RequireIndexerRecipe(const Profile& profile) {
  if (!profile.indexer) {
    Refuse("profile '{}' has no [indexer] recipe: choose one that has with --profile",
           profile.name);
  }
  return *profile.indexer;
}

const Recipe& RequireRecipe(const Profile& profile) {
  if (!profile.recipe) {
    Refuse(
        "profile '{}' has no recipe, so it cannot be replayed: choose one that has with "
        "--profile, or let `lastbit identify` work one out",
        profile.name);
  }
  return *profile.recipe;
}

Recipe RequireRecipe(const Profile& profile, const AttentionProblem& problem) {
  Recipe recipe = profile.fp8_cache_recipe && HasFp8Cache(problem) ? *profile.fp8_cache_recipe
                                                                   : RequireRecipe(profile);
  const CallShape shape = CallShapeOf(problem);
  for (const RecipeOverride& change : profile.overrides) {
    if (change.when.Holds(shape)) change.ApplyTo(recipe);
  }
  return recipe;
}

bool HasFp8Cache(const AttentionProblem& problem) {
  return problem.keys.parts.front().format.Bits() == 8;
}

}  // namespace lastbit
