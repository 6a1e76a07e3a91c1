#include "verify/report/json_report.h"

#include <cfloat>
#include <cmath>
#include <nlohmann/json.hpp>

namespace lastbit {
namespace {

using Json = nlohmann::ordered_json;

Json CaseJson(const CaseResult& result) {
  Json entry;
  entry["name"] = result.name;
  entry["verdict"] = Name(result.verdict);
  entry["tier"] = Name(result.tier);
  entry["worst_ratio"] = std::isfinite(result.worst_ratio) ? result.worst_ratio : DBL_MAX;
  entry["differing"] = result.differing;
  entry["compared"] = result.compared;
  entry["diagnosis"] = result.diagnosis;
  entry["blind_share"] = result.blind_share;
  entry["profile"] = result.profile;
  if (!result.path.empty()) entry["path"] = result.path;
  if (!result.dequantization.empty()) entry["dequantization"] = result.dequantization;
  entry["message"] = result.summary;
  entry["details"] = Json::array();
  for (const Detail& detail : result.details) {
    entry["details"].push_back(Text("{}: {}", detail.label, detail.text));
  }
  entry["notes"] = result.notes;
  return entry;
}

}  // namespace

std::string JsonReport(std::span<const CaseResult> results) {
  Json report;
  report["schema"] = 1;
  report["verdict"] = Name(RunVerdict(results));
  report["cases"] = Json::array();
  for (const CaseResult& result : results) report["cases"].push_back(CaseJson(result));
  return report.dump(2, ' ', false, Json::error_handler_t::replace) + '\n';
}

}  // namespace lastbit
