// A map that keeps the most recently used of its values, for any number of threads.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_map>

namespace elemwise {

template <class Value>
class Recent {
 public:
  using Pointer = std::shared_ptr<Value>;

  explicit Recent(size_t capacity) : capacity_(capacity) {}

  // Values are made and destroyed outside the lock, as either may take long.
  // Threads that miss together each make one, and all get the first that was finished. Without
  // `may_drop` the map grows past its capacity, until a later miss.
  template <class Make>
  Pointer get(const std::string& key, Make make, bool may_drop = true) {
    if (const std::lock_guard lock(mutex_); const Pointer found = find(key)) return found;
    Entries made{{key, make()}}, dropped;
    const std::lock_guard lock(mutex_);
    if (const Pointer found = find(key)) return found;
    entries_.splice(entries_.begin(), made);
    index_.emplace(entries_.front().first, entries_.begin());
    while (may_drop && entries_.size() > capacity_) {
      index_.erase(entries_.back().first);
      dropped.splice(dropped.end(), entries_, std::prev(entries_.end()));
    }
    return entries_.front().second;
  }

 private:
  using Entries = std::list<std::pair<std::string, Pointer>>;

  Pointer find(std::string_view key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return found->second->second;
  }

  const size_t capacity_;
  std::mutex mutex_;
  Entries entries_;  // the most recently used first
  std::unordered_map<std::string_view, typename Entries::iterator> index_;
};

}  // namespace elemwise
