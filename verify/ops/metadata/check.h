// Holds the fields that an engine derived from a batch to the batch itself.
#pragma once

#include <optional>

#include "emulator/metadata/batch.h"

namespace lastbit {

struct MetadataFinding {
  std::string field;
  int64_t request = kNoRequest;
  std::optional<int64_t> index;  // In the flattened field.
  std::optional<int64_t> found;
  std::optional<int64_t> expected;  // A right value, if one entry is wrong.
  std::string message;              // Follows the request's number.

  std::string Sentence() const;
};

struct MetadataReport {
  std::vector<MetadataFinding> findings;  // At most one for each field and request.
  std::vector<std::string> checked;       // The derived fields that the case has.
  BatchFields built;                      // Empty if the batch itself has findings.

  std::string Summary() const;
};

// What describes a batch, and every field that is derived from that.
const std::vector<std::string>& BatchTensorNames();
const std::vector<std::string>& BatchSettingNames();
const std::vector<std::string>& FieldNames();

// Whether a name came with version 2 of the case format.
bool IsLaterBatchName(std::string_view name);

// Whether a tensor holds real numbers: a RoPE table, or rows of one.
inline bool HoldsReals(std::string_view name) {
  return name.starts_with("cos") || name.starts_with("sin");
}

// Refuses a field that the batch does not determine.
MetadataReport CheckMetadata(const Case& source);

}  // namespace lastbit
