#include "verify/report/plots.h"

#include <algorithm>
#include <map>
#include <set>

#include "verify/report/markup.h"

namespace lastbit {
namespace {

constexpr int kWidth = 460;
constexpr int kLeft = 58;  // Of the area inside the axes.
constexpr int kRight = kWidth - 12;
constexpr int kTop = 8;

// Blue is inside the allowance, and orange to red outside it.
struct Shade {
  float limit;
  std::string_view colour;
  std::string_view label;
};
constexpr Shade kShades[] = {
    {0, "#eef1f5", "0"},        {0.1F, "#d3e3f3", "&le;0.1"},    {0.25F, "#a9cbe8", "0.25"},
    {0.5F, "#74a9d8", "0.5"},   {0.75F, "#4283c0", "0.75"},      {1, "#1f5a99", "1"},
    {2, "#fdb863", "2"},        {10, "#f47d35", "10"},           {100, "#d7301f", "100"},
    {3e38F, "#8f0d14", "more"}, {INFINITY, "#2b0a30", "&infin;"}};

size_t ShadeOf(float ratio) {
  size_t shade = 0;
  while (shade + 1 < std::size(kShades) && !(ratio <= kShades[shade].limit)) ++shade;
  return shade;
}

std::string Label(double x, double y, std::string_view anchor, std::string_view markup) {
  return Text(R"(<text x="{:.0f}" y="{:.0f}" text-anchor="{}">{}</text>)", x, y, anchor, markup);
}

std::string Box(double x, double y, double width, double height, std::string_view colour) {
  return Text(R"(<rect x="{:.0f}" y="{:.0f}" width="{:.1f}" height="{:.0f}" fill="{}"/>)", x, y,
              width, height, colour);
}

std::string AxisTitles(std::string_view across, std::string_view down, double bottom) {
  return Label((kLeft + kRight) / 2.0, bottom + 30, "middle", across) +
         Text(R"svg(<g transform="rotate(-90)">{}</g>)svg",
              Label(-(kTop + bottom) / 2, 11, "middle", down));
}

std::string Framed(std::string_view title, std::string_view remark, double height,
                   std::string_view drawing) {
  return Text(
      R"(<figure><figcaption><b>{0}</b> {1}</figcaption><svg viewBox="0 0 {2} {3:.0f}" role="img" )"
      R"(aria-label="{0}" font-size="11" fill="#4a5361">{4}</svg></figure>)",
      title, remark, kWidth, height, drawing);
}

int64_t DivideUp(int64_t a, int64_t b) { return (a + b - 1) / b; }

// The place and size of a grid's first cell.
struct Cell {
  double x;
  double y;
  double width;
  double height;
};

// Each colour is one path, and each run of it in a row one stroke. Large cells are ruled apart.
std::string Cells(std::span<const std::string_view> colours, int64_t columns, const Cell& cell) {
  std::map<std::string_view, std::string> paths;
  for (int64_t start = 0, end = 1; start < std::ssize(colours); start = end++) {
    while (end < std::ssize(colours) && end % columns != 0 && colours[end] == colours[start]) ++end;
    paths[colours[start]] += Text("M{} {}h{}", start % columns, start / columns, end - start);
  }
  std::string drawing = Text(
      R"svg(<g transform="matrix({:.4f} 0 0 {:.4f} {} {:.2f})" shape-rendering="crispEdges">)svg",
      cell.width, cell.height, cell.x, cell.y + cell.height / 2);
  for (const auto& [colour, path] : paths) {
    drawing += Text(R"(<path stroke="{}" d="{}"/>)", colour, path);
  }
  if (std::min(cell.width, cell.height) < 8) return drawing + "</g>";
  const int64_t rows = DivideUp(std::ssize(colours), columns);
  std::string rules;
  for (int64_t x = 1; x < columns; ++x) rules += Text("M{} -.5v{}", x, rows);
  for (int64_t y = 1; y < rows; ++y) rules += Text("M0 {}.5h{}", y - 1, columns);
  return drawing +
         Text(R"(<path stroke="#fff" vector-effect="non-scaling-stroke" d="{}"/></g>)", rules);
}

// Paler than a badge where the case needs no attention.
std::string_view SquareColour(Standing standing) {
  if (standing == Standing::kPass) return "#8fd0ab";
  return standing == Standing::kSkipped ? "#d5d9df" : ColourOf(standing);
}

// Cases whose names begin with the same word.
struct CaseFamily {
  std::string name;
  std::vector<std::string_view> colours;
};

// In the order of the run.
std::vector<CaseFamily> FamiliesOf(std::span<const CaseResult> results) {
  constexpr size_t kMostFamilies = 80;
  std::vector<CaseFamily> families;
  for (const CaseResult& result : results) {
    std::string name = result.name.substr(0, result.name.find_first_of("-.+"));
    if (families.size() >= kMostFamilies &&
        std::ranges::count(families, name, &CaseFamily::name) == 0)
      name = "others";
    auto family = std::ranges::find(families, name, &CaseFamily::name);
    if (family == families.end()) family = families.insert(family, {name, {}});
    family->colours.push_back(SquareColour(StandingOf(result)));
  }
  return families;
}

// The smallest of 1, 2, 5, 10, 20, ... that crosses `count` in at most `most` steps.
int64_t TickStep(int64_t count, int64_t most) {
  for (int64_t decade = 1;; decade *= 10) {
    for (const int64_t step : {decade, 2 * decade, 5 * decade}) {
      if (step * most >= count) return step;
    }
  }
}

std::string ShadeLegend(double y) {
  constexpr double kStep = static_cast<double>(kRight - kLeft) / std::size(kShades);
  std::string drawing;
  double x = kLeft;
  for (const Shade& shade : kShades) {
    drawing += Box(x, y, kStep - 2, 9, shade.colour);
    drawing += Label(x + kStep / 2, y + 21, "middle", shade.label);
    x += kStep;
  }
  return drawing;
}

std::string PowerOfTen(int exponent) {
  if (exponent >= 3) {
    return Text("{:g}{}", std::pow(10.0, exponent % 3), exponent < 6 ? 'k' : 'M');
  }
  return Text("{:g}", std::pow(10.0, exponent));
}

// Whole decades, with a place before them for 0 and one after them for infinity where those occur.
class LogAxis {
 public:
  LogAxis(double from, double to, int low, int high)
      : from_(from), to_(to), low_(low), high_(high) {}

  void Include(double value) {
    has_zero_ = has_zero_ || value == 0;
    has_infinity_ = has_infinity_ || !std::isfinite(value);
    if (value == 0 || !std::isfinite(value)) return;
    const double exponent = std::clamp<double>(std::log10(value), kLowestDecade, kHighestDecade);
    low_ = std::min(low_, static_cast<int>(std::floor(exponent)));
    high_ = std::max(high_, static_cast<int>(std::ceil(exponent)));
  }

  double Place(double value) const {
    if (value == 0) return from_;
    if (!std::isfinite(value)) return to_;
    const double start = has_zero_ ? 0.1 : 0;
    const double end = has_infinity_ ? 0.9 : 1;
    const double share = std::clamp((std::log10(value) - low_) / (high_ - low_), 0.0, 1.0);
    return from_ + (to_ - from_) * (start + (end - start) * share);
  }

  std::vector<std::pair<double, std::string>> Ticks() const {
    std::vector<std::pair<double, std::string>> ticks;
    if (has_zero_) ticks.emplace_back(from_, "0");
    if (has_infinity_) ticks.emplace_back(to_, "&infin;");
    const int step = high_ - low_ > 7 ? 3 : 1;
    for (int exponent = low_; exponent <= high_; ++exponent) {
      if (exponent % step != 0) continue;
      const char* beyond = exponent == kLowestDecade    ? "&le;"
                           : exponent == kHighestDecade ? "&ge;"
                                                        : "";
      ticks.emplace_back(Place(std::pow(10.0, exponent)), beyond + PowerOfTen(exponent));
    }
    return ticks;
  }

 private:
  // Whatever lies beyond is drawn at the end.
  static constexpr int kLowestDecade = -3;
  static constexpr int kHighestDecade = 6;

  double from_;
  double to_;
  int low_;
  int high_;
  bool has_zero_ = false;
  bool has_infinity_ = false;
};

// Calls `visit(keys, worst ratio)` for each token.
template <typename Visit>
void ForEachToken(std::span<const CaseResult> results, const Visit& visit) {
  for (const CaseResult& result : results) {
    if (result.token_lengths.size() * result.row_width != result.row_ratios.size()) continue;
    auto row = result.row_ratios.begin();
    for (const int64_t length : result.token_lengths) {
      visit(static_cast<double>(length), *std::max_element(row, row + result.row_width));
      row += result.row_width;
    }
  }
}

}  // namespace

std::string_view ColourOf(Standing standing) {
  constexpr std::array kColours = {"#c62828", "#ad1a72", "#6f42c1", "#b35c00",
                                   "#8a7400", "#1a7f4b", "#6b7480"};
  return kColours[static_cast<size_t>(standing)];
}

std::string HeatMap(const CaseResult& result) {
  if (result.row_ratios.empty()) return "";
  const int64_t heads = result.row_width;
  const int64_t tokens = std::ssize(result.row_ratios) / heads;
  const int64_t cell_tokens = DivideUp(tokens, 128);
  const int64_t cell_heads = DivideUp(heads, 32);
  const int64_t columns = DivideUp(tokens, cell_tokens);
  const int64_t rows = DivideUp(heads, cell_heads);
  std::vector<size_t> shades(columns * rows);
  for (int64_t i = 0; i < tokens * heads; ++i) {
    size_t& shade = shades[i % heads / cell_heads * columns + i / heads / cell_tokens];
    shade = std::max(shade, ShadeOf(result.row_ratios[i]));
  }
  std::vector<std::string_view> colours;
  for (const size_t shade : shades) colours.push_back(kShades[shade].colour);

  const double height = std::min(160.0, 40.0 * rows);
  const double across = static_cast<double>(kRight - kLeft) / columns;
  const double down = height / rows;
  const double bottom = kTop + height;
  std::string drawing = Cells(colours, columns, {kLeft, kTop, across, down});
  for (int64_t token = 0; token < tokens; token += TickStep(tokens, 10)) {
    drawing += Label(kLeft + (token + 0.5) / cell_tokens * across, bottom + 14, "middle",
                     std::to_string(token));
  }
  for (int64_t head = 0; head < heads; head += TickStep(heads, 8)) {
    drawing +=
        Label(kLeft - 6, kTop + (head + 0.5) / cell_heads * down + 4, "end", std::to_string(head));
  }
  drawing += AxisTitles("token", "head", bottom) + ShadeLegend(bottom + 40);
  std::string remark = result.tier == Tier::kExact ? "&infin; marks a row whose bits differ. " : "";
  if (cell_tokens * cell_heads > 1) {
    remark += Text("A cell is the worst of {} and {}.", Count(cell_tokens, "token"),
                   Count(cell_heads, "head"));
  }
  return Framed("Error over allowance, row by row", remark, bottom + 66, drawing);
}

std::string LengthPlot(std::span<const CaseResult> results) {
  constexpr int kBottom = 196;
  LogAxis keys(kLeft + 8, kRight - 8, 0, 1);
  LogAxis ratios(kBottom - 6, kTop + 6, -1, 0);
  ratios.Include(2);  // Leaves room above the line.
  ForEachToken(results, [&](double length, float ratio) {
    keys.Include(length);
    ratios.Include(ratio);
  });
  // Dots that would hide each other are drawn once. Failures come second, so that they are on top.
  std::array<std::set<std::pair<int, int>>, 2> dots;
  const auto snap = [](double place) { return 3 * static_cast<int>(std::lround(place / 3)); };
  ForEachToken(results, [&](double length, float ratio) {
    dots[ratio > 1 ? 1 : 0].emplace(snap(keys.Place(length)), snap(ratios.Place(ratio)));
  });
  const size_t count = dots[0].size() + dots[1].size();
  if (count == 0) return "";

  std::string grid;
  std::string drawing = AxisTitles("keys that the token sees", "error / allowance", kBottom);
  for (const auto& [x, label] : keys.Ticks()) {
    grid += Text("M{:.0f} {}V{}", x, kTop, kBottom);
    drawing += Label(x, kBottom + 14, "middle", label);
  }
  for (const auto& [y, label] : ratios.Ticks()) {
    grid += Text("M{} {:.0f}H{}", kLeft, y, kRight);
    drawing += Label(kLeft - 4, y + 4, "end", label);
  }
  drawing += Text(R"(<path stroke="#e3e7ec" d="{}"/>)", grid);
  drawing += Text(R"(<path stroke="#c62828" stroke-dasharray="5 3" d="M{} {:.0f}H{}"/>)", kLeft,
                  ratios.Place(1), kRight);
  for (const int failed : {0, 1}) {
    std::string path;
    for (const auto& [x, y] : dots[failed]) path += Text("M{} {}h0", x, y);
    drawing += Text(R"(<path stroke="{}" stroke-width="{}" stroke-linecap="round" d="{}"/>)",
                    failed == 1 ? "#d7301f" : "#2f6fb0", count > 200 ? 3 : 6, path);
  }
  return Framed("Error against length", "Each token's worst head. Above the line fails.",
                kBottom + 38, drawing);
}

std::string BudgetBars(const CaseResult& result) {
  std::vector<BudgetTerm> terms = result.budget;
  std::erase_if(terms, [](const BudgetTerm& term) { return !(term.size > 0); });
  if (terms.empty()) return "";
  std::stable_sort(terms.begin(), terms.end(),
                   [](const BudgetTerm& a, const BudgetTerm& b) { return a.size > b.size; });
  double total = 0;
  for (const BudgetTerm& term : terms) total += term.size;
  constexpr int kBarLeft = 124;
  constexpr int kLongestBar = 220;
  std::string drawing;
  double y = 4;
  for (const auto& [name, size] : terms) {
    const double bar = kLongestBar * (std::isinf(size) ? 1 : size / terms.front().size);
    const std::string share = std::isinf(total) ? "" : Text(" ({:.0f}%)", 100 * size / total);
    drawing += Label(kBarLeft - 8, y + 11, "end", Markup(name));
    drawing += Box(kBarLeft, y + 1, std::max(bar, 1.0), 12, "#4283c0");
    drawing += Label(kBarLeft + bar + 6, y + 11, "start", Text("{:.2g}{}", size, share));
    y += 18;
  }
  return Framed("The budget's terms", Text("At {}.", Markup(result.budget_place)), y + 2, drawing);
}

std::string VerdictMap(std::span<const CaseResult> results) {
  if (results.size() < 2) return "";
  std::string key = "A square for each case, by family:";
  for (const Standing standing : AllOf<Standing>()) {
    if (std::ranges::count(results, standing, StandingOf) == 0) continue;
    key += Text(R"( <span style="color:{}">&#9632;</span>&nbsp;{})", SquareColour(standing),
                Name(standing));
  }
  // Two columns of families, each with its name in front.
  constexpr int kNameWidth = 74;
  constexpr int kLine = 13;
  const double side = results.size() > 1500 ? 4 : 9;
  const auto columns = static_cast<int64_t>((kWidth / 2.0 - kNameWidth - 4) / side);
  const std::vector<CaseFamily> families = FamiliesOf(results);
  const auto height_of = [&](const CaseFamily& family) {
    return std::max<double>(DivideUp(std::ssize(family.colours), columns) * side + 4, kLine);
  };
  double total = 0;
  for (const CaseFamily& family : families) total += height_of(family);
  std::string drawing;
  std::array<double, 2> bottoms = {kTop, kTop};
  for (const CaseFamily& family : families) {
    const size_t half = bottoms[0] - kTop < total / 2 ? 0 : 1;
    const double left = static_cast<double>(half) * kWidth / 2 + kNameWidth;
    drawing +=
        Label(left - 4, bottoms[half] + 8, "end", Markup(OneLine(Clipped(family.name, 12)))) +
        Cells(family.colours, columns, {left, bottoms[half], side, side});
    bottoms[half] += height_of(family);
  }
  return Framed("Verdicts", key, bottoms[0] + 1, drawing);
}

}  // namespace lastbit
