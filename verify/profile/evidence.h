// How far a profile's recipe can be trusted, and for what.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "emulator/case/case.h"
#include "numerics/matrix_unit.h"

namespace lastbit {

enum class EvidenceLevel {
  kUnstated,   // The user's own recipe, which is taken at its word.
  kModelled,   // Not known to match the kernel's bits.
  kConfirmed,  // Matched a real kernel's outputs bit for bit.
};
constexpr auto NamesOf(EvidenceLevel) { return Names("unstated", "modelled", "confirmed"); }

struct Evidence {
  EvidenceLevel level = EvidenceLevel::kUnstated;
  std::string architecture;       // "sm_90", "gfx942"; empty for any.
  std::string library;            // With its version.
  std::vector<int> query_widths;  // Empty for any. Some libraries choose their tiles by width.
  int min_queries = 1;            // Of a request. Some have another kernel for fewer.
};

// Calls `visit(key, field)` for each key of a profile's [evidence] table.
template <class E, class Visit>
void ForEachEvidenceKey(E& evidence, Visit&& visit) {
  visit("level", evidence.level);
  visit("architecture", evidence.architecture);
  visit("library", evidence.library);
  visit("query_widths", evidence.query_widths);
  visit("min_queries", evidence.min_queries);
}

// The architecture of a device, from a name such as "NVIDIA H100 80GB HBM3" or "gfx942:xnack-".
// Empty if the name is not a known one.
std::string ArchitectureOf(std::string_view device);

// The matrix units that a device has, the commonest first. All of them, if it is not a known one.
std::vector<MatrixUnit> UnitsOf(std::string_view device);

// Why a difference between `source` and the recipe's replay says nothing about the kernel, if so.
std::optional<std::string> ReasonToDoubt(const Evidence& evidence, const Case& source);

}  // namespace lastbit
