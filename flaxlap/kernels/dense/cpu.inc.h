// The dense jet. A "line" is one slot of one row, or that row's Laplacian. A block of lines is multiplied
// into scratch memory that stays in cache, and the activation writes it out from there.

inline constexpr int64_t kBlockLines = 96;

// The address is only a hint, and may lie past the array.
template <class T>
FLAXLAP_INLINE void PrefetchPanel(const T* line, int64_t offset) {
  const uintptr_t start = reinterpret_cast<uintptr_t>(line) + offset * sizeof(T);
  for (size_t byte = 0; byte < kPanel<T> * sizeof(T); byte += 64)
    __builtin_prefetch(reinterpret_cast<const void*>(start + byte), 0, 2);
}

template <class T>
class DenseWorker {
 public:
  explicit DenseWorker(const DenseCall<T>& call)
      : call_(call),
        row_lines_(call.slots + (call.laplacian ? 1 : 0)),
        block_rows_(std::max<int64_t>(1, kBlockLines / row_lines_)),
        lines_(block_rows_ * row_lines_),
        side_lines_(block_rows_ * row_lines_),
        out_lines_(block_rows_ * row_lines_) {
    const int64_t depth = call.inputs + call.side_inputs, lines = lines_.size();
    auto [kernel, product, work, zeros] =
        scratch_.Take<T>(Panels<T>::Size(depth, call.outputs), Panels<T>::Size(lines, call.outputs),
                         2 * Padded<T>(call.outputs), call.side_inputs);
    kernel_ = {kernel, depth};
    product_ = {product, lines};
    work_ = work;
    zeros_ = zeros;
    std::fill_n(zeros, call.side_inputs, T(0));
  }

  // The rows of all samples are numbered through.
  void Run(Range range) {
    for (int64_t start = range.start, stop; start < range.stop; start = stop) {
      const int64_t blocks = (range.stop - start + block_rows_ - 1) / block_rows_;
      const int64_t limit = start + (range.stop - start + blocks - 1) / blocks;
      PackKernel(start / call_.rows);
      for (stop = start; stop < limit && HasPackedKernel(stop / call_.rows); ++stop)
        ListLines(stop, stop - start);
      MultiplyLines((stop - start) * row_lines_);
      for (int64_t task = start; task < stop; ++task) Finish(task, (task - start) * row_lines_);
    }
  }

 private:
  bool HasPackedKernel(int64_t sample) const {
    return packed_ == call_.kernel.at(call_.batch, sample) &&
           side_packed_ == call_.side_kernel.at(call_.batch, sample);
  }

  void PackKernel(int64_t sample) {
    if (HasPackedKernel(sample)) return;
    packed_ = call_.kernel.at(call_.batch, sample);
    side_packed_ = call_.side_kernel.at(call_.batch, sample);
    const int64_t outputs = call_.outputs;
    for (int64_t f = 0; f < call_.inputs; ++f) kernel_.SetRow(f, packed_ + f * outputs, outputs);
    for (int64_t f = 0; f < call_.side_inputs; ++f)
      kernel_.SetRow(call_.inputs + f, side_packed_ + f * outputs, outputs);
  }

  void ListLines(int64_t task, int64_t place) {
    const int64_t sample = task / call_.rows, row = task % call_.rows, top = place * row_lines_;
    const T *main = call_.jacobian.at(call_.batch, sample),
            *side = call_.side_jacobian.at(call_.batch, sample);
    const T* out = call_.out_jacobian.at(call_.batch, sample);
    for (int64_t k = 0; k < call_.slots; ++k) {
      out_lines_[top + k] = out + (k * call_.rows + row) * call_.outputs;
      lines_[top + k] = main + (k * call_.rows + row) * call_.inputs;
      if (side) side_lines_[top + k] = side + (k * call_.rows + row) * call_.side_inputs;
    }
    if (call_.laplacian) {
      lines_[top + call_.slots] = call_.laplacian.at(call_.batch, sample) + row * call_.inputs;
      side_lines_[top + call_.slots] = zeros_;
      out_lines_[top + call_.slots] = call_.out_laplacian.at(call_.batch, sample) + row * call_.outputs;
    }
  }

