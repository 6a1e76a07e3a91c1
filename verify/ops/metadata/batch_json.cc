#include "verify/ops/metadata/batch_json.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "emulator/case/json_check.h"
#include "emulator/case/limits.h"

namespace lastbit {
namespace {

using Json = nlohmann::json;

int64_t IntegerOf(const Json& value, std::string_view name) {
  if (value.is_boolean()) return value.get<bool>() ? 1 : 0;
  if (value.is_number_unsigned() && value.get<uint64_t>() > uint64_t{INT64_MAX}) {
    Refuse("'{}' holds {}, which is too large", name, value.get<uint64_t>());
  }
  const auto is_whole = [](double number) {
    return number == std::floor(number) && std::fabs(number) <= 0x1p53;
  };
  if (!value.is_number_integer() && !(value.is_number() && is_whole(value.get<double>()))) {
    constexpr size_t kLongestQuoted = 40;
    Refuse("'{}' must hold integers, but holds {}", name,
           value.dump(-1, ' ', true).substr(0, kLongestQuoted));
  }
  return value.get<int64_t>();
}

// Rows of real numbers. Axes of length 1 may lie between a row and its values.
Tensor RealsOf(const Json& rows, std::string_view name) {
  std::vector<float> values;
  int64_t width = 0;
  if (!rows.is_array()) Refuse("'{}' must be a list of equally long lists", name);
  for (const Json& outer : rows) {
    const Json* row = &outer;
    while (row->is_array() && row->size() == 1 && row->front().is_array()) row = &row->front();
    if (&outer == &rows.front()) width = std::ssize(*row);
    if (!row->is_array() || std::ssize(*row) != width) {
      Refuse("'{}' must be a list of equally long lists", name);
    }
    for (const Json& entry : *row) {
      if (!entry.is_number()) Refuse("'{}' must hold numbers", name);
      values.push_back(
          RoundTo(entry.get<double>(), kFp32, Rounding::kNearestEven, Overflow::kNonFinite));
    }
  }
  return TensorOfValues(kFp32, {std::ssize(rows), width}, values);
}

// A number, a list, or a list of rows. Short rows of a table are padded with -1.
Tensor TensorOf(const Json& value, std::string_view name) {
  std::vector<int64_t> values;
  if (!value.is_array()) return TensorOfIntegers({1}, std::array{IntegerOf(value, name)});
  const bool is_table = name == "block_table";
  if (!is_table && (value.empty() || !value.front().is_array())) {
    for (const Json& entry : value) values.push_back(IntegerOf(entry, name));
    return TensorOfIntegers({std::ssize(values)}, values);
  }
  size_t width = 0;
  for (const Json& row : value) width = std::max(width, row.size());
  constexpr int64_t kLargestTable = int64_t{1} << 27;
  RequireAtMost(kLargestTable, {std::ssize(value), static_cast<int64_t>(width)},
                Text("entries of '{}'", name));
  for (const Json& row : value) {
    if (!row.is_array() || (row.size() != width && !is_table)) {
      Refuse("'{}' must be a list of equally long lists", name);
    }
    for (const Json& entry : row) values.push_back(IntegerOf(entry, name));
    values.resize(values.size() + width - row.size(), -1);
  }
  return TensorOfIntegers({std::ssize(value), static_cast<int64_t>(width)}, values);
}

Json OrNull(std::optional<int64_t> value) { return value ? Json(*value) : Json(); }

}  // namespace

Case ParseBatch(std::string_view text) {
  CheckJson(text, "the batch");
  const Json document = Json::parse(text);
  if (!document.is_object()) Refuse("a batch must be a JSON object");
  std::vector<std::string> known = BatchTensorNames();
  known.insert(known.end(), FieldNames().begin(), FieldNames().end());
  const int64_t tensors = std::ssize(known);
  known.insert(known.end(), BatchSettingNames().begin(), BatchSettingNames().end());
  Case batch;
  for (const auto& [name, value] : document.items()) {
    const int64_t place = std::find(known.begin(), known.end(), name) - known.begin();
    if (place == std::ssize(known)) throw InputError(UnknownName("field", name, known));
    if (value.is_null()) continue;
    if (place < tensors) {
      batch.tensors[name] = HoldsReals(name) ? RealsOf(value, name) : TensorOf(value, name);
    } else {
      batch.metadata[name] = std::to_string(IntegerOf(value, name));
    }
  }
  return batch;
}

std::string MetadataJson(const MetadataReport& report, Verdict verdict, std::string_view message) {
  Json findings = Json::array();
  for (const MetadataFinding& finding : report.findings) {
    findings.push_back({{"field", finding.field},
                        {"request", finding.request == kNoRequest ? Json() : Json(finding.request)},
                        {"index", OrNull(finding.index)},
                        {"found", OrNull(finding.found)},
                        {"expected", OrNull(finding.expected)},
                        {"message", finding.Sentence()}});
  }
  const Json document = {{"schema", 1},
                         {"verdict", Name(verdict)},
                         {"message", message},
                         {"checked", report.checked},
                         {"findings", findings}};
  return document.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

std::string FieldsJson(const BatchFields& fields) {
  Json document = Json::object();
  for (const auto& [name, field] : fields) {
    Json& entry = document[name] = field.values;
    if (name.starts_with("num_") || name == "kv_indices_capacity" || name == "requires_padding") {
      entry = field.values[0];
    }
    if (field.rows == 0) continue;
    entry.clear();
    const int64_t width = std::ssize(field.values) / field.rows;
    for (int64_t row = 0; row < field.rows; ++row) {
      const auto first = field.values.begin() + row * width;
      entry.push_back(std::vector(first, first + width));
    }
  }
  return document.dump() + '\n';
}

}  // namespace lastbit
