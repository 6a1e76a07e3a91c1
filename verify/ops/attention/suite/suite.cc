#include "verify/ops/attention/suite/suite.h"

#include "verify/ops/attention/suite/families.h"

namespace lastbit {
namespace suite {

std::vector<int64_t> RandomLengths(Random& random, int64_t count, int64_t low, int64_t high) {
  std::vector<int64_t> lengths(count);
  for (int64_t& length : lengths) length = random.Between(low, high);
  return lengths;
}

std::string TypesLabel(const Types& types) {
  if (types.cache == types.query.name) return types.cache;
  return Text("{}-{}", types.query.name, types.cache);
}

Types TypesPreferring(const Planner& planner, const Format& query) {
  for (const Types& types : planner.AllTypes()) {
    if (types.query == query && types.cache == query.name) return types;
  }
  return planner.AllTypes().front();
}

}  // namespace suite

std::vector<Trial> AttentionSuite(const Abilities& abilities, const Contract& contract,
                                  SuiteSize size, uint64_t seed) {
  suite::Planner planner(abilities, contract, size, seed);
  if (abilities.submission) {
    suite::AddSubmissionFamily(planner);
    return planner.TakeTrials();
  }
  suite::AddNumberFamilies(planner);
  suite::AddShapeFamilies(planner);
  suite::AddMemoryFamilies(planner);
  suite::AddCrossedFamily(planner);
  suite::AddRuleFamilies(planner);
  suite::AddVllmSinkFamily(planner);
  suite::AddLargeFamilies(planner);
  suite::AddRememberedFamily(planner);
  suite::AddHeadFamilies(planner);
  suite::AddV4Family(planner);
  suite::AddPageOrderFamilies(planner);
  suite::AddSplitFamilies(planner);
  suite::AddProductionFamily(planner);
  return planner.TakeTrials();
}

}  // namespace lastbit
