#include "support/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <filesystem>
#include <system_error>

#include "support/descriptor.h"
#include "support/error.h"

namespace lastbit {
namespace {

namespace fs = std::filesystem;

[[noreturn]] void RefuseWithErrno(std::string_view action, const std::string& path) {
  const std::string reason = std::generic_category().message(errno);
  Refuse("cannot {} {}: {}", action, path, reason);
}

// Holds back Ctrl-C and its kin, so that they cannot strand a temporary file.
class DeferredSignals {
 public:
  DeferredSignals() {
    sigset_t deferred;
    sigemptyset(&deferred);
    for (const int signal : {SIGINT, SIGTERM, SIGHUP, SIGXFSZ}) sigaddset(&deferred, signal);
    pthread_sigmask(SIG_BLOCK, &deferred, &before_);
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;
  ~DeferredSignals() { pthread_sigmask(SIG_SETMASK, &before_, nullptr); }

 private:
  sigset_t before_{};
};

// A write that meets a page not yet mapped falls back to small pages, which makes it three times as
// slow, and mapping the file later five times. This is only advice, and may fail.
void MapPagesOf([[maybe_unused]] std::string_view bytes) {
#ifdef MADV_POPULATE_READ
  const size_t before = reinterpret_cast<uintptr_t>(bytes.data()) % getpagesize();
  madvise(const_cast<char*>(bytes.data()) - before, before + bytes.size(), MADV_POPULATE_READ);
#endif
}

bool WriteAll(int descriptor, std::string_view bytes) {
  constexpr size_t kPiece = size_t{256} << 10;
  while (!bytes.empty()) {
    const off_t offset = std::max<off_t>(lseek(descriptor, 0, SEEK_CUR), 0);
    const std::string_view piece = bytes.substr(0, kPiece - offset % kPiece);
    MapPagesOf(piece);
    const ssize_t written = write(descriptor, piece.data(), piece.size());
    if (written < 0 && errno != EINTR) return false;
    bytes.remove_prefix(std::max<ssize_t>(written, 0));
  }
  return true;
}

bool WritePieces(const std::string& path, int flags, std::span<const std::string_view> pieces) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CLOEXEC | flags, 0666));
  return file.Number() >= 0 &&
         std::all_of(pieces.begin(), pieces.end(),
                     [&](std::string_view piece) { return WriteAll(file.Number(), piece); });
}

// Something that is written to, and never replaced.
bool IsStream(const std::string& path) {
  std::error_code ignored;
  return path.starts_with("/dev/std") || path.starts_with("/dev/fd/") ||
         (Exists(path) && !fs::is_regular_file(path, ignored));
}

// Writing through a symbolic link replaces what it points to.
std::string FinalTarget(const std::string& path) {
  return Exists(path) ? fs::canonical(path).string() : path;
}

// `create` makes the whole file under a temporary name, or sets errno and returns false.
template <typename Create>
void Replace(const std::string& path, const Create& create) {
  const std::string target = FinalTarget(path);
  const std::string temporary = Text("{}.{}.part", target, getpid());
  const DeferredSignals deferred;
  if (create(temporary) && rename(temporary.c_str(), target.c_str()) == 0) return;
  const int cause = errno;
  unlink(temporary.c_str());
  errno = cause;
  RefuseWithErrno("write", path);
}

}  // namespace

SharedBytes MapFile(const std::string& path) {
  // O_NONBLOCK: opening a pipe by mistake must not hang.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat status {};
  if (file.Number() < 0 || fstat(file.Number(), &status) != 0) RefuseWithErrno("read", path);
  if (!S_ISREG(status.st_mode)) Refuse("cannot read {}: it is not a regular file", path);
  const auto size = static_cast<size_t>(status.st_size);
  if (size == 0) return {};
  void* start = mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file.Number(), 0);
  if (start == MAP_FAILED) RefuseWithErrno("map", path);  // NOLINT(performance-no-int-to-ptr)
#ifdef MADV_HUGEPAGE
  madvise(start, size, MADV_HUGEPAGE);  // What is read in large pages is far quicker to map.
#endif
  return {{static_cast<const std::byte*>(start), size},
          std::shared_ptr<void>(start, [size](void* mapped) { munmap(mapped, size); })};
}

std::string ReadTextFile(const std::string& path) {
  constexpr size_t kLargestText = size_t{256} << 20;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const SharedBytes file = MapFile(path);
  if (file.bytes.size() > kLargestText) Refuse("cannot read {}: it is over 256 MiB", path);
  std::string_view text(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  return std::string(text);
}

std::unique_ptr<PendingFile> PendingFile::Open([[maybe_unused]] const std::string& path) {
#ifdef O_TMPFILE
  if (!IsStream(path) && IsFolder("/proc/self/fd")) {
    const std::string folder = RelativeTo(FinalTarget(path), ".");
    const int descriptor = open(folder.c_str(), O_TMPFILE | O_WRONLY | O_CLOEXEC, 0666);
    if (descriptor >= 0) return std::unique_ptr<PendingFile>(new PendingFile(path, descriptor));
  }
#endif
  return nullptr;
}

PendingFile::~PendingFile() { close(descriptor_); }

void PendingFile::Write(size_t offset, std::string_view bytes) {
#ifdef FALLOC_FL_KEEP_SIZE
  // Quicker than growing the file a piece at a time. A full disk is reported by the write.
  fallocate(descriptor_, FALLOC_FL_KEEP_SIZE, static_cast<off_t>(offset), std::ssize(bytes));
#endif
  if (lseek(descriptor_, static_cast<off_t>(offset), SEEK_SET) < 0 ||
      !WriteAll(descriptor_, bytes)) {
    RefuseWithErrno("write", path_);
  }
}

void PendingFile::Publish() {
  const std::string self = Text("/proc/self/fd/{}", descriptor_);
  Replace(path_, [&](const std::string& temporary) {
    unlink(temporary.c_str());
    return linkat(AT_FDCWD, self.c_str(), AT_FDCWD, temporary.c_str(), AT_SYMLINK_FOLLOW) == 0;
  });
}

void WriteFile(const std::string& path, std::span<const std::string_view> pieces) {
  if (IsStream(path)) {
    if (!WritePieces(path, O_APPEND, pieces)) RefuseWithErrno("write", path);
    return;
  }
  Replace(path, [&](const std::string& temporary) {
    return WritePieces(temporary, O_CREAT | O_TRUNC, pieces);
  });
}

void WriteFile(const std::string& path, std::string_view content) {
  WriteFile(path, std::span(&content, 1));
}

bool IsFolder(const std::string& path) {
  std::error_code ignored;
  return fs::is_directory(path, ignored);
}

bool Exists(const std::string& path) {
  std::error_code ignored;
  return fs::exists(path, ignored);
}

void MakeFolders(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  if (error) Refuse("cannot create the folder {}: {}", path, error.message());
}

std::vector<std::string> ListFiles(const std::string& folder, std::string_view extension) {
  std::vector<std::string> paths;
  std::error_code error;
  for (fs::recursive_directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const std::string path = entry->path().string();
    if (path.ends_with(extension) && !IsFolder(path)) paths.push_back(path);
  }
  if (error) Refuse("cannot list {}: {}", folder, error.message());
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string Stem(const std::string& path) { return fs::path(path).stem().string(); }

std::string RelativeTo(const std::string& origin, const std::string& path) {
  return (fs::path(origin).parent_path() / path).string();
}

}  // namespace lastbit
