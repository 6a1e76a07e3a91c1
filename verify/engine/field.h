// A field is a tensor or a piece of metadata in a case. Each op lists its fields in one table.
// Resolvers give them their meaning; whatever only moves them about reads the table.
#pragma once

#include <span>
#include <string>
#include <variant>
#include <vector>

#include "emulator/case/case.h"

namespace lastbit {

using Attribute = std::variant<bool, int64_t, double, std::string>;

enum class FieldRole {
  kOperand,  // An input that cannot be overlooked: the resolver refuses a case that needs it.
  kOption,   // An input that may be left out, and that changes the result.
  kOutput,
  kRecord,   // How the recorded kernel ran. It changes no reference.
  kRefused,  // It would change the result, but the op does not compute it.
};

enum class FieldKind {
  kTensor,       // In a type of its own.
  kReals,        // A tensor of real numbers, even if they were written as integers.
  kPageIndices,  // A tensor of the cache's pages.
  kSlotIndices,  // A tensor of the cache's slots.
  // The rest are metadata.
  kFlag,
  kInteger,
  kNumber,
  kWord,
};

// How a live kernel gets a field.
enum class Passing {
  kPlain,     // As it is. A kernel that lacks it skips a case in which it is not neutral.
  kOptional,  // As it is, and a kernel can do without.
  kLaidOut,   // In whichever form the kernel asks for, by the op's calling convention.
  kNever,
};

enum class FieldAxis {
  kTokens,
  kRequests,
  kParts,  // Of a merge.
  kHeads,
  kKvHeads,
  kPages,
  kPageSlots,
  kSlots,      // Of the whole cache. There may be spare ones.
  kPositions,  // Among the keys of a token's request. It comes last, and kTokens first.
  kWidth,      // All that is left.
};
using FieldAxes = std::vector<FieldAxis>;

struct Field {
  std::string name;
  FieldRole role = FieldRole::kOperand;
  FieldKind kind = FieldKind::kTensor;
  Passing passing = Passing::kPlain;
  // The value that changes nothing. A kernel gets it for metadata that a case lacks.
  std::optional<Attribute> neutral = {};
  std::vector<FieldAxes> axes = {};        // The leading axes of each shape that it may have.
  std::vector<std::string> synonyms = {};  // Its names in other libraries.
  int version = 1;                         // Of the case format, when the op began to read it.

  bool IsTensor() const { return kind < FieldKind::kFlag; }
  bool IsOutput() const { return role == FieldRole::kOutput; }
  // A live kernel may ask for it.
  bool IsParameter() const { return passing != Passing::kNever && role != FieldRole::kRefused; }
  bool IsInputTensor() const { return IsParameter() && IsTensor() && !IsOutput(); }
  bool IsSetting() const { return IsParameter() && !IsTensor(); }
};

// Outputs stand in the order in which a Python function returns them.
using FieldTable = std::vector<Field>;

// Parts of a table.
FieldTable TensorFields(FieldRole role, const std::vector<std::string>& names);
Field SettingField(std::string name, Attribute neutral, std::vector<std::string> synonyms = {},
                   Passing passing = Passing::kPlain);
FieldTable JoinFields(std::initializer_list<FieldTable> parts);

// Gives each of the named fields these shapes.
void SetAxes(FieldTable& fields, const std::vector<std::string>& names,
             const std::vector<FieldAxes>& axes);

// The metadata that says where any case came from.
FieldTable OriginFields();

const Field* FindField(const FieldTable& fields, std::string_view name);
std::vector<std::string> NamesWhere(const FieldTable& fields, bool (Field::*test)() const);

// The case's value of a piece of metadata, or else the neutral one.
std::optional<Attribute> SettingOf(const Field& field, const Case& source);

// Whether the case has the tensor, or the metadata with a value that is not neutral.
bool UsesField(const Field& field, const Case& source);

}  // namespace lastbit
