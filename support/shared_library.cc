#include "support/shared_library.h"

#include <dlfcn.h>

#include <utility>

#include "support/error.h"

namespace lastbit {

SharedLibrary::SharedLibrary(std::string path)
    : path_(std::move(path)), handle_(dlopen(path_.c_str(), RTLD_NOW | RTLD_LOCAL)) {
  if (handle_ == nullptr) Refuse("{}", dlerror());
}

void* SharedLibrary::Address(const char* name) const { return dlsym(handle_, name); }

void* SharedLibrary::RequireAddress(const char* name) const {
  void* address = Address(name);
  if (address == nullptr) Refuse("{} does not export {}", path_, name);
  return address;
}

}  // namespace lastbit
