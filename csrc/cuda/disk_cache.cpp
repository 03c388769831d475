#include "cuda/disk_cache.h"

#include <c10/util/hash.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <fstream>

namespace elemwise::cuda {
namespace {

namespace fs = std::filesystem;

constexpr size_t kDigestLength = 40;
// The first release's entries are never read, but they count towards the bound and so age out.
constexpr size_t kOldDigestLength = 64;
constexpr const char* kExtension = ".cubin";

std::string digest(const std::string& bytes) { return c10::sha1(bytes).str(); }

// With the name in its checksum, a whole entry under another's name is refused too.
std::string entry_of(const fs::path& path, const std::string& content) {
  return digest(path.filename().string() + content) + content;
}

std::string read(const fs::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  return bytes.str();
}

// Readers see the old file or the new one, never a part.
void replace(const fs::path& path, const std::string& bytes) {
  std::error_code error;
  if (fs::create_directories(path.parent_path(), error))
    fs::permissions(path.parent_path(), fs::perms::owner_all, error);
  std::string draft = path.string() + ".XXXXXX";
  const int file = mkstemp(draft.data());
  if (file < 0) return;
  const bool is_whole = write(file, bytes.data(), bytes.size()) == ssize_t(bytes.size());
  if (close(file) != 0 || !is_whole || rename(draft.c_str(), path.c_str()) != 0)
    unlink(draft.c_str());
}

// The folder may hold a user's files too.
bool is_entry(const fs::path& path) {
  const std::string name = path.stem();
  return path.extension() == kExtension &&
         (name.size() == kDigestLength || name.size() == kOldDigestLength) &&
         name.find_first_not_of("0123456789abcdef") == name.npos;
}

// Others may be pruning at the same time, so any file may vanish.
void prune(const fs::path& folder, uintmax_t most_bytes) {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> entries;
  std::error_code error, vanished;
  for (fs::directory_iterator at(folder, error), end; at != end; at.increment(error)) {
    if (!is_entry(*at)) continue;
    const uintmax_t size = at->file_size(vanished);
    if (!vanished) entries.emplace_back(at->last_write_time(vanished), size, *at);
  }
  std::sort(entries.rbegin(), entries.rend());
  uintmax_t total = 0;
  for (const auto& [used, size, path] : entries) {
    if ((total += size) > most_bytes) fs::remove(path, vanished);
  }
}

// Pruning lists the whole folder, which can take as long as a compile. So it follows a process's
// first entry, and then each 64th of the bound that the process writes.
bool is_time_to_prune(uintmax_t new_bytes, uintmax_t most_bytes) {
  static std::atomic<uintmax_t> written{0};
  const uintmax_t before = written.fetch_add(new_bytes), step = most_bytes / 64 + 1;
  return before == 0 || before / step != (before + new_bytes) / step;
}

}  // namespace

std::string through_disk_cache(const fs::path& folder, uintmax_t most_bytes, const std::string& key,
                               const std::function<std::string()>& make) {
  const fs::path path = folder / (digest(key) + kExtension);
  const std::string entry = read(path);
  std::string content = entry.substr(std::min(entry.size(), kDigestLength));
  if (entry == entry_of(path, content)) {
    std::error_code read_only;
    // For prune(): many file systems keep no access times.
    fs::last_write_time(path, fs::file_time_type::clock::now(), read_only);
    return content;
  }
  content = make();
  replace(path, entry_of(path, content));
  if (is_time_to_prune(kDigestLength + content.size(), most_bytes)) prune(folder, most_bytes);
  return content;
}

}  // namespace elemwise::cuda
