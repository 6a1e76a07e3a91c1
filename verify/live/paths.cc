#include "verify/live/paths.h"

#include <charconv>

#include "verify/op.h"

namespace lastbit {
namespace {

using Words = std::vector<std::string>;

bool Has(const Words& words, std::string_view word) {
  return std::find(words.begin(), words.end(), word) != words.end();
}

Words SplitList(std::string_view list) {
  constexpr std::string_view kSeparators = ", \t\n";
  Words words;
  for (size_t start = list.find_first_not_of(kSeparators); start != std::string_view::npos;) {
    const size_t end = list.find_first_of(kSeparators, start);
    words.emplace_back(list.substr(start, end - start));
    start = list.find_first_not_of(kSeparators, end);
  }
  return words;
}

Words TypeList(std::string_view list) {
  Words types = SplitList(list);
  for (std::string& type : types) type = TypeNamed(type);
  return types;
}

// "1-16,128", ascending.
std::vector<int64_t> NumberList(std::string_view list, std::string_view what) {
  constexpr int64_t kLargest = int64_t{1} << 20;
  std::vector<int64_t> numbers;
  for (const std::string& word : SplitList(list)) {
    const char* end = word.data() + word.size();
    int64_t low = 0;
    const char* next = std::from_chars(word.data(), end, low).ptr;
    int64_t high = low;
    if (end - next > 1 && *next == '-') next = std::from_chars(next + 1, end, high).ptr;
    if (next != end || low < 1 || high < low || high > kLargest) {
      Refuse("{} holds '{}', which is not a positive number or a range such as 1-16", what, word);
    }
    for (int64_t number = low; number <= high; ++number) numbers.push_back(number);
  }
  std::sort(numbers.begin(), numbers.end());
  numbers.erase(std::unique(numbers.begin(), numbers.end()), numbers.end());
  return numbers;
}

// Empty lists allow everything. Returns whether anything is left.
bool Intersect(std::vector<int64_t>& numbers, const std::vector<int64_t>& allowed) {
  if (numbers.empty() || allowed.empty()) {
    if (numbers.empty()) numbers = allowed;
    return true;
  }
  std::erase_if(numbers, [&](int64_t number) {
    return !std::binary_search(allowed.begin(), allowed.end(), number);
  });
  return !numbers.empty();
}

void KeepOnly(Words& types, const Words& allowed) {
  if (allowed.empty()) return;
  std::erase_if(types, [&](const std::string& type) { return !Has(allowed, type); });
}

// Cache formats, of which "same" is allowed by any of the queries' types.
void KeepCaches(Abilities& path, Words allowed) {
  const auto listed = [&](const std::string& type) { return Has(allowed, type); };
  if (std::any_of(path.dtypes.begin(), path.dtypes.end(), listed)) allowed.emplace_back("same");
  KeepOnly(path.kv_formats, allowed);
}

Words AllWords(std::string_view op) {
  const Vocabulary vocabulary = DialectsOf(op).Words(op);
  Words words = {"batch_invariant", "processor_count"};
  for (const Words* part : {&vocabulary.inputs, &vocabulary.attributes, &vocabulary.outputs}) {
    words.insert(words.end(), part->begin(), part->end());
  }
  return words;
}

// The op that knows most of a Python function's parameters. A complete call wins a tie.
std::string GuessOp(Abilities path) {
  std::string best;
  int64_t best_score = -1;
  for (const std::string& op : OpNames()) {
    const Dialects* dialects = OpNamed(op).LiveDialects();
    if (dialects == nullptr) continue;
    path.op = op;
    int64_t score = dialects->Missing(path).empty() ? 1 : 0;
    for (const std::string& word : AllWords(op)) score += path.Takes(word) ? 2 : 0;
    if (score > best_score) best = op;
    best_score = std::max(best_score, score);
  }
  return best;
}

}  // namespace

const Dialects& DialectsOf(std::string_view op) {
  const Dialects* dialects = OpNamed(op).LiveDialects();
  if (dialects == nullptr) Refuse("the op '{}' can be verified from case files only", op);
  return *dialects;
}

void OfferFnuz(Abilities& path, const KernelOptions& options) {
  const Supports supports = ProfileOfPath(path, options).supports;
  const std::string fnuz = "e4m3fnuz";
  if (!Has(supports.dtypes, fnuz) && !Has(supports.kv_formats, fnuz) &&
      !Has(TypeList(options.dtypes), fnuz)) {
    return;
  }
  for (Words* types : {&path.dtypes, &path.kv_formats}) {
    if (Has(*types, "e4m3fn")) types->push_back(fnuz);
  }
}

Abilities AbilitiesOf(const Capability& capability, const KernelOptions& options) {
  Abilities path;
  path.parameters = SplitList(capability.parameters);
  path.profile = capability.profile;
  const bool is_function = capability.op.empty();
  path.op = is_function ? GuessOp(path) : capability.op;

  const Words known = AllWords(path.op);
  const Words defaulted = SplitList(capability.defaulted);
  for (const std::string& parameter : path.parameters) {
    if (Has(known, parameter) || Has(defaulted, parameter)) continue;
    Refuse("it asks for an {}", UnknownName("parameter", parameter, known));
  }
  KeepOnly(path.parameters, known);
  const Dialects& dialects = DialectsOf(path.op);
  std::string missing = dialects.Missing(path);
  const std::string result = dialects.Words(path.op).outputs.front();
  if (missing.empty() && !is_function && !path.Takes(result)) missing = Text("'{}'", result);
  if (!missing.empty()) Refuse("a kernel of the op '{}' must ask for {}", path.op, missing);

  if (is_function) {
    dialects.InferTypes(path);
    OfferFnuz(path, options);
  }
  if (!capability.dtypes.empty()) path.dtypes = TypeList(capability.dtypes);
  if (!capability.kv_formats.empty()) path.kv_formats = TypeList(capability.kv_formats);
  path.heads = NumberList(capability.heads, "its list of heads");
  path.page_sizes = NumberList(capability.page_sizes, "its list of page sizes");
  const Words features = SplitList(capability.features);
  path.strides = Has(features, "strides");
  path.graph = Has(features, "graph");
  path.quantized_needs_bf16 = Has(features, "quantized-needs-bf16");
  path.submission = Has(features, "submission");
  return path;
}

Profile ProfileOfPath(const Abilities& path, const KernelOptions& options) {
  Profile profile = options.profile ? *options.profile
                                    : LoadProfile(path.profile.empty() ? "generic" : path.profile);
  if (options.lse_base) profile.contract.conventions.lse_base = *options.lse_base;
  return profile;
}

std::optional<Abilities> Narrowed(Abilities path, const KernelOptions& options) {
  const Supports supports = ProfileOfPath(path, options).supports;
  KeepOnly(path.dtypes, supports.dtypes);
  KeepCaches(path, supports.kv_formats);
  path.strides = path.strides && supports.strides;

  // --dtypes lists the types of queries and caches alike. If it names none of the queries', as in
  // "--dtypes mxfp4", it chooses among the caches only.
  const Words listed = TypeList(options.dtypes);
  Words queries = path.dtypes;
  KeepOnly(queries, listed);
  if (!queries.empty()) path.dtypes = queries;
  KeepCaches(path, listed);

  const bool some_left =
      !path.dtypes.empty() && !path.kv_formats.empty() &&
      Intersect(path.heads, {supports.heads.begin(), supports.heads.end()}) &&
      Intersect(path.heads, NumberList(options.heads, "--heads")) &&
      Intersect(path.page_sizes, {supports.page_sizes.begin(), supports.page_sizes.end()}) &&
      Intersect(path.page_sizes, NumberList(options.page_sizes, "--page-sizes"));
  return some_left ? std::optional(path) : std::nullopt;
}

void CheckFlags(const KernelOptions& options) {
  TypeList(options.dtypes);
  NumberList(options.heads, "--heads");
  NumberList(options.page_sizes, "--page-sizes");
}

RoutedCall Route(const Case& source, std::span<const Abilities> paths,
                 std::span<const Profile> profiles, CallMode mode) {
  const std::string op = source.OpName();
  const Dialects* dialects = OpNamed(op).LiveDialects();
  Words reasons;
  for (const bool translate : {false, true}) {
    for (size_t i = 0; i < paths.size(); ++i) {
      if (paths[i].op != op || dialects->NeedsTranslation(source, paths[i]) != translate) continue;
      try {
        return {i, dialects->LayOut(source, paths[i], profiles[i], mode)};
      } catch (const Inexpressible& reason) {
        if (!Has(reasons, reason.what())) reasons.emplace_back(reason.what());
      }
    }
  }
  if (reasons.empty()) reasons.push_back(Text("the kernel does not compute the op '{}'", op));
  throw Inexpressible(Join(reasons, "; or "));
}

}  // namespace lastbit
