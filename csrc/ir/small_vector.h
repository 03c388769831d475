// A vector that stays off the heap while it is short: allocations were a tenth of a small call.
// c10 has one, but the engine also builds without torch, for emulators and sanitizers.
#pragma once

#include <algorithm>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <type_traits>

namespace elemwise {

template <class T, size_t kInline = 16>
class SmallVector {
  static_assert(std::is_trivially_copyable_v<T>);

 public:
  SmallVector() {}
  explicit SmallVector(size_t count) {
    reserve(count);
    std::uninitialized_value_construct_n(data_, size_ = count);
  }
  SmallVector(const SmallVector& other) { assign(other.data_, other.size_); }
  SmallVector& operator=(const SmallVector& other) {
    if (this != &other) assign(other.data_, other.size_);
    return *this;
  }
  SmallVector& operator=(std::initializer_list<T> items) {
    assign(items.begin(), items.size());
    return *this;
  }

  void push_back(T item) {
    if (size_ == capacity_) reserve(2 * capacity_);
    data_[size_++] = item;
  }

  // Copying a struct that was just written field by field stalls the processor, so this builds the
  // item where it stays. No argument may refer to an item.
  template <class... Fields>
  T& emplace_back(const Fields&... fields) {
    if (size_ == capacity_) reserve(2 * capacity_);
    return *new (data_ + size_++) T{fields...};
  }

  void pop_back() { --size_; }

  void resize_uninitialised(size_t count) {
    reserve(count);
    size_ = count;
  }

  size_t size() const { return size_; }
  T* begin() { return data_; }
  T* end() { return data_ + size_; }
  const T* begin() const { return data_; }
  const T* end() const { return data_ + size_; }
  T& operator[](size_t index) { return data_[index]; }
  const T& operator[](size_t index) const { return data_[index]; }

 private:
  void reserve(size_t capacity) {
    if (capacity <= capacity_) return;
    std::unique_ptr<T[]> larger(new T[capacity]);
    std::copy_n(data_, size_, larger.get());
    heap_ = std::move(larger);
    data_ = heap_.get();
    capacity_ = capacity;
  }

  void assign(const T* items, size_t count) {
    reserve(count);
    std::copy_n(items, size_ = count, data_);
  }

  alignas(T) char inline_[kInline * sizeof(T)];
  T* data_ = reinterpret_cast<T*>(inline_);
  size_t size_ = 0, capacity_ = kInline;
  std::unique_ptr<T[]> heap_;
};

}  // namespace elemwise
