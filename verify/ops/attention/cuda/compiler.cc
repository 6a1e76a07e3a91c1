#include "verify/ops/attention/cuda/compiler.h"

#include <cstdlib>
#include <fstream>
#include <memory>
#include <sstream>
#include <vector>

#include "support/error.h"
#include "support/files.h"
#include "support/shared_library.h"
#include "verify/engine/digest.h"

namespace lastbit::cuda {
namespace {

// The kernels are C++20.
constexpr int kOldestRelease = 12;

SharedLibrary LoadNvrtc(const CompilerChoice& choice) {
  std::vector<std::string> prefixes;
  std::istringstream folders(choice.folders);
  for (std::string folder; std::getline(folders, folder, ':');) prefixes.push_back(folder + '/');
  prefixes.insert(prefixes.end(), {"", "/usr/local/cuda/lib64/"});
  for (const std::string& prefix : prefixes) {
    for (int release = choice.newest_release; release >= kOldestRelease; --release) {
      try {
        const SharedLibrary nvrtc(Text("{}libnvrtc.so.{}", prefix, release));
        // It asks the loader for this one by name, which does not look beside it.
        int major = 0;
        int minor = 0;
        nvrtc.Require<int(int*, int*)>("nvrtcVersion")(&major, &minor);
        const std::string builtins = Text("{}libnvrtc-builtins.so.{}.{}", prefix, major, minor);
        if (!prefix.empty() && Exists(builtins)) SharedLibrary{builtins};
        return nvrtc;
      } catch (const InputError&) {
        continue;
      }
    }
  }
  Refuse(
      "it needs NVRTC, from CUDA {} up to the driver's {}, and found none. PyTorch's CUDA wheels "
      "and the "
      "package nvidia-cuda-nvrtc have it; or name its folder in LASTBIT_NVRTC",
      kOldestRelease, choice.newest_release);
}

std::vector<std::string> OptionsFor(int architecture) {
  // As on the CPU, no product may be fused with a sum. Warning 161 is for the CPU's pragmas.
  return {"--std=c++20", "--device-as-default-execution-space", "--fmad=false",
          "--diag-suppress=161", Text("--gpu-architecture=sm_{}", architecture)};
}

std::string DigestOf(std::string_view text) {
  Digest digest;
  digest.Add(text);
  return digest.Hex();
}

// Empty if the user has no home.
std::string CacheFolder() {
  const char* cache = std::getenv("XDG_CACHE_HOME");
  if (cache != nullptr && *cache != '\0') return Text("{}/lastbit", cache);
  const char* home = std::getenv("HOME");
  return home != nullptr && *home != '\0' ? Text("{}/.cache/lastbit", home) : "";
}

}  // namespace

std::string Compile(const CompilerChoice& choice) {
  const SharedLibrary nvrtc = LoadNvrtc(choice);
  const auto call = [&]<typename... Arguments>(const char* function, Arguments... arguments) {
    return nvrtc.Require<int(Arguments...)>(function)(arguments...);
  };
  std::vector<const char*> names;
  std::vector<const char*> texts;
  for (const auto& [name, text] : JudgeSources()) {
    names.push_back(name);
    texts.push_back(text);
  }
  void* program = nullptr;
  if (call("nvrtcCreateProgram", &program, texts[0], names[0], static_cast<int>(names.size() - 1),
           texts.data() + 1, names.data() + 1) != 0) {
    Refuse("NVRTC could not start");
  }
  const std::shared_ptr<void> owner(program, [&](void* own) { call("nvrtcDestroyProgram", &own); });
  const auto output = [&](const std::string& what) {
    size_t size = 0;
    call(Text("nvrtcGet{}Size", what).c_str(), program, &size);
    std::string bytes(size, '\0');
    call(Text("nvrtcGet{}", what).c_str(), program, bytes.data());
    return bytes;
  };
  const std::vector<std::string> options = OptionsFor(choice.architecture);
  std::vector<const char*> words;
  for (const std::string& option : options) words.push_back(option.c_str());
  if (call("nvrtcCompileProgram", program, static_cast<int>(words.size()), words.data()) != 0) {
    Refuse("NVRTC could not compile it: {:.2000}", output("ProgramLog").c_str());
  }
  return output("CUBIN");
}

// A file holds the code's digest and then the code, since a driver may crash on a damaged one.
std::string CompileOnce(const CompilerChoice& choice) {
  const std::string folder = CacheFolder();
  if (folder.empty()) return Compile(choice);
  Digest key;
  key.Add(choice.newest_release);
  for (const std::string& option : OptionsFor(choice.architecture)) key.Add(option);
  for (const SourceFile& file : JudgeSources()) key.Add(std::string_view(file.text));
  const std::string path = Text("{}/judge-{}", folder, key.Hex());

  std::string digest(DigestOf("").size(), '\0');
  std::ifstream kept(path, std::ios::binary);
  kept.read(digest.data(), std::ssize(digest));
  std::ostringstream rest;
  rest << kept.rdbuf();
  if (DigestOf(rest.view()) == digest) return rest.str();

  std::string code = Compile(choice);
  try {
    MakeFolders(folder);
    WriteFile(path, DigestOf(code) + code);
  } catch (const InputError&) {
    return code;  // The next process compiles again.
  }
  return code;
}

}  // namespace lastbit::cuda
