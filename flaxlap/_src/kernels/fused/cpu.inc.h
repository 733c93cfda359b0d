// Runs a program on tiles of samples. A row holds the features of each sample of the tile, one sample after
// another, each padded to the row's pitch. What the padding holds never reaches a result.

#include "flaxlap/_src/kernels/fused/functions.inc.h"

// A row in scratch memory. The stride is 0 if it holds only the present chunk, or is the same in each.
struct Place {
  int32_t offset, stride;
};

// Sample i of the chunk that starts at sample s of the tile lies at offset + s stride + i pitch.
struct Address {
  int32_t array, offset, stride, pitch;
};

// The operands of the instructions. Each follows its Opcode.
struct SumOfTerms {
  Place to;
  // The terms follow, in so many words. Each has a constant, the number of its factors, and their Places.
  int32_t pitch, words;
};
struct Application {
  Place to;
  int32_t pitch, function;
  Place a, b, c;
};
struct Move {
  Address to, from;
  int32_t count;
  int32_t repeats, adds;  // These tell whether one element is repeated, and whether the target is added to.
};
struct Reduction {
  Address to, from;
  int32_t count;
};
struct Packing {
  int32_t to, array, start, depth, columns, depth_step, column_step;
};
struct Product {
  int32_t matrix, depth, columns, pairs;  // Pairs of Places follow, each for a row and its product.
};
struct Outer {
  int32_t totals, pitch, rows, columns, pairs;  // Pairs of Places follow, each for two factors.
};

// So many rows of a panel fill half of the first-level cache.
inline constexpr int64_t kDepthBlock = (16 << 10) / (kTileVectors * kVectorBytes);
// An outer product also reads a piece of each of its left rows, so it takes fewer lines at once.
inline constexpr int64_t kOuterBlock = 64;
inline constexpr int64_t kMostLines = 1024;

template <class T>
class Machine {
 public:
  explicit Machine(const FusedCall<T>& call)
      : call_(call), program_(*call.header), arrays_(kFirstOperand + call.arrays.size()) {
    std::tie(memory_, panel_) = std::tuple_cat(scratch_.Take<T>(program_.scratch, kOuterBlock * kPanel<T>));
    arrays_[kScratch] = memory_;
    MoveTo(0);
    Execute(call.code, call.code + program_.setup, 0, program_.chunk);
  }

  void Run(int64_t group) {
    arrays_[kTotals] = call_.TotalsOf(group);
    std::fill_n(arrays_[kTotals], program_.totals, T(0));
    const int64_t stop = call_.samples * (group + 1) / call_.groups, chunk = program_.chunk,
                  parts = program_.parts;
    const int32_t* body = call_.code + program_.setup;
    for (int64_t start = call_.samples * group / call_.groups, count; start < stop; start += count) {
      // A tile's samples must be evenly spaced, so a tile of parts ends with its entry of the batch.
      const int64_t left = std::min(stop - start, parts > 1 ? parts - start % parts : stop);
      const int64_t tiles = (left + program_.tile - 1) / program_.tile;
      count = std::min(left, ((left + tiles - 1) / tiles + chunk - 1) / chunk * chunk);
      MoveTo(start);
      Execute(body, body + program_.body, 0, count);
    }
  }

 private:
  void MoveTo(int64_t sample) {
    const int64_t entry = sample / program_.parts, part = sample % program_.parts;
    for (size_t i = 0; i < call_.arrays.size(); ++i) {
      const Extent extent = call_.extents[i];
      arrays_[kFirstOperand + i] =
          call_.arrays[i] + entry * extent.batched * extent.size + part * extent.part_step;
    }
  }

  template <class Operands>
  static FLAXLAP_INLINE const Operands& Read(const int32_t*& code) {
    return *reinterpret_cast<const Operands*>(std::exchange(code, code + sizeof(Operands) / 4));
  }

  FLAXLAP_INLINE T* At(Place place, int64_t first) const {
    return memory_ + place.offset + first * place.stride;
  }
  FLAXLAP_INLINE T* At(Address a, int64_t first) const {
    return arrays_[a.array] + a.offset + first * a.stride;
  }

  // Runs instructions on `count` samples of the tile, from `first` on.
  void Execute(const int32_t* code, const int32_t* end, int64_t first, int64_t count) {
    while (code < end) {
      switch (*code++) {
        case kChunks: {
          const int32_t words = *code++;
          for (int64_t start = 0; start < count; start += program_.chunk)
            Execute(code, code + words, start, std::min<int64_t>(program_.chunk, count - start));
          code += words;
          break;
        }
        case kSum: {
          const auto& sum = Read<SumOfTerms>(code);
          SumVectors<4 * kTileVectors>(At(sum.to, first), code, code + sum.words, first, 0,
                                       count * sum.pitch);
          code += sum.words;
          break;
        }
        case kFunction: {
          const auto& f = Read<Application>(code);
          Apply(Function(f.function), At(f.to, first), At(f.a, first), At(f.b, first), At(f.c, first),
                count * f.pitch);
          break;
        }
        case kMove:
          Do(Read<Move>(code), first, count);
          break;
        case kReduce:
          Do(Read<Reduction>(code), first, count);
          break;
        case kPack:
          Do(Read<Packing>(code));
          break;
        case kProduct:
          WithLines<Product>(code, count);
          break;
        case kOuter:
          WithLines<Outer>(code, count);
          break;
      }
    }
  }

