#include "verify/report/json_report.h"

#include <cfloat>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lastbit {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kSchema = 1;
// Of the digests and the figures of accuracy. Those of another version cannot be compared.
constexpr int kFingerprintVersion = 1;
constexpr int kDeepestNesting = 64;

double Finite(double value) { return std::isfinite(value) ? value : DBL_MAX; }

// In ASCII, so that no control character of any encoding is left to reach a terminal.
std::string Dump(const Json& json) {
  return json.dump(2, ' ', true, Json::error_handler_t::replace) + '\n';
}

Json FigureJson(const Figure& figure) {
  Json json;
  json["mean"] = Finite(figure.mean);
  json["standard_error"] = Finite(figure.standard_error);
  json["leeway"] = Finite(figure.leeway);
  return json;
}

Json FingerprintJson(const Fingerprint& print) {
  Json json;
  json["version"] = kFingerprintVersion;
  json["inputs"] = print.inputs;
  json["outputs"] = print.outputs;
  if (print.accuracy) {
    json["rows"] = print.accuracy->rows;
    json["noise"] = FigureJson(print.accuracy->noise);
    json["gain"] = FigureJson(print.accuracy->gain);
  }
  return json;
}

Json CaseJson(const CaseResult& result) {
  Json entry;
  entry["name"] = result.name;
  entry["verdict"] = Name(result.verdict);
  entry["tier"] = Name(result.tier);
  entry["worst_ratio"] = Finite(result.worst_ratio);
  entry["differing"] = result.differing;
  entry["compared"] = result.compared;
  entry["diagnosis"] = result.diagnosis;
  entry["blind_share"] = result.blind_share;
  entry["profile"] = result.profile;
  entry["budget_edition"] = result.budget_edition;
  entry["outputs"] = result.outputs;
  entry["judge"] = Name(result.judge);
  if (!result.path.empty()) entry["path"] = result.path;
  if (!result.dequantization.empty()) entry["dequantization"] = result.dequantization;
  if (!result.known_failure.empty()) entry["known_failure"] = result.known_failure;
  entry["message"] = result.summary;
  entry["details"] = Json::array();
  for (const Detail& detail : result.details) {
    entry["details"].push_back(Text("{}: {}", detail.label, detail.text));
  }
  entry["notes"] = result.notes;
  if (!result.fingerprint.outputs.empty()) {
    entry["fingerprint"] = FingerprintJson(result.fingerprint);
  }
  return entry;
}

Json OriginJson(const RunOrigin& origin) {
  Json json = Json::object();
  for (const auto& [label, text] : origin.Lines()) json[label] = text;
  if (origin.seed) json["seed"] = *origin.seed;
  return json;
}

Json CoverageJson(const Coverage& coverage) {
  Json json;
  json["cases"] = coverage.cases;
  json["judged"] = coverage.judged;
  json["covered"] = Json::object();
  json["not_covered"] = Json::object();
  for (const auto& [label, text] : coverage.covered) json["covered"][label] = text;
  for (const auto& [label, text] : coverage.missed) json["not_covered"][label] = text;
  if (!coverage.shortfall.empty()) json["shortfall"] = coverage.shortfall;
  return json;
}

