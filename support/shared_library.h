// A shared library loaded at run time.
#pragma once

#include <string>

namespace lastbit {

// It is never unloaded, because GPU runtimes leave threads and exit handlers behind.
class SharedLibrary {
 public:
  // Refuses, with the loader's reason, a library that cannot be loaded.
  explicit SharedLibrary(std::string path);

  // Null if the library has no such symbol.
  template <typename Function>
  Function* Find(const char* name) const {
    return reinterpret_cast<Function*>(Address(name));
  }

  template <typename Function>
  Function* Require(const char* name) const {
    return reinterpret_cast<Function*>(RequireAddress(name));
  }

 private:
  void* Address(const char* name) const;
  void* RequireAddress(const char* name) const;

  std::string path_;
  void* handle_;
};

}  // namespace lastbit
