// The attention jet. One head of one sample is a task; the scores' Jacobian exists for one slot at a time.

template <class T>
class AttentionWorker {
 public:
  explicit AttentionWorker(const AttentionCall<T>& call)
      : call_(call),
        n_(call.queries),
        m_(call.keys),
        d_(call.depth),
        e_(call.value_depth),
        mp_(Padded<T>(m_)),
        ep_(Padded<T>(e_)) {
    const auto parts = scratch_.Take<T>(d_ * mp_, d_ * mp_, m_ * ep_, m_ * ep_, n_ * mp_, n_ * mp_, n_ * mp_,
                                        n_ * mp_, n_ * ep_, n_ * ep_);
    std::tie(key_, moved_key_, value_, moved_value_, probabilities_, scores_, paired_, bend_, out_,
             crossed_) = std::tuple_cat(parts);
    std::fill_n(key_, d_ * mp_, T(0));
    std::fill_n(moved_key_, d_ * mp_, T(0));
  }

  void Run(int64_t sample, int64_t head) {
    sample_ = sample;
    head_ = head;
    TransposeKeys(Head(call_.key, d_), key_);
    CopyValues(Head(call_.value, e_), value_);
    for (int64_t i = 0; i < n_; ++i)
      CopyPadded(Scores(call_.probabilities, 0) + i * m_, m_, probabilities_ + i * mp_);
    std::fill_n(paired_, n_ * mp_, T(0));
    std::fill_n(bend_, n_ * mp_, T(0));
    std::fill_n(crossed_, n_ * ep_, T(0));

    const T* diagonal = call_.diagonal.at(call_.batch, sample);
    const int64_t heads = call_.heads;
    for (int64_t k = 0; k < call_.slots; ++k) {
      if (k + 1 < call_.slots) PrefetchSlot(k + 1);
      const T weight = diagonal ? diagonal[k] : T(1);
      const T* query = Head(call_.query_jacobian, d_) + k * n_ * heads * d_;
      MoveScores(query, Head(call_.key_jacobian, d_) + k * m_ * heads * d_, Scores(call_.bias_jacobian, k));
      Multiply<T>({{query, heads * d_, moved_key_}}, paired_, n_, d_, m_, 2 * weight * Scale(), true);
      MaskScores();
      MoveProbabilities</*kBends=*/true>(weight);
      MoveOutput(Head(call_.value_jacobian, e_) + k * m_ * heads * e_);
      Multiply<T>({{scores_, mp_, moved_value_}}, crossed_, n_, m_, e_, 2 * weight, true);
      Write(Head(call_.out_jacobian, e_) + k * n_ * heads * e_);
    }

    MoveScores(Head(call_.query_laplacian, d_), Head(call_.key_laplacian, d_),
               Scores(call_.bias_laplacian, 0));
    for (int64_t i = 0; i < n_ * mp_; ++i) scores_[i] += paired_[i];
    MaskScores();
    for (int64_t i = 0; i < n_ * mp_; ++i) scores_[i] += bend_[i];
    MoveProbabilities</*kBends=*/false>(0);
    MoveOutput(Head(call_.value_laplacian, e_));
    for (int64_t i = 0; i < n_ * ep_; ++i) out_[i] += crossed_[i];
    Write(Head(call_.out_laplacian, e_));
  }

 private:
  T Scale() const { return 1 / std::sqrt(static_cast<T>(d_)); }

  template <class U>
  U* Head(const Batched<U>& array, int64_t depth) const {
    return array.at(call_.batch, sample_) + head_ * depth;
  }

  template <class U>
  U* Scores(const Batched<U>& array, int64_t slot) const {
    return array
               ? array.at(call_.batch, sample_) + (array.shared ? slot : slot * call_.heads + head_) * n_ * m_
               : nullptr;
  }

  // One head's rows are short and far apart, so the processor would not fetch them ahead on its own.
  FLAXLAP_INLINE void PrefetchSlot(int64_t slot) const {
    const auto fetch = [&](const auto& array, int64_t rows, int64_t depth) FLAXLAP_INLINE_LAMBDA {
      const int64_t step = call_.heads * depth;
      const T* row = Head(array, depth) + slot * rows * step;
      for (int64_t i = 0; i < rows; ++i, row += step) {
        for (int64_t d = 0; d < depth; d += 64 / sizeof(T)) __builtin_prefetch(row + d, 0, 2);
      }
    };
    fetch(call_.key_jacobian, m_, d_);
    fetch(call_.query_jacobian, n_, d_);
    fetch(call_.value_jacobian, m_, e_);
    fetch(call_.out_jacobian, n_, e_);
  }

