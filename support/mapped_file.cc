// Files in memory, and what happens when another process changes one meanwhile.
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <mutex>
#include <system_error>

#include "support/descriptor.h"
#include "support/error.h"
#include "support/files.h"

namespace lastbit {
namespace {

// Entries are reused and never freed, so that the signal handler can walk them without a lock.
struct Mapping {
  std::atomic<uintptr_t> begin = 0;
  std::atomic<uintptr_t> end = 0;  // 0 while the entry is free.
  std::atomic<bool> lost_pages = false;
  std::string path;
  struct stat status {};
  Mapping* next = nullptr;
};

std::atomic<Mapping*> mappings = nullptr;
std::mutex mappings_mutex;
struct sigaction earlier_action;
uintptr_t page_size = 0;

Mapping* MappingAt(const void* pointer) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  for (Mapping* mapping = mappings; mapping != nullptr; mapping = mapping->next) {
    if (address < mapping->end && address >= mapping->begin) return mapping;
  }
  return nullptr;
}

// Reading past the end of a file that has shrunk raises SIGBUS. Zeros take the place of the rest,
// so that the work runs to its end and RequireUnchanged can refuse its result.
void OnBusError(int signal, siginfo_t* info, void* /*context*/) {
  if (Mapping* mapping = info->si_code > 0 ? MappingAt(info->si_addr) : nullptr) {
    const auto address = reinterpret_cast<uintptr_t>(info->si_addr);
    char* page = static_cast<char*>(info->si_addr) - address % page_size;
    mapping->lost_pages = true;
    if (mmap(page, mapping->end - address + address % page_size, PROT_READ,
             MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page) {
      return;
    }
  }
  sigaction(signal, &earlier_action, nullptr);
  raise(signal);
}

Mapping& Register(const void* start, const std::string& path, const struct stat& status) {
  const std::lock_guard lock(mappings_mutex);
  if (mappings == nullptr) {
    page_size = sysconf(_SC_PAGESIZE);
    struct sigaction action {};
    action.sa_sigaction = OnBusError;
    action.sa_flags = SA_SIGINFO;
    sigaction(SIGBUS, &action, &earlier_action);
  }
  Mapping* mapping = mappings;
  while (mapping != nullptr && mapping->end != 0) mapping = mapping->next;
  if (mapping == nullptr) {
    mapping = new Mapping;
    mapping->next = mappings;
    mappings = mapping;
  }
  mapping->path = path;
  mapping->status = status;
  mapping->lost_pages = false;
  mapping->begin = reinterpret_cast<uintptr_t>(start);
  mapping->end = mapping->begin + status.st_size;
  return *mapping;
}

// A file that was deleted, or replaced by a new one, lives on as it was.
bool WasRewritten(const Mapping& mapping) {
  const struct stat& then = mapping.status;
  struct stat now {};
  return stat(mapping.path.c_str(), &now) == 0 && now.st_dev == then.st_dev &&
         now.st_ino == then.st_ino &&
         (now.st_size != then.st_size || now.st_mtim.tv_sec != then.st_mtim.tv_sec ||
          now.st_mtim.tv_nsec != then.st_mtim.tv_nsec);
}

[[noreturn]] void RefuseToRead(const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  Refuse("cannot read {}: {}", path, reason);
}

}  // namespace

SharedBytes MapFile(const std::string& path) {
  // O_NONBLOCK: opening a pipe by mistake must not hang.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.Number() < 0 || fstat(file.Number(), &status) != 0) RefuseToRead(path);
  if (!S_ISREG(status.st_mode)) Refuse("cannot read {}: it is not a regular file", path);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.Number(), 0);
  if (start == MAP_FAILED) RefuseToRead(path);  // NOLINT(performance-no-int-to-ptr)
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);  // What is read in large pages is far quicker to map.
#endif
  const auto unmap = [size, &mapping = Register(start, path, status)](void* mapped) {
    mapping.end = 0;
    munmap(mapped, size);
  };
  return {{static_cast<const std::byte*>(start), size}, std::shared_ptr<void>(start, unmap)};
}

void RequireUnchanged(const void* owner) {
  const std::lock_guard lock(mappings_mutex);
  const Mapping* mapping = MappingAt(owner);
  if (mapping != nullptr && (mapping->lost_pages || WasRewritten(*mapping))) {
    Refuse("{} changed while it was being read", mapping->path);
  }
}

}  // namespace lastbit
