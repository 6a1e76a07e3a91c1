#include "verify/engine/tensor_symptoms.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "support/text.h"

namespace lastbit {
namespace {

constexpr int64_t kMostComparedRows = 16;  // Wrong rows that are looked for elsewhere.

bool SameNumber(double a, double b) { return a == b || (std::isnan(a) && std::isnan(b)); }

std::vector<double> NumbersOf(const Tensor& tensor, std::string_view name) {
  if (FormatOf(tensor.dtype) == nullptr) {
    const std::vector<int64_t> integers = ReadIntegers(tensor, name);
    return {integers.begin(), integers.end()};
  }
  const std::vector<float> floats = ReadFloats(tensor, name);
  return {floats.begin(), floats.end()};
}

class OutputStudy {
 public:
  OutputStudy(const std::string& name, const Tensor& given, const Tensor& right,
              const Tensor* before, const CaseResult& result)
      : name_(name),
        format_(FormatOf(right.dtype)),
        given_(NumbersOf(given, name)),
        right_(NumbersOf(right, name)),
        width_(right.Rank() > 1 ? right.shape.back() : 1) {
    if (before != nullptr && before->Size() == right.Size()) before_ = NumbersOf(*before, name);
    const int64_t rows = std::ssize(right_) / width_;
    const bool is_judged_by_row = before == nullptr && rows == std::ssize(result.row_ratios);
    for (int64_t row = 0; row < rows; ++row) {
      if (is_judged_by_row && !(result.row_ratios[row] > 1)) continue;
      const double floor = FloorOf(row);
      const size_t known = wrong_.size();
      for (int64_t i = row * width_; i < (row + 1) * width_; ++i) {
        if (!IsNear(given_[i], right_[i], floor)) wrong_.push_back(i);
      }
      if (wrong_.size() > known) wrong_rows_.push_back(row);
    }
  }

  std::vector<Symptom> Run() {
    if (wrong_.empty()) return {};
    const int64_t first = wrong_.front();
    example_ = Text("{:.4g} where {:.4g} is right", given_[first], right_[first]);
    if (!before_.empty()) AddStores();
    if (format_ != nullptr) AddNonFinite();
    if (symptoms_.empty()) AddMovedRows();
    if (symptoms_.empty()) AddArithmetic();
    if (symptoms_.empty() && !ColumnsText().empty())
      Add("columns", Insight::kDescription, Text("is wrong only{} ({})", ColumnsText(), example_));
    if (symptoms_.empty()) Add("wrong", Insight::kBare, Text("is wrong ({})", example_));
    return std::move(symptoms_);
  }

 private:
  // The emulation is one right answer, and another may differ by roundings of the row's size.
  double Tolerance() const {
    return format_ == nullptr ? 0 : std::max(2.1 * format_->UnitRoundoff(), 0x1p-14);
  }
  double FloorOf(int64_t row) const {
    double squares = 0;
    for (const double value : std::span(right_).subspan(row * width_, width_))
      squares += std::isfinite(value) ? value * value : 0;
    return std::min(Tolerance(), 0x1p-7) * std::sqrt(squares / static_cast<double>(width_));
  }
  bool IsNear(double given, double right, double floor) const {
    return SameNumber(given, right) ||
           (std::isfinite(right) &&
            std::fabs(given - right) <= Tolerance() * std::fabs(right) + floor);
  }

  // Of the wrong elements. A few may be wrong by rounding alone.
  template <typename Test>
  bool Most(const Test& holds) const {
    return 10 * std::ranges::count_if(wrong_, holds) >= 9 * std::ssize(wrong_);
  }

  void Add(std::string_view form, Insight insight, const std::string& predicate, double size = 0) {
    symptoms_.push_back({Text("{} {}/", name_, form), insight, Text("'{}' {}", name_, predicate),
                         size, static_cast<double>(wrong_.size())});
  }

  // " in columns 512 to 575 of 576", or nothing if the errors are all over a row.
  std::string ColumnsText() const {
    std::set<int64_t> columns;
    for (const int64_t i : wrong_) columns.insert(i % width_);
    const int64_t first = *columns.begin();
    const int64_t last = *columns.rbegin();
    const int64_t span = last - first + 1;
    if (100 * span > 95 * width_ || 2 * std::ssize(columns) < span || width_ < 8) return "";
    return Text(" in columns {} to {} of {}", first, last, width_);
  }

  void AddStores() {
    const auto is_unchanged = [&](int64_t i) { return SameNumber(given_[i], before_[i]); };
    const auto is_stray_row = [&](int64_t row) {
      const auto part = [&](const auto& all) {
        return std::span(all).subspan(row * width_, width_);
      };
      return std::ranges::equal(part(right_), part(before_), SameNumber);
    };
    const auto stray = std::ranges::find_if(wrong_rows_, is_stray_row);
    const bool some_missing = std::ranges::count_if(wrong_, is_unchanged) >= width_ / 2;
    if (stray != wrong_rows_.end()) {
      Add("stray", Insight::kKind,
          Text("changes in slots that no token maps to, such as its row {} of {}{}", *stray,
               std::ssize(right_) / width_,
               some_missing ? ", while the right slots keep their old bytes"
                            : ", as when a token with a slot of -1 is stored"));
    } else if (Most(is_unchanged)) {
      Add("unwritten", Insight::kKind,
          Text("keeps its old bytes{} in slots that should be written", ColumnsText()));
    }
  }