  // This takes two keys at a time, which halves the stores.
  void TransposeKeys(const T* keys, T* to) const {
    const int64_t depth = d_, stride = mp_, step = call_.heads * depth;
    int64_t j = 0;
    for (; j + 2 <= m_; j += 2, keys += 2 * step) {
#pragma GCC unroll 4
      for (int64_t d = 0; d < depth; ++d) {
        const T pair[2] = {keys[d], keys[step + d]};
        __builtin_memcpy(to + d * stride + j, pair, sizeof pair);
      }
    }
    for (int64_t d = 0; j < m_ && d < depth; ++d) to[d * stride + j] = keys[d];
  }

  void CopyValues(const T* values, T* to) const {
    for (int64_t j = 0; j < m_; ++j) CopyPadded(values + j * call_.heads * e_, e_, to + j * ep_);
  }

  // Sets the scores to their change in one slot, (dq k + q dk) / sqrt(D) + dbias.
  void MoveScores(const T* query, const T* keys, const T* bias) {
    TransposeKeys(keys, moved_key_);
    for (int64_t i = 0; bias && i < n_; ++i) CopyPadded(bias + i * m_, m_, scores_ + i * mp_);
    const int64_t stride = call_.heads * d_;
    Multiply<T>({{query, stride, key_}, {Head(call_.query, d_), stride, moved_key_}}, scores_, n_, d_, m_,
                Scale(), bias != nullptr);
  }

  void MaskScores() {
    const bool* mask = Scores(call_.mask, 0);
    for (int64_t i = 0; mask && i < n_; ++i) {
      for (int64_t j = 0; j < m_; ++j) scores_[i * mp_ + j] = mask[i * m_ + j] ? scores_[i * mp_ + j] : 0;
    }
  }

  // Sets the scores to P centred(scores). With kBends, it also adds weight centred(scores)^2 to the bend.
  template <bool kBends>
  void MoveProbabilities(T weight) {
    const int64_t keys = m_;
    for (int64_t i = 0; i < n_; ++i) {
      T *scores = scores_ + i * mp_, *bend = bend_ + i * mp_;
      const T* p = probabilities_ + i * mp_;
      Vector<T> total = {};
      ForVectors<T>(keys, [&](int64_t j, auto part) { total += Load(p + j) * Load(scores + j, part); });
      const T mean = Sum<T>(total);
      ForVectors<T>(keys, [=](int64_t j, auto) {
        const Vector<T> shift = Load(scores + j) - mean;
        if (kBends) Store(bend + j, Load(bend + j) + weight * shift * shift);
        Store(scores + j, Load(p + j) * shift);
      });
    }
  }

  // Computes the change of the result in one slot, dP v + P dv.
  void MoveOutput(const T* values) {
    CopyValues(values, moved_value_);
    Multiply<T>({{scores_, mp_, value_}, {probabilities_, mp_, moved_value_}}, out_, n_, m_, e_, T(1), false);
  }

  void Write(T* to) const {
    for (int64_t i = 0; i < n_; ++i, to += call_.heads * e_) {
      const T* from = out_ + i * ep_;
      ForVectors<T>(e_, [=](int64_t j, auto part) { Store(to + j, Load(from + j), part); });
    }
  }

  const AttentionCall<T>& call_;
  // These count the queries, the keys, their depth and that of the values. The last two are m_ and e_,
  // padded.
  const int64_t n_, m_, d_, e_, mp_, ep_;
  int64_t sample_ = 0, head_ = 0;
  Scratch scratch_;
  T *key_, *moved_key_, *value_, *moved_value_, *probabilities_, *scores_, *paired_, *bend_, *out_, *crossed_;
};

template <class T>
void Run(const AttentionCall<T>& call, Tasks& tasks) {
  AttentionWorker<T> worker(call);
  for (Range range; tasks.Next(range);) {
    for (int64_t task = range.start; task < range.stop; ++task)
      worker.Run(task / call.heads, task % call.heads);
  }
}
