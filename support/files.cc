#include "support/files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <deque>
#include <filesystem>
#include <set>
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
  // A network file system reports a full disk only when a descriptor is closed.
  return file.Number() >= 0 &&
         std::all_of(pieces.begin(), pieces.end(),
                     [&](std::string_view piece) { return WriteAll(file.Number(), piece); }) &&
         close(dup(file.Number())) == 0;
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
  static std::atomic<int> count = 0;
  const std::string temporary = RelativeTo(target, Text(".lastbit-{}-{}.part", getpid(), count++));
  const DeferredSignals deferred;
  if (create(temporary)) {
    struct stat old {};
    if (stat(target.c_str(), &old) == 0) chmod(temporary.c_str(), old.st_mode & 0777);
    if (rename(temporary.c_str(), target.c_str()) == 0) return;
  }
  const int cause = errno;
  unlink(temporary.c_str());
  errno = cause;
  RefuseWithErrno("write", path);
}

// Whether `link` leads to a folder that holds `folder`, and so much else besides.
bool IsAbove(const fs::path& link, const fs::path& folder) {
  std::error_code ignored;
  const fs::path outer = fs::canonical(link, ignored);
  const fs::path inner = fs::canonical(folder, ignored);
  return std::mismatch(outer.begin(), outer.end(), inner.begin(), inner.end()).first == outer.end();
}

// `text` starts with a byte-order mark. Windows PowerShell saves text so.
std::string FromUtf16(std::string_view text, const std::string& path) {
  const size_t high = text.front() == '\xFE' ? 0 : 1;
  std::u16string units;
  for (size_t i = 2; i + 1 < text.size(); i += 2) {
    units += static_cast<char16_t>(static_cast<uint8_t>(text[i + high]) << 8 |
                                   static_cast<uint8_t>(text[i + 1 - high]));
  }
  if (text.size() % 2 != 0) Refuse("cannot read {}: it starts as UTF-16 text, but is cut", path);
  try {
    // The standard library's one converter that is not deprecated.
    const std::u8string converted = fs::path(units).u8string();
    return {converted.begin(), converted.end()};
  } catch (const fs::filesystem_error&) {
    Refuse("cannot read {}: it starts as UTF-16 text, but is damaged", path);
  }
}

}  // namespace

std::string ReadTextFile(const std::string& path) {
  constexpr size_t kLargestText = size_t{256} << 20;
  constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
  const SharedBytes file = MapFile(path);
  if (file.bytes.size() > kLargestText) Refuse("cannot read {}: it is over 256 MiB", path);
  std::string_view text(reinterpret_cast<const char*>(file.bytes.data()), file.bytes.size());
  if (text.starts_with(kByteOrderMark)) text.remove_prefix(kByteOrderMark.size());
  const bool utf16 = text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF");
  std::string copy = utf16 ? FromUtf16(text, path) : std::string(text);
  RequireUnchanged(file.owner.get());
  return copy;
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
  if (const std::unique_ptr<PendingFile> file = PendingFile::Open(path)) {
    size_t offset = 0;
    for (const std::string_view piece : pieces) {
      file->Write(offset, piece);
      offset += piece.size();
    }
    return file->Publish();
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
  std::set<std::pair<dev_t, ino_t>> visited;
  // Links wait at the back, so that a folder is listed under its own name if it has one here.
  for (std::deque<fs::path> waiting = {folder}; !waiting.empty();) {
    const fs::path current = std::move(waiting.front());
    waiting.pop_front();
    struct stat status {};
    if (stat(current.c_str(), &status) != 0) RefuseWithErrno("list", current);
    if (!visited.emplace(status.st_dev, status.st_ino).second) continue;
    std::error_code error;
    for (fs::directory_iterator entry(current, error), end; !error && entry != end;
         entry.increment(error)) {
      const fs::path& path = entry->path();
      const std::string name = path.filename();
      if (IsFolder(path)) {
        const bool is_link = entry->is_symlink(error);
        if (is_link && IsAbove(path, folder)) continue;
        waiting.insert(is_link ? waiting.end() : waiting.begin(), path);
      } else if (name.ends_with(extension) && !name.starts_with("._")) {  // Those are macOS's.
        paths.push_back(path);
      }
    }
    if (error) Refuse("cannot list {}: {}", current.string(), error.message());
  }
  std::sort(paths.begin(), paths.end());
  return paths;
}

std::string Stem(const std::string& path) { return fs::path(path).stem().string(); }

std::string RelativeTo(const std::string& origin, const std::string& path) {
  return (fs::path(origin).parent_path() / path).string();
}

}  // namespace lastbit