  void AddNonFinite() {
    const auto is_broken = [&](int64_t i) { return !std::isfinite(given_[i]); };
    const auto is_beyond = [&](int64_t i) { return std::fabs(right_[i]) == format_->Max(); };
    if (Most(is_beyond)) {
      Add("overflow", Insight::kCause,
          Text("overflows: values beyond {}'s largest number, {:.5g}, are not clamped to it and "
               "become "
               "{}",
               format_->name, format_->Max(),
               std::isnan(given_[wrong_.front()]) ? "NaN" : Text("{}", given_[wrong_.front()])));
    } else if (Most(is_broken)) {
      Add("nan", Insight::kDescription,
          Text("holds NaN or infinity{} ({})", ColumnsText(), example_));
    }
  }

  // The row of the right output that a wrong row holds, or -1.
  int64_t SourceOf(int64_t row) const {
    const auto* given = &given_[row * width_];
    if (std::all_of(given, given + width_, [&](double value) { return value == *given; }))
      return -1;
    for (int64_t other = 0; other < std::ssize(right_) / width_; ++other) {
      const auto near = [&](double a, double b) { return IsNear(a, b, Tolerance()); };
      if (!std::equal(given, given + width_, &right_[other * width_], near)) continue;
      const double floor = FloorOf(other);
      const auto nearer = [&](double a, double b) { return IsNear(a, b, floor); };
      if (std::equal(given, given + width_, &right_[other * width_], nearer)) return other;
    }
    return -1;
  }

  void AddMovedRows() {
    if (width_ < 8) return;
    const auto rows =
        std::span(wrong_rows_).first(std::min<size_t>(wrong_rows_.size(), kMostComparedRows));
    if (std::ranges::any_of(rows, [&](int64_t row) { return SourceOf(row) < 0; })) return;
    Add("moved", Insight::kKind,
        Text("has rows in the wrong place: row {} holds what belongs in row {}", rows.front(),
             SourceOf(rows.front())));
  }

  // Whether each wrong row is the right one times a factor, over the columns that are wrong.
  std::vector<double> RowFactors() const {
    std::vector<double> factors;
    for (auto begin = wrong_.begin(); begin != wrong_.end();) {
      const int64_t row = *begin / width_;
      const auto end = std::lower_bound(begin, wrong_.end(), (row + 1) * width_);
      double product = 0;
      double squares = 0;
      for (const int64_t i : std::span(begin, end)) {
        product += given_[i] * right_[i];
        squares += right_[i] * right_[i];
      }
      const double factor = product / squares;
      const double floor = FloorOf(row) * std::fabs(factor);
      const auto fits = [&](int64_t i) { return IsNear(given_[i], factor * right_[i], floor); };
      if (10 * std::count_if(begin, end, fits) < 9 * (end - begin)) return {};
      if (end - begin >= 8) factors.push_back(factor);
      begin = end;
    }
    return factors;
  }

  void AddArithmetic() {
    const double offset = given_[wrong_.front()] - right_[wrong_.front()];
    if (Most([&](int64_t i) { return given_[i] == 0; })) {
      return Add("zeros", Insight::kDescription, Text("is 0{} ({})", ColumnsText(), example_));
    }
    const auto is_offset = [&](int64_t i) { return IsNear(given_[i], right_[i] + offset, 0); };
    if (wrong_.size() > 1 && format_ == nullptr && Most(is_offset)) {
      return Add(Text("offset {}", offset), Insight::kCause,
                 Text("is off by {:+}{} ({})", offset, ColumnsText(), example_));
    }
    const std::vector<double> factors = format_ == nullptr ? std::vector<double>() : RowFactors();
    if (factors.empty()) return;
    const auto [least, most] = std::ranges::minmax(factors);
    if (least > 0 && most <= least * (1 + Tolerance() / 2)) {
      Add("gain", Insight::kCause,
          Text("is {:.4g} times the right result{}", (least + most) / 2, ColumnsText()),
          std::log(least));
    }
    Add("gains", Insight::kKind,
        Text("is the right result times a factor for each row, from {:.3g} to {:.3g}{}, as with a "
             "wrong norm or scale",
             least, most, ColumnsText()));
  }

  const std::string& name_;
  const Format* format_;  // Null for integers and bytes.
  std::vector<double> given_;
  std::vector<double> right_;
  std::vector<double> before_;
  int64_t width_;
  std::vector<int64_t> wrong_;  // Ascending.
  std::vector<int64_t> wrong_rows_;
  std::string example_;
  std::vector<Symptom> symptoms_;
};

}  // namespace

std::vector<Symptom> TensorSymptoms(const std::string& name, const Tensor& given,
                                    const Tensor& right, const Tensor* before,
                                    const CaseResult& result) {
  const Format* format = FormatOf(right.dtype);
  const bool is_packed = format != nullptr && format->Bits() < 8;
  if (given.Size() != right.Size() || right.Size() == 0 || is_packed) return {};
  return OutputStudy(name, given, right, before, result).Run();
}

}  // namespace lastbit
