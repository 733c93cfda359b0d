// The dense jet. A "line" is one slot of one row, or that row's Laplacian. A block of lines is multiplied
// by one panel of the kernel at a time, and the activation takes the product from the first-level cache.

#include "flaxlap/_src/kernels/elementwise/activation.inc.h"

inline constexpr int64_t kBlockLines = 96;

// Returns the part of a line that holds its nonzero entries, or {size, 0} if it has none. The side features
// are sparse blocks that were padded to common slots, so this part is often short.
template <class T>
FLAXLAP_INLINE Range WithoutZerosAtTheEnds(const T* line, int64_t size) {
  constexpr int kStep = kLanes<T>;
  const auto is_zero = [](const T* from) FLAXLAP_INLINE_LAMBDA { return Sum<T>(Abs<T>(Load(from))) == 0; };
  Range live{0, size};
  while (live.stop - live.start >= kStep && is_zero(line + live.start)) live.start += kStep;
  while (live.stop - live.start >= kStep && is_zero(line + live.stop - kStep)) live.stop -= kStep;
  return live.start < live.stop ? live : Range{size, 0};
}

template <class T>
class DenseWorker {
 public:
  explicit DenseWorker(const DenseCall<T>& call)
      : call_(call),
        row_lines_(call.slots + (call.laplacian ? 1 : 0)),
        block_rows_(std::max<int64_t>(1, kBlockLines / row_lines_)),
        depth_(call.inputs + call.side_inputs),
        is_bare_(!call.first && !call.second && !call.keep && !call.prescale && !call.jacobian_offset &&
                 !call.laplacian_offset && !call.residual && !call.laplacian == !call.out_laplacian),
        lines_(block_rows_ * row_lines_),
        side_lines_(lines_.size()),
        out_lines_(lines_.size()),
        side_ranges_(lines_.size()) {
    std::tie(kernel_, product_, zeros_) = std::tuple_cat(
        scratch_.Take<T>(Panels() * depth_ * kPanel<T>, lines_.size() * kPanel<T>, call.side_inputs));
    std::fill_n(zeros_, call.side_inputs, T(0));
    rows_.reserve(block_rows_);
  }

