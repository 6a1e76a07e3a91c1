// The judge's kernels are in the program as text, and NVRTC compiles them on first use. PyTorch's
// CUDA wheels bring it along, so no toolkit is needed.
#pragma once

#include <span>
#include <string>

namespace lastbit::cuda {

struct SourceFile {
  const char* name;
  const char* text;
};

// The program, and then what it includes. cmake/CudaJudge.cmake defines this.
std::span<const SourceFile> JudgeSources();

struct CompilerChoice {
  int architecture;    // 90 for Hopper.
  int newest_release;  // Of CUDA, whose code the driver can load: 12 or 13.
  // Where to look for NVRTC before the loader's own places, with colons between.
  std::string folders;
};

// Machine code. Refuses if there is no NVRTC.
std::string Compile(const CompilerChoice& choice);

// The same, by way of the user's cache folder.
std::string CompileOnce(const CompilerChoice& choice);

}  // namespace lastbit::cuda
