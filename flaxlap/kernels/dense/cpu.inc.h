// The dense jet. A "line" is one slot of one row, or that row's Laplacian. A block of lines is multiplied
// by one panel of the kernel at a time, and the activation takes the product from the first-level cache.

inline constexpr int64_t kBlockLines = 96;

template <class T>
class DenseWorker {
 public:
  explicit DenseWorker(const DenseCall<T>& call)
      : call_(call),
        row_lines_(call.slots + (call.laplacian ? 1 : 0)),
        block_rows_(std::max<int64_t>(1, kBlockLines / row_lines_)),
        depth_(call.inputs + call.side_inputs),
        is_bare_(!call.first && !call.second && !call.keep && !call.jacobian_offset &&
                 !call.laplacian_offset && !call.residual && !call.laplacian == !call.out_laplacian),
        lines_(block_rows_ * row_lines_),
        side_lines_(lines_.size()),
        out_lines_(lines_.size()) {
    const int64_t panels = (call.outputs + kPanel<T> - 1) / kPanel<T>;
    std::tie(kernel_, product_, zeros_) = std::tuple_cat(
        scratch_.Take<T>(panels * depth_ * kPanel<T>, lines_.size() * kPanel<T>, call.side_inputs));
    std::fill_n(zeros_, call.side_inputs, T(0));
    rows_.reserve(block_rows_);
  }

  // The rows of all samples are numbered through.
  void Run(Range range) {
    for (int64_t start = range.start; start < range.stop;) {
      const int64_t blocks = (range.stop - start + block_rows_ - 1) / block_rows_;
      const int64_t count = ListBlock(start, (range.stop - start + blocks - 1) / blocks);
      for (int64_t column = 0; column < call_.outputs; column += kPanel<T>) {
        const int64_t columns = std::min<int64_t>(kPanel<T>, call_.outputs - column);
        if (is_bare_) {
          MultiplyPanel<true>(count * row_lines_, column, columns);
        } else {
          MultiplyPanel<false>(count * row_lines_, column, columns);
          FinishPanel(column, columns);
        }
      }
      start += count;
    }
  }

 private:
  struct Row {
    Activation<T> g;
    const T* offset;
  };

  bool HasPackedKernel(int64_t sample) const {
    return packed_ == call_.kernel.at(call_.batch, sample) &&
           side_packed_ == call_.side_kernel.at(call_.batch, sample);
  }

  // Panel by panel, so that a tile reads it contiguously.
  void PackKernel(int64_t sample) {
    packed_ = call_.kernel.at(call_.batch, sample);
    side_packed_ = call_.side_kernel.at(call_.batch, sample);
    const int64_t inputs = call_.inputs, outputs = call_.outputs, step = depth_ * kPanel<T>;
    for (int64_t f = 0; f < depth_; ++f) {
      const T* from = f < inputs ? packed_ + f * outputs : side_packed_ + (f - inputs) * outputs;
      T* to = kernel_ + f * kPanel<T>;
      int64_t column = 0;
      for (; column + kPanel<T> <= outputs; column += kPanel<T>, to += step)
        CopyPadded(from + column, kPanel<T>, to);
      if (column < outputs) CopyPadded(from + column, outputs - column, to);
    }
  }

  // Takes up to `most` rows that share a kernel, and returns their number.
  int64_t ListBlock(int64_t start, int64_t most) {
    int64_t sample = start / call_.rows, row = start % call_.rows, count = 0;
    if (!HasPackedKernel(sample)) PackKernel(sample);
    rows_.clear();
    do {
      const int64_t taken = std::min(most - count, call_.rows - row);
      ListLines(sample, row, taken, count * row_lines_);
      count += taken;
      row = 0;
    } while (count < most && HasPackedKernel(++sample));
    return count;
  }