  // The tasks are the rows of all samples, once for each slice of the columns.
  void Run(Range range) {
    const int64_t rows = call_.batch.count() * call_.rows;
    for (int64_t start = range.start; start < range.stop;) {
      const int64_t slice = start / rows, left = std::min(range.stop, (slice + 1) * rows) - start;
      const int64_t blocks = (left + block_rows_ - 1) / block_rows_;
      ChooseSlice(slice);
      const int64_t count = ListBlock(start % rows, (left + blocks - 1) / blocks);
      for (int64_t column = slice_.start; column < slice_.stop; column += kPanel<T>) {
        const int64_t columns = std::min<int64_t>(kPanel<T>, slice_.stop - column);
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

  int64_t Panels() const { return (call_.outputs + kPanel<T> - 1) / kPanel<T>; }

  void ChooseSlice(int64_t number) {
    auto edge = [&](int64_t i) { return std::min(Panels() * i / call_.slices * kPanel<T>, call_.outputs); };
    if (edge(number) != slice_.start || edge(number + 1) != slice_.stop) packed_ = nullptr;
    slice_ = {edge(number), edge(number + 1)};
  }

  bool HasPackedKernel(int64_t sample) const {
    return packed_ == RowOf(call_.kernel, call_.batch, sample, 0, 0) &&
           side_packed_ == RowOf(call_.side_kernel, call_.batch, sample, 0, 0);
  }

  // Copies the kernel panel by panel, so that a tile reads it contiguously.
  void PackKernel(int64_t sample) {
    packed_ = call_.kernel.at(call_.batch, sample);
    side_packed_ = call_.side_kernel.at(call_.batch, sample);
    const int64_t inputs = call_.inputs, outputs = call_.outputs, stop = slice_.stop,
                  step = depth_ * kPanel<T>;
    for (int64_t f = 0; f < depth_; ++f) {
      const T* from = f < inputs ? packed_ + f * outputs : side_packed_ + (f - inputs) * outputs;
      T* to = kernel_ + f * kPanel<T>;
      int64_t column = slice_.start;
      for (; column + kPanel<T> <= stop; column += kPanel<T>, to += step)
        CopyPadded(from + column, kPanel<T>, to);
      if (column < stop) CopyPadded(from + column, stop - column, to);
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
    const T *main = RowOf(c.jacobian, c.batch, sample, 0, 0),
            *side = RowOf(c.side_jacobian, c.batch, sample, 0, 0);
    T* out = RowOf(c.out_jacobian, c.batch, sample, 0, 0);
    for (int64_t row = start; row < start + count; ++row) {
      for (int64_t k = 0; k < slots; ++k, ++line) {
        out_lines_[line] = out + (k * rows + row) * outputs;
        lines_[line] = main + (k * rows + row) * inputs;
        if (!side) continue;
        side_lines_[line] = side + (k * rows + row) * c.side_inputs;
        side_ranges_[line] = WithoutZerosAtTheEnds(side_lines_[line], c.side_inputs);
      }
      if (c.laplacian) {
        lines_[line] = RowOf(c.laplacian, c.batch, sample, row, inputs);
        side_lines_[line] = zeros_;
        side_ranges_[line] = {c.side_inputs, 0};
        out_lines_[line++] = RowOf(c.out_laplacian, c.batch, sample, row, outputs);
      }
      if (is_bare_) continue;
      Row& own = rows_.emplace_back(Row{{c, outputs, sample, row, diagonals_},
                                        RowOf(c.jacobian_offset, c.batch, sample, row, outputs)});
      own.g.laplacian_offset = RowOf(c.laplacian_offset, c.batch, sample, row, outputs);
      own.g.residual = RowOf(c.residual, c.batch, sample, row, outputs);
      if (c.residual_scale) own.g.residual_scale = *c.residual_scale.at(c.batch, sample);
    }
  }

  // Multiplies the lines by one panel. It writes into the results if kBare, and else into product_.
  template <bool kBare>
  void MultiplyPanel(int64_t count, int64_t column, int64_t columns) {
    const int64_t inputs = call_.inputs, side_inputs = call_.side_inputs;
    // This far from a line lies the one that takes its place in the next block, in this sample or a later
    // one.
    const int64_t ahead = block_rows_ * inputs * (call_.rows > 1 ? 1 : call_.slots);
    const T *const *lines = lines_.data(), *const *side_lines = side_lines_.data();
    T *const *out_lines = out_lines_.data(), *product = product_;
    const Range* side_ranges = side_ranges_.data();
    const T* panel = kernel_ + (column - slice_.start) * depth_;
    ForTiles<T>(count, columns, [=](int64_t line, auto& tile) FLAXLAP_INLINE_LAMBDA {
      // The places of this block's results, and the next block's input, are fetched while the tile is
      // computed.
      for (size_t m = 0; m < std::size(tile.sums); ++m) {
        PrefetchPanel(out_lines[line + m], column);
        if (column < inputs) PrefetchPanel(lines[line + m], ahead + column);
      }
      tile.Add(lines + line, panel, kPanel<T>, 0, inputs);
      if (side_inputs) {
        Range live = side_ranges[line];
        for (size_t m = 1; m < std::size(tile.sums); ++m)
          live = {std::min(live.start, side_ranges[line + m].start),
                  std::max(live.stop, side_ranges[line + m].stop)};
        tile.Add(side_lines + line, panel + inputs * kPanel<T>, kPanel<T>, live.start, live.stop);
      }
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
        ForVectors<T>(columns,
                      [=](int64_t i, auto part) { Store(to + i, Load(to + i) + Load(from + i, part)); });
      }
      if (row.g.prescale) Prescale(row.g, column, columns, product);
      Activate(row.g,
               {column, columns, product, kPanel<T>, lines > slots ? product + slots * kPanel<T> : nullptr});
      product += lines * kPanel<T>;
    }
  }

  const DenseCall<T>& call_;
  const int64_t row_lines_, block_rows_, depth_;
  const bool is_bare_;  // This is true if nothing follows the product.
  std::vector<const T*> lines_, side_lines_;
  std::vector<T*> out_lines_;
  std::vector<Range> side_ranges_;
  std::vector<Row> rows_;
  Range slice_;
  DiagonalGrams<T> diagonals_;
  Scratch scratch_;
  T *kernel_, *product_, *zeros_;
  const T *packed_ = nullptr, *side_packed_ = nullptr;
};

template <class T>
void Run(const DenseCall<T>& call, Tasks& tasks) {
  DenseWorker<T> worker(call);
  for (Range range; tasks.Next(range);) worker.Run(range);
}
