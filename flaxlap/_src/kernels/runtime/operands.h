// Reads and checks a custom call's buffers, by the convention that op.py describes.
#ifndef FLAXLAP_KERNELS_OPERANDS_H_
#define FLAXLAP_KERNELS_OPERANDS_H_

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>

#include "flaxlap/_src/kernels/runtime/batched.h"
#include "xla/ffi/api/ffi.h"

namespace flaxlap {

namespace ffi = xla::ffi;

// The size of an axis. It takes the first size that it meets, and later ones must equal that.
struct Size {
  int64_t* value;
  bool or_one = false;
  Size(int64_t& size) : value(&size) {}
};

// Hands out operands by name, and results in order. After a mismatch, error() says what it was.
template <class T>
class Reader {
 public:
  Reader(const char* op, ffi::RemainingArgs args, ffi::RemainingRets results, std::string_view names,
         int first_result_rank)
      : op_(op), args_(args), results_(results), names_(names) {
    if (first_result_rank == kAnyRank) return;
    auto first = results_.get<ffi::AnyBuffer>(0);
    if (!first.has_value()) {
      Fail("results", "are missing");
      return;
    }
    auto dims = first.value()->dimensions();
    const int rank = static_cast<int>(dims.size()) - first_result_rank;
    if (rank < 0 || rank > kMaxBatchRank) {
      Fail("first result", "has the wrong rank");
      return;
    }
    batch_.rank = rank;
    for (int axis = 0; axis < rank; ++axis) batch_.sizes[axis] = dims[axis];
  }

  // Marks an axis that has the given size, or the size 1 if the operand is shared along it.
  static Size OrOne(int64_t& size) {
    Size result(size);
    result.or_one = true;
    return result;
  }

  template <class U = T>
  Batched<const U> Optional(const char* name, std::initializer_list<Size> core) {
    const std::optional<size_t> position = Position(name);
    if (!position) return {};
    ++args_read_;
    auto buffer = args_.get<ffi::AnyBuffer>(*position);
    if (buffer.has_value()) return Check<const U>(name, buffer.value(), core, /*may_share=*/true);
    Fail(name, "is missing");
    return {};
  }

  template <class U = T>
  Batched<const U> Required(const char* name, std::initializer_list<Size> core) {
    if (!Position(name)) Fail(name, "is missing");
    return Optional<U>(name, core);
  }

  Batched<T> Result(const char* name, std::initializer_list<Size> core) {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    if (buffer.has_value()) return Check<T>(name, *buffer.value(), core, /*may_share=*/false);
    Fail(name, "is missing");
    return {};
  }

  // Returns the elements of the next buffer and their number. This serves a call with any number of buffers.
  template <class U>
  std::pair<U*, int64_t> NextOperand() {
    auto buffer = args_.get<ffi::AnyBuffer>(args_read_++);
    if (!Expect(buffer.has_value(), "an operand", "is missing")) return {};
    return Flat<U>("an operand", buffer.value());
  }

  std::pair<T*, int64_t> NextResult() {
    auto buffer = results_.get<ffi::AnyBuffer>(next_result_++);
    if (!Expect(buffer.has_value(), "a result", "is missing")) return {};
    return Flat<T>("a result", *buffer.value());
  }

  bool Expect(bool condition, const char* name, const char* problem) {
    if (!condition) Fail(name, problem);
    return condition;
  }

  Batch batch() const { return batch_; }

  ffi::Error error() {
    Expect(args_read_ == args_.size() && next_result_ == results_.size(), "buffers", "are too many");
    return problem_ ? ffi::Error::InvalidArgument(*problem_) : ffi::Error::Success();
  }

 private:
  std::optional<size_t> Position(std::string_view name) const {
    for (size_t start = 0, position = 0; start < names_.size(); ++position) {
      const size_t stop = std::min(names_.find(' ', start), names_.size());
      if (names_.substr(start, stop - start) == name) return position;
      start = stop + 1;
    }
    return std::nullopt;
  }

  void Fail(const char* name, const char* problem) {
    if (!problem_) problem_ = std::string("flaxlap_") + op_ + ": " + name + " " + problem;
  }

  template <class U>
  static constexpr ffi::DataType TypeOf() {
    if (std::is_same_v<U, const int32_t>) return ffi::S32;
    return sizeof(U) == 1 ? ffi::PRED : sizeof(U) == 4 ? ffi::F32 : ffi::F64;
  }

  template <class U>
  std::pair<U*, int64_t> Flat(const char* name, ffi::AnyBuffer buffer) {
    if (!Expect(buffer.element_type() == TypeOf<const U>(), name, "has the wrong dtype")) return {};
    return {static_cast<U*>(buffer.untyped_data()), buffer.element_count()};
  }

  template <class U>
  Batched<U> Check(const char* name, ffi::AnyBuffer buffer, std::initializer_list<Size> core,
                   bool may_share) {
    auto dims = buffer.dimensions();
    Expect(buffer.element_type() == TypeOf<U>(), name, "has the wrong dtype");
    Expect(dims.size() == batch_.rank + core.size(), name, "has the wrong rank");
    Expect(buffer.element_count() > 0, name, "is empty");
    if (problem_) return {};
    Batched<U> out;
    int64_t stride = 1;
    int axis = batch_.rank;
    for (const Size& size : core) {
      const int64_t found = dims[axis++];
      if (size.or_one && found == 1) {
        out.shared = true;
      } else {
        if (*size.value == 0) *size.value = found;
        Expect(*size.value == found, name, "has the wrong shape");
      }
      stride *= found;
    }
    for (axis = batch_.rank - 1; axis >= 0; --axis) {
      Expect(dims[axis] == batch_.sizes[axis] || (may_share && dims[axis] == 1), name,
             "has the wrong batch shape");
      out.strides[axis] = dims[axis] == 1 ? 0 : stride;
      stride *= dims[axis];
    }
    out.data = static_cast<U*>(buffer.untyped_data());
    return out;
  }

  const char* op_;
  ffi::RemainingArgs args_;
  ffi::RemainingRets results_;
  std::string_view names_;
  size_t args_read_ = 0, next_result_ = 0;
  Batch batch_;
  std::optional<std::string> problem_;
};

// Tells whether the call is in float64. Any dtype other than that and float32 then fails the reader's check.
inline bool IsDouble(ffi::RemainingRets results) {
  auto first = results.get<ffi::AnyBuffer>(0);
  return first.has_value() && first.value()->element_type() == ffi::F64;
}

}  // namespace flaxlap

#endif  // FLAXLAP_KERNELS_OPERANDS_H_
