// Identifying a live kernel: probes find its recipe, and the quick suite confirms it.
#pragma once

#include <functional>
#include <memory>

#include <string>
#include <vector>

#include "verify/identify/findings.h"
#include "verify/run/open_kernel.h"

namespace lastbit {

using KernelOpener =
    std::function<std::unique_ptr<Kernel>(const KernelOptions& flags, int threads)>;

// `name` is the kernel's in the profile. Fills in `provenance`, and `notes` with sentences for the
// report.
Identification IdentifyLive(const std::string& name, const KernelOpener& open,
                            const KernelOptions& flags, const IdentifySettings& settings,
                            Provenance& provenance, std::vector<std::string>& notes);

}  // namespace lastbit
