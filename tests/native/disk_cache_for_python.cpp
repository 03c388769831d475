// Lets test_cuda_cache.py give the disk cache a bound and a compiler of its own, through ctypes.
#include "cuda/disk_cache.h"

// The content of a key is the key, filled up to 1,000 bytes.
extern "C" void fetch(const char* folder, long most_bytes, const char* key, void (*on_miss)(),
                      char* content) {
  elemwise::cuda::through_disk_cache(folder, most_bytes, key, [&] {
    on_miss();
    return (key + std::string(1000, ' ')).substr(0, 1000);
  }).copy(content, 1001);
}