  // Sums the terms for the elements from `at` to `size`. It takes kCount vectors at a time, in registers.
  template <int kCount>
  FLAXLAP_INLINE void SumVectors(T* to, const int32_t* terms, const int32_t* end, int64_t first, int64_t at,
                                 int64_t size) {
    auto each = [](auto body) FLAXLAP_INLINE_LAMBDA {
      _Pragma("GCC unroll 16") for (int n = 0; n < kCount; ++n) body(n, n * kLanes<T>);
    };
    const T* const constants = call_.constants;
    for (; at + kCount * kLanes<T> <= size; at += kCount * kLanes<T>) {
      const T* const memory = memory_ + at;
      Vector<T> sums[kCount];
      each([&](int n, int) FLAXLAP_INLINE_LAMBDA { sums[n] = -Vector<T>{}; });
      for (const int32_t* term = terms; term < end; term += 2 + 2 * term[1]) {
        const T scale = constants[term[0]];
        auto factor = [=](int i) FLAXLAP_INLINE_LAMBDA {
          return memory + term[2 + 2 * i] + first * term[3 + 2 * i];
        };
        if (term[1] == 2) {
          const T *a = factor(0), *b = factor(1);
          each([&](int n, int i) FLAXLAP_INLINE_LAMBDA { sums[n] += scale * (Load(a + i) * Load(b + i)); });
        } else if (term[1] == 1) {
          const T* a = factor(0);
          each([&](int n, int i) FLAXLAP_INLINE_LAMBDA { sums[n] += scale * Load(a + i); });
        } else if (term[1] == 3) {
          const T *a = factor(0), *b = factor(1), *c = factor(2);
          each([&](int n, int i)
                   FLAXLAP_INLINE_LAMBDA { sums[n] += scale * (Load(a + i) * Load(b + i) * Load(c + i)); });
        } else {
          each([&](int n, int) FLAXLAP_INLINE_LAMBDA { sums[n] += scale; });
        }
      }
      each([&](int n, int i) FLAXLAP_INLINE_LAMBDA { Store(to + at + i, sums[n]); });
    }
    if constexpr (kCount > 1) {
      if (at < size) SumVectors<kCount / 2>(to, terms, end, first, at, size);
    }
  }

