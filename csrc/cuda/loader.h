// Loads kernels, and launches them.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace elemwise::cuda {

class LoadedKernel;

// A stream of the current device, for the length of one call.
class Stream {
 public:
  explicit Stream(void* handle);

  int device() const { return device_; }
  int multiprocessors() const;

  // Gives the kernel that has this key, and compiles `source()` unless it was used lately.
  std::shared_ptr<LoadedKernel> load(const std::string& key,
                                     const std::function<std::string()>& source) const;
  void launch(LoadedKernel& kernel, const void* parameters, uint32_t blocks,
              uint32_t threads) const;

 private:
  void* const handle_;
  int device_;
  bool is_captured_;
};

}  // namespace elemwise::cuda
