#include "tests/helpers/data.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <map>

#include "emulator/case/case_file.h"
#include "support/simd.h"

namespace lastbit::test {
namespace {

std::string InSource(std::string_view path) { return Text("{}/{}", LASTBIT_SOURCE, path); }

std::string InCollection(std::string_view folder) {
  const char* collection = std::getenv("LASTBIT_COLLECTION");
  return Text("{}/{}", collection == nullptr ? InSource("../shared") : collection, folder);
}

// Of files with one name, the last folder's is kept.
std::vector<std::string> Collect(const std::vector<std::string>& folders, std::string_view prefix) {
  std::map<std::string, std::string> by_stem;
  for (const std::string& folder : folders) {
    if (!IsFolder(folder)) {
      std::cout << folder << " is absent, so its files are not tested.\n";
      continue;
    }
    for (const std::string& path : ListFiles(folder, kCaseExtension)) {
      if (Stem(path).starts_with(prefix)) by_stem[Stem(path)] = path;
    }
  }
  std::vector<std::string> paths;
  paths.reserve(by_stem.size());
  for (const auto& [stem, path] : by_stem) paths.push_back(path);
  return paths;
}

}  // namespace

std::vector<std::string> Captures(std::string_view prefix) {
  return Collect(
      {InSource("examples/captures"), InSource("tests/data/captures"), InCollection("captures")},
      prefix);
}

std::vector<std::string> Vectors(std::string_view prefix) {
  return Collect({InSource("tests/data/vectors"), InCollection("vectors")}, prefix);
}

std::vector<std::string> VariantCaptures(std::string_view prefix) {
  return Collect({InSource("tests/data/variants"), InCollection("cases/variants")}, prefix);
}

std::vector<std::string> RecipeCaptures(std::string_view prefix) {
  return Collect(
      {InSource("tests/data/recipes"), InSource("tests/data/variants"),
       InSource("tests/data/field"), InCollection("cases/variants"), InCollection("cases/field")},
      prefix);
}

Case BundledCapture(std::string_view stem) {
  const std::string example = InSource(Text("examples/captures/{}{}", stem, kCaseExtension));
  if (Exists(example)) return LoadCase(example);
  return LoadCase(InSource(Text("tests/data/captures/{}{}", stem, kCaseExtension)));
}

void ForEachSimdTarget(const std::function<void()>& body) {
  const SimdTarget before = ActiveSimdTarget();
  for (const SimdTarget target : SupportedSimdTargets()) {
    SCOPED_TRACE(Name(target));
    SetSimdTarget(target);
    body();
  }
  SetSimdTarget(before);
}

bool SameFloat(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

std::string RefusalOf(const std::function<void()>& body) {
  try {
    body();
  } catch (const InputError& error) {
    return error.what();
  }
  return "";
}

int64_t Setting(const char* name, int64_t otherwise) {
  const char* text = std::getenv(name);
  return text != nullptr ? std::atoll(text) : otherwise;
}

}  // namespace lastbit::test
