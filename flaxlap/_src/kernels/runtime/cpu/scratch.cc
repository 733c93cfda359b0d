#include <memory>
#include <new>

#include "flaxlap/_src/kernels/runtime/cpu/workers.h"

namespace flaxlap::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};
constexpr size_t kMostKept = 16 << 20;

struct Free {
  void operator()(char* memory) const { ::operator delete(memory, kAlignment); }
};

thread_local std::unique_ptr<char, Free> memory;
thread_local size_t capacity = 0;

void Release() {
  memory.reset();
  capacity = 0;
}

}  // namespace

char* Scratch::Reserve(size_t bytes) {
  if (bytes > capacity) {
    Release();
    memory.reset(static_cast<char*>(::operator new(bytes, kAlignment)));
    capacity = bytes;
  }
  return memory.get();
}

Scratch::~Scratch() {
#ifdef __SANITIZE_ADDRESS__
  Release();  // Each call then gets exactly what it asked for, and the sanitizer sees any overrun.
#endif
  if (capacity > kMostKept) Release();
}

}  // namespace flaxlap::cpu
