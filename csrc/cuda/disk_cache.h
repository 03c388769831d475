// Keeps compiled kernels in a folder that any number of threads and processes share.
#pragma once

#include <filesystem>
#include <functional>
#include <string>

namespace elemwise::cuda {

// What is stored for `key`, if it is there and intact. Otherwise it is made and stored. The least
// recently used entries past `most_bytes` are deleted before a process has added a 64th of that. A
// folder that cannot be written only costs time.
std::string through_disk_cache(const std::filesystem::path& folder, uintmax_t most_bytes,
                               const std::string& key, const std::function<std::string()>& make);

}  // namespace elemwise::cuda