  __attribute__((noinline)) void Do(const Move& given, int64_t first, int64_t count) {
    const Move move = given;  // No store can alias this copy, so it stays in registers.
    T* to = At(move.to, first);
    const T* from = At(move.from, first);
    // The next chunk of an operand or a result is on its way while this one is worked on.
    const uintptr_t ahead = move.to.array >= kFirstOperand
                                ? reinterpret_cast<uintptr_t>(to) + count * move.to.pitch * sizeof(T)
                                : reinterpret_cast<uintptr_t>(from) + count * move.from.pitch * sizeof(T);
    const int64_t ahead_pitch = move.to.array >= kFirstOperand ? move.to.pitch : move.from.pitch;
    for (int64_t sample = 0; sample < count; ++sample, to += move.to.pitch, from += move.from.pitch) {
      if (move.adds) {
        ForVectors<T>(move.count, [=](int64_t i, auto) FLAXLAP_INLINE_LAMBDA {
          Store(to + i, Load(to + i) + Load(from + i));
        });
      } else if (move.repeats) {
        const Vector<T> value = Math<T>::All(*from);
        ForVectors<T>(move.count,
                      [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA { Store(to + i, value, part); });
      } else {
        ForVectors<T>(move.count, [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
          __builtin_prefetch(reinterpret_cast<const void*>(ahead + (sample * ahead_pitch + i) * sizeof(T)), 0,
                             2);
          Store(to + i, Load(from + i, part), part);
        });
      }
    }
  }

  void Do(const Reduction reduction, int64_t first, int64_t count) {
    for (int64_t sample = 0; sample < count; ++sample) {
      const T* from = At(reduction.from, first) + sample * reduction.from.pitch;
      Vector<T> total = {};
      ForVectors<T>(reduction.count,
                    [&](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA { total += Load(from + i, part); });
      Store(At(reduction.to, first) + sample * reduction.to.pitch, Math<T>::All(Sum<T>(total)));
    }
  }

  // Copies a matrix panel by panel, each as wide as its columns need.
  void Do(const Packing p) {
    for (int64_t column = 0; column < p.columns; column += kPanel<T>) {
      const int64_t columns = std::min<int64_t>(kPanel<T>, p.columns - column), width = Padded<T>(columns);
      const T* from = arrays_[p.array] + p.start + column * p.column_step;
      T* to = memory_ + p.to + column * p.depth;
      if (p.column_step == 1) {
        for (int64_t k = 0; k < p.depth; ++k) CopyPadded(from + k * p.depth_step, columns, to + k * width);
        continue;
      }
      if (width != columns) std::fill_n(to, p.depth * width, T(0));
      for (int64_t start = 0; start < p.depth; start += 16) {
        const int64_t stop = std::min<int64_t>(start + 16, p.depth);
        for (int64_t j = 0; j < columns; ++j) {
          for (int64_t k = start; k < stop; ++k)
            to[k * width + j] = from[k * p.depth_step + j * p.column_step];
        }
      }
    }
  }

  // Lists the lines of a product or an outer product, and runs it. A line is one row of one sample.
  template <class Operands>
  FLAXLAP_INLINE void WithLines(const int32_t*& code, int64_t count) {
    const Operands& operands = Read<Operands>(code);
    int64_t lines = 0;
    for (int64_t pair = 0; pair < operands.pairs; ++pair) {
      const Place left = Read<Place>(code), right = Read<Place>(code);
      for (int64_t sample = 0; sample < count; ++sample) {
        if (lines == kMostLines) Do(operands, std::exchange(lines, 0));
        left_[lines] = At(left, sample);
        right_[lines++] = At(right, sample);
      }
    }
    Do(operands, lines);
  }

  // Returns the size of the fewest equal blocks that are no larger than `most`.
  static int64_t EvenBlock(int64_t size, int64_t most) {
    const int64_t blocks = (size + most - 1) / most;
    return (size + blocks - 1) / blocks;
  }

  // Sets each right line to its left line times the matrix.
  __attribute__((noinline)) void Do(const Product p, int64_t lines) {
    const int64_t block = EvenBlock(p.depth, kDepthBlock);
    for (int64_t column = 0; column < p.columns; column += kPanel<T>) {
      MultiplyBlock<false>(p, lines, column, {0, block});
      for (int64_t start = block; start < p.depth; start += block)
        MultiplyBlock<true>(p, lines, column, {start, std::min<int64_t>(start + block, p.depth)});
    }
  }

  // Multiplies by some rows of one panel of the matrix. With kAdds, this adds to the right lines.
  template <bool kAdds>
  FLAXLAP_INLINE void MultiplyBlock(const Product p, int64_t lines, int64_t column, Range rows) {
    const T* const* from = left_;
    T* const* to = right_;
    const T* panel = memory_ + p.matrix + column * p.depth;
    const int64_t width = std::min<int64_t>(kPanel<T>, Padded<T>(p.columns - column));
    ForTiles<T>(lines, width, [=](int64_t line, auto& tile) FLAXLAP_INLINE_LAMBDA {
      tile.Add(from + line, panel, sizeof tile.sums[0] / sizeof(T), kAdds ? rows.start : 0, rows.stop);
      T* const* const targets = to + line;
      const int64_t first_column = column;
      tile.Each([=](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
        T* const place = targets[m] + first_column + n;
        Store(place, kAdds ? Load(place) + sum : sum);
      });
    });
  }

  // Adds the outer product of each left line with its right line to the totals.
  __attribute__((noinline)) void Do(const Outer p, int64_t lines) {
    const int64_t block = EvenBlock(lines, kOuterBlock), pitch = p.pitch;
    T* const panel = panel_;
    for (int64_t column = 0; column < p.columns; column += kPanel<T>) {
      const int64_t width = std::min<int64_t>(kPanel<T>, Padded<T>(p.columns - column));
      T* const totals = arrays_[kTotals] + p.totals + column;
      for (int64_t start = 0; start < lines; start += block) {
        const int64_t count = std::min(block, lines - start);
        const T* const* left = left_ + start;
        for (int64_t line = 0; line < count; ++line)
          CopyPadded(right_[start + line] + column, width, panel + line * kPanel<T>);
        ForTiles<T>(p.rows, width, [=](int64_t row, auto& tile) FLAXLAP_INLINE_LAMBDA {
          T* const corner = totals + row * pitch;
          const int64_t step = pitch;
          tile.Each([=](int m, int n, Vector<T>&)
                        FLAXLAP_INLINE_LAMBDA { __builtin_prefetch(corner + m * step + n); });
#pragma GCC unroll 2
          for (int64_t line = 0; line < count; ++line) {
            const T *a = left[line] + row, *b = panel + line * kPanel<T>;
            tile.Each([=](int m, int n, Vector<T>& sum) FLAXLAP_INLINE_LAMBDA { sum += a[m] * Load(b + n); });
          }
          tile.Each([=](int m, int n, Vector<T> sum) FLAXLAP_INLINE_LAMBDA {
            Store(corner + m * step + n, Load(corner + m * step + n) + sum);
          });
        });
      }
    }
  }

  const FusedCall<T>& call_;
  const ProgramHeader program_;
  std::vector<T*> arrays_;
  Scratch scratch_;
  T *memory_, *panel_, *left_[kMostLines], *right_[kMostLines];
};

template <class T>
void Run(const FusedCall<T>& call, Tasks& tasks) {
  Machine<T> machine(call);
  for (Range range; tasks.Next(range);) {
    for (int64_t group = range.start; group < range.stop; ++group) machine.Run(group);
  }
}
