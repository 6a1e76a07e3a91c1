// Cases as safetensors files.
#pragma once

#include <string>

#include "emulator/case/case.h"
#include "support/files.h"

namespace lastbit {

inline constexpr std::string_view kCaseExtension = ".safetensors";

// The tensors point into `file`, and each is checked to lie inside it.
Case ParseCase(const SharedBytes& file);

// Maps the file. The case is named after its stem.
Case LoadCase(const std::string& path);

void SaveCase(const Case& saved, const std::string& path);

}  // namespace lastbit
