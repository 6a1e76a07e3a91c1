#include "verify/engine/field.h"

#include <algorithm>

namespace lastbit {

FieldTable TensorFields(FieldRole role, const std::vector<std::string>& names) {
  FieldTable fields;
  for (const std::string& name : names) {
    fields.push_back(
        {name, role, name.ends_with("_scale") ? FieldKind::kReals : FieldKind::kTensor});
  }
  return fields;
}

Field SettingField(std::string name, Attribute neutral, std::vector<std::string> synonyms,
                   Passing passing) {
  using enum FieldKind;
  constexpr std::array kKinds = {kFlag, kInteger, kNumber, kWord};  // As in Attribute.
  const FieldKind kind = kKinds.at(neutral.index());
  return {std::move(name),    FieldRole::kOption, kind, passing, std::move(neutral), {},
          std::move(synonyms)};
}

FieldTable JoinFields(std::initializer_list<FieldTable> parts) {
  FieldTable fields;
  for (const FieldTable& part : parts) fields.insert(fields.end(), part.begin(), part.end());
  return fields;
}

void SetAxes(FieldTable& fields, const std::vector<std::string>& names,
             const std::vector<FieldAxes>& axes) {
  for (Field& field : fields) {
    if (std::ranges::count(names, field.name) > 0) field.axes = axes;
  }
}

FieldTable OriginFields() {
  FieldTable fields;
  for (const char* name : {"profile", "source", "device", "note", "format", "version"}) {
    fields.push_back({name, FieldRole::kRecord, FieldKind::kWord, Passing::kNever});
  }
  return fields;
}

const Field* FindField(const FieldTable& fields, std::string_view name) {
  const auto found = std::ranges::find(fields, name, &Field::name);
  return found == fields.end() ? nullptr : &*found;
}

std::vector<std::string> NamesWhere(const FieldTable& fields, bool (Field::*test)() const) {
  std::vector<std::string> names;
  for (const Field& field : fields) {
    if ((field.*test)()) names.push_back(field.name);
  }
  return names;
}

std::optional<Attribute> SettingOf(const Field& field, const Case& source) {
  if (!source.String(field.name)) return field.neutral;
  if (field.kind == FieldKind::kFlag) return source.Flag(field.name);
  if (field.kind == FieldKind::kNumber) return source.Number(field.name);
  if (field.kind == FieldKind::kInteger) return source.Integer(field.name, -1, INT32_MAX);
  return source.String(field.name);
}

bool UsesField(const Field& field, const Case& source) {
  if (field.IsTensor()) return source.Find(field.name) != nullptr;
  return SettingOf(field, source) != field.neutral;
}

}  // namespace lastbit