  void ListLines(int64_t sample, int64_t start, int64_t count, int64_t line) {
    const DenseCall<T>& c = call_;
    const int64_t slots = c.slots, rows = c.rows, inputs = c.inputs, outputs = c.outputs;
    const T *main = c.jacobian.at(c.batch, sample), *side = c.side_jacobian.at(c.batch, sample);
    T* out = c.out_jacobian.at(c.batch, sample);
    for (int64_t row = start; row < start + count; ++row) {
      for (int64_t k = 0; k < slots; ++k, ++line) {
        out_lines_[line] = out + (k * rows + row) * outputs;
        lines_[line] = main + (k * rows + row) * inputs;
        if (side) side_lines_[line] = side + (k * rows + row) * c.side_inputs;
      }
      if (c.laplacian) {
        lines_[line] = RowOf(c.laplacian, c.batch, sample, row, inputs);
        side_lines_[line] = zeros_;
        out_lines_[line++] = RowOf(c.out_laplacian, c.batch, sample, row, outputs);
      }
      if (is_bare_) continue;
      Row& own = rows_.emplace_back(
          Row{{c, outputs, sample, row}, RowOf(c.jacobian_offset, c.batch, sample, row, outputs)});
      own.g.laplacian_offset = RowOf(c.laplacian_offset, c.batch, sample, row, outputs);
      own.g.residual = RowOf(c.residual, c.batch, sample, row, outputs);
      if (c.residual_scale) own.g.residual_scale = *c.residual_scale.at(c.batch, sample);
    }
  }

  // Into the results if kBare, and else into product_.
  template <bool kBare>
  void MultiplyPanel(int64_t count, int64_t column, int64_t columns) {
    const int64_t inputs = call_.inputs, side_inputs = call_.side_inputs;
    // From a line to its like in the next block: further along the rows, or in a later sample.
    const int64_t ahead = block_rows_ * inputs * (call_.rows > 1 ? 1 : call_.slots);
    const T *const *lines = lines_.data(), *const *side_lines = side_lines_.data();
    T *const *out_lines = out_lines_.data(), *product = product_;
    const T* panel = kernel_ + column * depth_;
    ForTiles<T>(count, columns, [=](int64_t line, auto& tile) FLAXLAP_INLINE_LAMBDA {
      // Memory works while the tile does: on this block's results, and on the next block's input.
      for (size_t m = 0; m < std::size(tile.sums); ++m) {
        PrefetchPanel(out_lines[line + m], column);
        if (column < inputs) PrefetchPanel(lines[line + m], ahead + column);
      }
      tile.Add(lines + line, panel, kPanel<T>, 0, inputs);
      if (side_inputs) tile.Add(side_lines + line, panel + inputs * kPanel<T>, kPanel<T>, 0, side_inputs);
      if constexpr (kBare) {
        tile.Write(out_lines + line, column, columns);
      } else {
        T* corner = product + line * kPanel<T>;
        tile.Each([=](int m, int n, Vector<T> sum)
                      FLAXLAP_INLINE_LAMBDA { Store(corner + m * kPanel<T> + n, sum); });
      }
    });
  }

  void FinishPanel(int64_t column, int64_t columns) {
    const int64_t slots = call_.slots, lines = row_lines_;
    const int64_t offset_stride = call_.outputs * (call_.jacobian_offset.shared ? 1 : call_.rows);
    T* product = product_;
    for (const Row& row : rows_) {
      for (int64_t k = 0; row.g.residual && k < slots; ++k)
        PrefetchPanel(row.g.residual, k * row.g.slot_stride + column + kPanel<T>);
      for (int64_t k = 0; row.offset && k < slots; ++k) {
        const T* from = row.offset + k * offset_stride + column;
        T* to = product + k * kPanel<T>;
        PrefetchPanel(from, kPanel<T>);
        ForVectors<T>(columns, [=](int64_t i, auto part) { Store(to + i, Load(to + i) + Load(from + i, part)); });
      }
      Activate(row.g, {column, columns, product, kPanel<T>, lines > slots ? product + slots * kPanel<T> : nullptr});
      product += lines * kPanel<T>;
    }
  }

  const DenseCall<T>& call_;
  const int64_t row_lines_, block_rows_, depth_;
  const bool is_bare_;  // the products are the results
  std::vector<const T*> lines_, side_lines_;
  std::vector<T*> out_lines_;
  std::vector<Row> rows_;
  Scratch scratch_;
  T *kernel_, *product_, *zeros_;
  const T *packed_ = nullptr, *side_packed_ = nullptr;
};

template <class T>
void Run(const DenseCall<T>& call, Tasks& tasks) {
  DenseWorker<T> worker(call);
  for (Range range; tasks.Next(range);) worker.Run(range);
}
