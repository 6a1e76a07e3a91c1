// The faults of all ops, by name.
#pragma once

#include "verify/faults/fault.h"

namespace lastbit {

// Each once, although one may serve several ops.
std::vector<const FaultModel*> FaultModels();

// Refuses an op that has no faults.
const FaultModel& FaultModelOf(std::string_view op);

struct CatalogueEntry {
  const FaultModel* model;
  PlantedFault planted;
};

// Every fault in its default variant. A name occurs once for each model that has it.
std::vector<CatalogueEntry> Catalogue();

// `spelling` is "name" or "name:variant". An unknown one is refused with the nearest known.
CatalogueEntry FindFault(std::string_view spelling);
PlantedFault FindFault(std::string_view spelling, std::string_view op);

// The fault in each of its variants, the default first.
std::vector<PlantedFault> VariantsOf(const Fault& fault);

// The names of the tensors that are in both cases, but with other bytes.
std::vector<std::string> ChangedTensors(const Case& a, const Case& b);

}  // namespace lastbit