// Null if `object` lacks the key, or holds null.
const Json* Find(const Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

std::string WordAt(const Json& object, const char* key) {
  const Json* value = Find(object, key);
  if (value != nullptr && !value->is_string()) Refuse("'{}' must be a string", key);
  return value == nullptr ? "" : value->get<std::string>();
}

std::vector<std::string> WordsAt(const Json& object, const char* key) {
  std::vector<std::string> words;
  if (const Json* list = Find(object, key)) {
    for (const Json& word : *list) {
      if (word.is_string()) words.push_back(word.get<std::string>());
    }
  }
  return words;
}

double NumberAt(const Json& object, const char* key) {
  const Json* value = Find(object, key);
  if (value == nullptr || !value->is_number()) Refuse("'{}' must be a number", key);
  return value->get<double>();
}

Figure FigureAt(const Json& object, const char* key) {
  const Json* figure = Find(object, key);
  if (figure == nullptr) Refuse("'{}' is missing", key);
  return {NumberAt(*figure, "mean"), NumberAt(*figure, "standard_error"),
          NumberAt(*figure, "leeway")};
}

Fingerprint ReadFingerprint(const Json* json) {
  if (json == nullptr || NumberAt(*json, "version") != kFingerprintVersion) return {};
  Fingerprint print = {WordAt(*json, "inputs"), WordAt(*json, "outputs"), {}};
  if (Find(*json, "rows") != nullptr) {
    print.accuracy = {static_cast<int64_t>(std::clamp(NumberAt(*json, "rows"), 0.0, 1e9)),
                      FigureAt(*json, "noise"), FigureAt(*json, "gain")};
  }
  return print;
}

RunOrigin ReadOrigin(const Json* json) {
  if (json == nullptr) return {};
  RunOrigin origin = {WordAt(*json, "version"), WordAt(*json, "command"), std::nullopt,
                      WordAt(*json, "device"), WordAt(*json, "library")};
  const Json* seed = Find(*json, "seed");
  if (seed != nullptr && seed->is_number_unsigned()) origin.seed = seed->get<uint64_t>();
  return origin;
}

CaseResult ReadCase(const Json& entry) {
  if (Find(entry, "name") == nullptr) Refuse("it has no 'name'");
  CaseResult result;
  result.name = WordAt(entry, "name");
  result.verdict = Parse<Verdict>("verdict", WordAt(entry, "verdict"));
  if (Find(entry, "tier") != nullptr) result.tier = Parse<Tier>("tier", WordAt(entry, "tier"));
  if (result.verdict == Verdict::kPass || Find(entry, "worst_ratio") != nullptr) {
    result.worst_ratio = NumberAt(entry, "worst_ratio");
  }
  result.profile = WordAt(entry, "profile");
  result.path = WordAt(entry, "path");
  result.summary = WordAt(entry, "message");
  result.diagnosis = WordsAt(entry, "diagnosis");
  result.outputs = WordsAt(entry, "outputs");
  if (Find(entry, "budget_edition") != nullptr) {
    result.budget_edition =
        static_cast<int>(std::clamp(NumberAt(entry, "budget_edition"), 0., 1e9));
  }
  result.fingerprint = ReadFingerprint(Find(entry, "fingerprint"));
  return result;
}

Json ParseJson(std::string_view text) {
  const auto limit_depth = [](int depth, Json::parse_event_t /*event*/, Json& /*value*/) {
    if (depth > kDeepestNesting) Refuse("it nests deeper than {} levels", kDeepestNesting);
    return true;
  };
  try {
    return Json::parse(text, limit_depth);
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();
    Refuse("it is not valid JSON:{}", message.substr(message.find(']') + 1, 200));
  }
}

}  // namespace

std::string JsonReport(const RunRecord& run) {
  Json report;
  report["schema"] = kSchema;
  report["verdict"] = Name(run.Outcome());
  if (!run.stopped.empty()) report["stopped"] = true;
  if (!run.stopped.empty()) report["error"] = run.stopped;
  report["run"] = OriginJson(run.origin);
  report["coverage"] = CoverageJson(run.coverage);
  if (!run.warnings.empty()) report["warnings"] = run.warnings;
  report["findings"] = Json::array();
  for (const RunFinding& finding : run.findings) {
    Json& entry = report["findings"].emplace_back();
    entry["summary"] = finding.summary;
    entry["cases"] = finding.cases;
    if (!finding.evidence.empty()) entry["evidence"] = finding.evidence;
    if (!finding.fault.empty()) entry["fault"] = finding.fault;
    if (!finding.path.empty()) entry["path"] = finding.path;
    if (!finding.rerun.empty()) entry["rerun"] = finding.rerun;
    if (!finding.profile.empty()) entry["profile"] = finding.profile;
  }
  report["cases"] = Json::array();
  for (const CaseResult& result : run.results) report["cases"].push_back(CaseJson(result));
  return Dump(report);
}

RunRecord ParseJsonReport(std::string_view text) {
  const Json report = ParseJson(text);
  const Json* cases = Find(report, "cases");
  if (Find(report, "schema") == nullptr || cases == nullptr || !cases->is_array()) {
    Refuse("it is not a report of `lastbit verify --json`, which has 'schema' and 'cases'");
  }
  if (const double schema = NumberAt(report, "schema"); schema != kSchema) {
    Refuse("it has schema {}, but this lastbit reads schema {}", schema, kSchema);
  }
  RunRecord run;
  run.origin = ReadOrigin(Find(report, "run"));
  run.stopped = WordAt(report, "error");
  for (const Json& entry : *cases) {
    try {
      run.results.push_back(ReadCase(entry));
    } catch (const InputError& error) {
      Refuse("case {}: {}", run.results.size() + 1, error.what());
    }
  }
  return run;
}

std::string JsonDiffReport(const DiffRecord& diff) {
  Json report;
  report["schema"] = kSchema;
  report["verdict"] = Name(diff.Outcome());
  if (!diff.stopped.empty()) report["error"] = diff.stopped;
  report["run"] = OriginJson(diff.origin);
  report["old"] = OriginJson(diff.before);
  report["new"] = OriginJson(diff.after);
  report["changes"] = Json::array();
  for (const CaseChange& one : diff.changes) {
    Json& entry = report["changes"].emplace_back();
    entry["name"] = one.name;
    entry["change"] = Name(one.change);
    entry["message"] = one.message;
  }
  return Dump(report);
}

}  // namespace lastbit