  void MultiplyLines(int64_t count) {
    const int64_t inputs = call_.inputs, side_inputs = call_.side_inputs;
    // From a line to its like in the next block: further along the rows, or in a later sample.
    const int64_t ahead = block_rows_ * inputs * (call_.rows > 1 ? 1 : call_.slots);
    for (int64_t top = 0, height; top < count; top += height) {
      height = count - top < 2 * kBlockLines ? count - top : kBlockLines;
      const T *const *lines = &lines_[top], *const *side_lines = &side_lines_[top],
                     *const *out_lines = &out_lines_[top];
      for (int64_t column = 0; column < call_.outputs; column += kPanel<T>) {
        const T* panel = kernel_.at(0, column);
        T* product = product_.at(top, column);
        ForTiles<T>(height, call_.outputs - column, [=](int64_t line, auto& tile) FLAXLAP_INLINE_LAMBDA {
          // Memory works while the tile does: on this block's results, and on the next block's input.
          for (size_t m = 0; m < std::size(tile.sums); ++m) {
            PrefetchPanel(out_lines[line + m], column);
            if (column < inputs) PrefetchPanel(lines[line + m], ahead + column);
          }
          tile.Add(lines + line, panel, kPanel<T>, 0, inputs);
          if (side_inputs) tile.Add(side_lines + line, panel + inputs * kPanel<T>, kPanel<T>, 0, side_inputs);
          T* corner = product + line * kPanel<T>;
          tile.Each([=](int m, int n, Vector<T> sum)
                        FLAXLAP_INLINE_LAMBDA { Store(corner + m * kPanel<T> + n, sum); });
        });
      }
    }
  }

  void Finish(int64_t task, int64_t top) {
    const int64_t sample = task / call_.rows, row = task % call_.rows, outputs = call_.outputs,
                  slots = call_.slots;
    const Panels<T> product = product_;
    if (!call_.out_laplacian) {
      T* out = call_.out_jacobian.at(call_.batch, sample) + row * outputs;
      ForVectors<T>(outputs, [=](int64_t i, auto part) { Store(out + i, Load(product.at(top, i)), part); });
      return;
    }
    if (const T* offset = call_.jacobian_offset.at(call_.batch, sample)) {
      const bool shared = call_.jacobian_offset.shared;
      for (int64_t k = 0; k < slots; ++k)
        product.AddToRow(top + k, offset + (shared ? k : k * call_.rows + row) * outputs, outputs);
    }
    const bool has_line = row_lines_ > slots;
    const T* offset =
        call_.laplacian_offset ? call_.laplacian_offset.at(call_.batch, sample) + row * outputs : nullptr;
    const Activation<T> g(call_, outputs, sample, row);
    Activate(
        g, work_,
        [=](int64_t k, int64_t i, auto) FLAXLAP_INLINE_LAMBDA { return Load(product.at(top + k, i)); },
        [=](int64_t i, auto part) FLAXLAP_INLINE_LAMBDA {
          Vector<T> sum = has_line ? Load(product.at(top + slots, i)) : Vector<T>{};
          if (offset) sum += Load(offset + i, part);
          return g.first && (has_line || offset) ? Load(g.first + i, part) * sum : sum;
        },
        [&](T* squares) { SumGramSquares(g, product, top, squares); });
  }

  const DenseCall<T>& call_;
  const int64_t row_lines_, block_rows_;
  std::vector<const T*> lines_, side_lines_, out_lines_;
  Scratch scratch_;
  Panels<T> kernel_, product_;
  T *work_, *zeros_;
  const T *packed_ = nullptr, *side_packed_ = nullptr;
};

template <class T>
void Run(const DenseCall<T>& call, Tasks& tasks) {
  DenseWorker<T> worker(call);
  for (Range range; tasks.Next(range);) worker.Run(range);
}
