#include "verify/engine/field_check.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>

namespace lastbit {
namespace {

// What lastbit itself writes into the cases of any op.
constexpr auto kBookkeeping = Names("op", "processor_count", "sequence", "sequence_index",
                                    "sequence_mode", "sequence_agreement");

// In lower case, without the characters of `dropped`.
std::string Folded(std::string_view text, std::string_view dropped) {
  std::string folded;
  for (const unsigned char letter : text) {
    if (dropped.find(static_cast<char>(letter)) != std::string_view::npos) continue;
    folded += static_cast<char>(std::tolower(letter));
  }
  return folded;
}

// Short names, and names that differ in their first letter, are usually other words: "task" is not
// "mask", and "mscale" is not "sm_scale".
bool IsNearMiss(std::string_view given, std::string_view known) {
  const size_t allowed = known.size() < 5 ? 0 : known.size() < 10 ? 1 : 2;
  return given.starts_with(known.front()) && given.size() <= known.size() + allowed &&
         EditDistance(given, known) <= allowed;
}

// A value in a form that compares across spellings, and between metadata and tensors.
struct StatedValue {
  std::vector<double> numbers;
  std::string word;  // If it is not numbers.
};

// "True", "0.5", "(-1, -1)" or a word.
StatedValue StatedIn(std::string_view text) {
  const std::string word = Folded(text, " \t\r\n()[]+");
  if (word == "true" || word == "false") return {{word == "true" ? 1.0 : 0.0}, ""};
  StatedValue value;
  const char* end = word.data() + word.size();
  for (const char* next = word.data(); next != end;) {
    const auto [stop, error] = std::from_chars(next, end, value.numbers.emplace_back());
    if (error != std::errc() || (stop != end && *stop != ',')) return {{}, word};
    next = stop == end ? end : stop + 1;
  }
  return value;
}

StatedValue StatedIn(const Tensor& tensor) {
  constexpr int64_t kMostCompared = 4096;
  if (tensor.Size() > kMostCompared) return {{}, "tensor"};
  if (tensor.dtype == DType::kBool && tensor.Size() == 1) {
    return {{std::to_integer<int>(*Contiguous(tensor).data) != 0 ? 1.0 : 0.0}, ""};
  }
  if (tensor.dtype == DType::kI32 || tensor.dtype == DType::kI64) {
    const std::vector<int64_t> values = ReadIntegers(tensor, "");
    return {{values.begin(), values.end()}, ""};
  }
  constexpr std::array kWide = {DType::kF64, DType::kF32, DType::kF16, DType::kBf16};
  if (std::ranges::count(kWide, tensor.dtype) == 0) return {{}, "tensor"};
  const std::vector<float> values = ReadFloats(tensor, "");
  return {{values.begin(), values.end()}, ""};
}

// One may have been rounded to fp32. A single number stands for any count of them.
bool Agree(const StatedValue& given, const StatedValue& known) {
  if (given.numbers.empty() || known.numbers.size() != 1) {
    return given.numbers == known.numbers && given.word == known.word;
  }
  return std::ranges::all_of(given.numbers, [&](double number) {
    return std::fabs(number - known.numbers[0]) <= 1e-6 * std::fabs(known.numbers[0]);
  });
}

bool IsBlank(const StatedValue& value) {
  return value.numbers.empty() &&
         (value.word.empty() || value.word == "none" || value.word == "null");
}

bool IsNeutral(const Field& field, const StatedValue& value) {
  if (IsBlank(value)) return true;
  if (!field.neutral) return false;
  const auto spelt = [](const auto& neutral) { return Text("{}", neutral); };
  return Agree(value, StatedIn(std::visit(spelt, *field.neutral)));
}

// A name of the case that the op does not read.
struct StrayName {
  const std::string& name;
  const Tensor* tensor;  // Null for metadata.
  std::string_view text;

  StatedValue Value() const { return tensor != nullptr ? StatedIn(*tensor) : StatedIn(text); }
  bool Neutral(const Field& field) const {
    return tensor != nullptr ? IsNeutral(field, Value()) : SaysNeutral(field, text);
  }
  std::string Described() const {
    return tensor != nullptr ? Text("tensor '{}'", name) : Text("metadata '{}'", name);
  }
};

// The field's value in the case, if it has one.
std::optional<StatedValue> ValueIn(const Case& source, const Field& field) {
  if (field.IsTensor()) {
    const Tensor* tensor = source.Find(field.name);
    return tensor != nullptr ? std::optional(StatedIn(*tensor)) : std::nullopt;
  }
  const std::optional<std::string> text = source.String(field.name);
  return text ? std::optional(StatedIn(*text)) : std::nullopt;
}

// Beside a tensor, another name may be a copy of it or a remark on it. Only scales are compared.
bool Contradicts(const StrayName& stray, const Field& field, const StatedValue& own) {
  const StatedValue given = stray.Value();
  const bool scales = field.neutral && own.numbers.size() == 1 && !given.numbers.empty();
  return (scales || !field.IsTensor()) && !IsBlank(given) && !Agree(given, own);
}

void RequireHarmless(const StrayName& stray, const Field& field, const FieldTable& fields,
                     const Case& source) {
  if (field.role == FieldRole::kRefused) {
    if (stray.Neutral(field)) return;
    Refuse("{} changes the result, but the op '{}' takes no '{}'", stray.Described(),
           source.OpName(), field.name);
  }
  const std::optional<StatedValue> own = ValueIn(source, field);
  if (field.role == FieldRole::kOption && own && Contradicts(stray, field, *own)) {
    Refuse("{} and {} '{}' give different values: keep only '{}'", stray.Described(),
           field.IsTensor() ? "tensor" : "metadata", field.name, field.name);
  }
  // A second output would go unjudged. Without the first, the case holds inputs only.
  const bool unjudged = field.IsOutput() && stray.tensor != nullptr &&
                        source.Find(NamesWhere(fields, &Field::IsOutput).front()) != nullptr;
  if (own || !(unjudged || (field.role == FieldRole::kOption && !stray.Neutral(field)))) return;
  const std::string_view place = field.IsTensor() ? "a tensor" : "metadata";
  if (stray.name == field.name) Refuse("{} must be given as {}", stray.Described(), place);
  Refuse("unknown {}; did you mean '{}'? Give it by that name, as {}, or remove it",
         stray.Described(), field.name, place);
}

void NoteStrays(std::span<const StrayName> strays, std::string_view what, const FieldTable& fields,
                const Case& source, std::vector<std::string>& notes) {
  constexpr size_t kMostListed = 16;
  std::vector<std::string> listed;
  for (const StrayName& stray : strays) {
    const Field* meant = FieldMeant(fields, stray.name);
    if (meant != nullptr) RequireHarmless(stray, *meant, fields, source);
    if (listed.size() == kMostListed) continue;
    listed.push_back(Text("'{}'", stray.name));
    if (meant != nullptr && meant->role != FieldRole::kRefused && meant->name != stray.name &&
        !ValueIn(source, *meant)) {
      listed.back() += Text(" (did you mean '{}'?)", meant->name);
    }
  }
  if (strays.empty()) return;
  if (strays.size() > kMostListed)
    listed.push_back(Text("and {} more", strays.size() - kMostListed));
  notes.push_back(
      Text("Not read, since {} has no such {}: {}.", source.OpName(), what, Join(listed, ", ")));
}

}  // namespace

const Field* FieldMeant(const FieldTable& fields, std::string_view name) {
  if (const Field* own = FindField(fields, name)) return own;
  constexpr std::string_view kSeparators = "_-. ";
  const std::string given = Folded(name, kSeparators);
  for (const bool nearly : {false, true}) {
    const auto fits = [&](const std::string& spelling) {
      const std::string known = Folded(spelling, kSeparators);
      return nearly ? IsNearMiss(given, known) : given == known;
    };
    for (const Field& field : fields) {
      if (fits(field.name)) return &field;
    }
    for (const Field& field : fields) {
      if (std::ranges::any_of(field.synonyms, fits)) return &field;
    }
  }
  return nullptr;
}

bool SaysNeutral(const Field& field, std::string_view text) {
  const StatedValue value = StatedIn(text);
  const bool switched_off = field.kind != FieldKind::kFlag && Folded(text, " ") == "false";
  return switched_off || IsNeutral(field, value);
}

std::vector<std::string> CheckFields(const FieldTable& fields, const Case& source) {
  const auto is_read = [&](const std::string& name, bool as_tensor) {
    const Field* field = FindField(fields, name);
    return field != nullptr && field->role != FieldRole::kRefused && field->IsTensor() == as_tensor;
  };
  std::vector<StrayName> tensors;
  for (const auto& [name, tensor] : source.tensors) {
    if (!is_read(name, true)) tensors.push_back({name, &tensor, ""});
  }
  std::vector<StrayName> metadata;
  for (const auto& [name, text] : source.metadata) {
    if (is_read(name, false) || std::ranges::count(kBookkeeping, name) > 0) continue;
    metadata.push_back({name, nullptr, text});
  }
  std::vector<std::string> notes;
  NoteStrays(tensors, "tensor", fields, source, notes);
  NoteStrays(metadata, "metadata", fields, source, notes);
  return notes;
}

}  // namespace lastbit
