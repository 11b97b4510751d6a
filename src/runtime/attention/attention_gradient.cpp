// Attention's gradient. Each tile of probabilities is computed again from the logsumexp.
#include <algorithm>
#include <array>

#include "runtime/attention/tiling.h"
#include "runtime/routine.h"
#include "runtime/support/precision.h"

namespace graphopt::runtime {
namespace {

template <typename T>
class AttentionGradient final : public Routine {
  // Two of the products sum over a tile's queries, so a tile has twice as many as in forward.
  using Tiling = AttentionTiling<T, 8 * tile_height>;

 public:
  AttentionGradient(const Routines::AttentionGradient& attention, int threads, Element original)
      : tiling_(attention, threads, original == Element::Bf16),
        corrects_mean_(original != Element::F32 && tiling_.keys <= tiling_.tile_keys &&
                       tiling_.dropout_probability == 0),
        parts_(choose_parts()),
        grad_out_(attention.grad_out),
        query_(attention.query),
        key_(attention.key),
        value_(attention.value),
        mask_(attention.mask),
        out_(attention.out),
        logsumexp_(attention.logsumexp),
        grad_query_(attention.grad_query),
        grad_key_(attention.grad_key),
        grad_value_(attention.grad_value),
        grad_products_(attention.grad_products),
        key_columns_(reserve_panels(tiling_.depth, tiling_.tile_keys)),
        value_columns_(reserve_panels(tiling_.value_depth, tiling_.tile_keys)),
        key_rows_(reserve_panels(tiling_.tile_keys, tiling_.depth)),
        key_sums_(reserve_panels(tiling_.tile_keys, tiling_.depth)),
        value_sums_(reserve_panels(tiling_.tile_keys, tiling_.value_depth)),
        query_rows_(reserve_panels(Tiling::tile_queries, tiling_.depth)),
        grad_out_rows_(reserve_panels(Tiling::tile_queries, tiling_.value_depth)),
        probabilities_(scratch_.reserve<T>(tiling_.tile_size(), tiling_.threads)),
        gradients_(scratch_.reserve<T>(tiling_.tile_size(), tiling_.threads)),
        mask_tile_(scratch_.reserve<T>(tiling_.tile_size(), tiling_.threads)),
        spare_(scratch_.reserve<T>(tiling_.spare_size(), tiling_.threads)),
        partials_(scratch_.reserve<T>(tiling_.keys * partial_stride(),
                                      parts_ > 1 ? key_heads() * parts_ : 0)) {}

  [[nodiscard]] size_t scratch_bytes() const override { return scratch_.bytes(); }

  void run(void* const* data, std::byte* scratch) const override {
    const auto key_head = [&](int64_t index) {
      return Head{index / tiling_.key_heads, index % tiling_.key_heads};
    };
    for_each_task(tiling_.threads, key_heads() * parts_, [&](int64_t task, int worker) {
      differentiate({data, scratch, worker, key_head(task / parts_), task});
    });
    if (parts_ == 1) return;
    for_each_task(tiling_.threads, key_heads() * parts_, [&](int64_t task, int) {
      add_partials(data, scratch, key_head(task / parts_), task - (task % parts_),
                   share(tiling_.keys, task % parts_, parts_));
    });
  }

 private:
  struct Context {
    void* const* data;
    std::byte* scratch;
    int worker;
    Head key_head;
    int64_t task;

    [[nodiscard]] T* memory(ScratchArray<T> array) const { return array.in(scratch, worker); }
  };

  // Some keys and their values, packed for each product that reads them.
  struct KeyBlock {
    Interval keys;
    Panels<T> key_columns;
    Panels<T> value_columns;
    Panels<T> key_rows;
    Matrix<T> key_sums;
    Matrix<T> value_sums;
  };

  ScratchArray<T> reserve_panels(int64_t rows, int64_t columns) {
    return scratch_.reserve<T>(packed_size(tiling_.matrices, rows, columns), tiling_.threads);
  }

  [[nodiscard]] int64_t key_heads() const { return tiling_.batch * tiling_.key_heads; }
  [[nodiscard]] int64_t tiles() const { return ceil_div(tiling_.queries, Tiling::tile_queries); }
  [[nodiscard]] int64_t partial_stride() const { return tiling_.depth + tiling_.value_depth; }

  // With too few key heads for the threads, several tasks share one's queries. Each packs the keys
  // again, and sums their gradients apart.
  [[nodiscard]] int64_t choose_parts() const {
    constexpr int64_t overhead = 1;  // of a part, in tiles
    if (key_heads() == 0) return 1;
    const int64_t all_tiles = tiles() * tiling_.heads_per_key();
    const auto time = [&](int64_t parts) {
      return ceil_div(key_heads() * parts, tiling_.threads) *
             (ceil_div(all_tiles, parts) + overhead);
    };
    int64_t best = 1;
    for (int64_t parts = 2; parts <= parts_to_balance(key_heads(), tiling_.threads); ++parts) {
      if (time(parts) < time(best)) best = parts;
    }
    return best;
  }

  // Tiles are dealt out in turn, since later ones cost more under a causal mask.
  [[nodiscard]] bool is_own(const Context& c, Head head, int64_t tile) const {
    return ((tile * tiling_.heads_per_key()) + (head.index % tiling_.heads_per_key())) % parts_ ==
           c.task % parts_;
  }

  // For the keys' gradients, and then the values'.
  [[nodiscard]] std::array<Matrix<T>, 2> results_of(void* const* data, Head key_head) const {
    return {grad_key_.of(data, key_head), grad_value_.of(data, key_head)};
  }
  [[nodiscard]] std::array<Matrix<T>, 2> partials_of(std::byte* scratch, int64_t task) const {
    const Matrix<T> both{partials_.in(scratch, task), partial_stride()};
    return {both, both.from(0, tiling_.depth)};
  }

  void write(std::array<Matrix<T>, 2> from, std::array<Matrix<T>, 2> to, int64_t first,
             int64_t keys) const {
    scatter<T>(tiling_.matrices, from[0].rows(), to[0].from(first, 0), keys, tiling_.depth);
    scatter<T>(tiling_.matrices, from[1].rows(), to[1].from(first, 0), keys, tiling_.value_depth);
  }

  void add_partials(void* const* data, std::byte* scratch, Head key_head, int64_t first_task,
                    Interval keys) const {
    const auto [key_total, value_total] = partials_of(scratch, first_task);
    for (int64_t part = 1; part < parts_; ++part) {
      tiling_.matrices.accumulate(
          partials_of(scratch, first_task + part)[0].from(keys.begin, 0).data,
          key_total.from(keys.begin, 0).data, keys.size() * partial_stride());
    }
    write({key_total.from(keys.begin, 0), value_total.from(keys.begin, 0)},
          results_of(data, key_head), keys.begin, keys.size());
  }

  template <typename Body>
  void for_each_query_head(Head key_head, const Body& body) const {
    for (int64_t index = 0; index < tiling_.heads_per_key(); ++index) {
      body(Head{key_head.batch, (key_head.index * tiling_.heads_per_key()) + index});
    }
  }

  void differentiate(const Context& c) const {
    const Tiling& t = tiling_;
    if (t.keys == 0 && c.task % parts_ == 0) {
      for_each_query_head(c.key_head, [&](Head head) {
        fill_rows(grad_query_.of(c.data, head), {0, t.queries}, t.depth, T{0});
      });
    }
    for (int64_t first = 0; first < t.keys; first += t.tile_keys) {
      const KeyBlock block = start_block(c, block_at(first, t.tile_keys, {0, t.keys}));
      for_each_query_head(c.key_head, [&](Head head) { visit_head(c, block, head); });
      write({block.key_sums, block.value_sums},
            parts_ == 1 ? results_of(c.data, c.key_head) : partials_of(c.scratch, c.task), first,
            block.keys.size());
    }
  }

  [[nodiscard]] KeyBlock start_block(const Context& c, Interval keys) const {
    const Tiling& t = tiling_;
    const Matrix<const T> key = key_.of(c.data, c.key_head).from(keys.begin, 0);
    const Matrix<const T> value = value_.of(c.data, c.key_head).from(keys.begin, 0);
    const auto zeros = [&](ScratchArray<T> array, int64_t columns) {
      const Matrix<T> sums{c.memory(array), round_up(columns, t.matrices.lanes)};
      std::fill_n(sums.data, keys.size() * sums.row_stride, T{0});
      return sums;
    };
    return {keys,
            t.pack_keys(key, keys.size(), t.depth, c.memory(key_columns_)),
            t.pack_keys(value, keys.size(), t.value_depth, c.memory(value_columns_)),
            pack(t.matrices, key, keys.size(), t.depth, c.memory(key_rows_)),
            zeros(key_sums_, t.depth),
            zeros(value_sums_, t.value_depth)};
  }

  void visit_head(const Context& c, const KeyBlock& block, Head head) const {
    const Tiling& t = tiling_;
    const Interval queries{0, t.queries};
    auto finite = lazily([&] {
      return t.is_finite(key_.of(c.data, c.key_head), block.keys, t.depth) &&
             t.is_finite(value_.of(c.data, c.key_head), block.keys, t.value_depth) &&
             t.is_finite(query_.of(c.data, head), queries, t.depth) &&
             t.is_finite(grad_out_.of(c.data, head), queries, t.value_depth) &&
             t.is_finite(out_.of(c.data, head), queries, t.value_depth);
    });
    std::array<Prefetch, 8> prefetches;
    if (const Head next{head.batch, head.index + 1};
        parts_ == 1 && next.index < t.heads && t.keys <= t.tile_keys) {
      const Head next_keys{next.batch, next.index / t.heads_per_key()};
      const auto of_queries = [&](const HeadMatrices<T>& operand, int64_t columns) {
        return t.prefetch(operand.of(c.data, next), queries, columns, queries.size());
      };
      const auto of_keys = [&](const HeadMatrices<T>& operand, int64_t columns) {
        return t.prefetch(operand.of(c.data, next_keys), block.keys, columns, queries.size());
      };
      prefetches = {of_queries(query_, t.depth),     of_queries(grad_out_, t.value_depth),
                    of_queries(out_, t.value_depth), of_queries(grad_query_, t.depth),
                    of_keys(key_, t.depth),          of_keys(value_, t.value_depth),
                    of_keys(grad_key_, t.depth),     of_keys(grad_value_, t.value_depth)};
    }
    for (int64_t first = queries.begin; first < queries.end; first += Tiling::tile_queries) {
      if (!is_own(c, head, first / Tiling::tile_queries)) continue;
      for (Prefetch& prefetch : prefetches) prefetch.advance();
      const Interval rows = block_at(first, Tiling::tile_queries, queries);
      const Interval visible = t.visible_keys(rows, block.keys, mask_.of(c.data, head), finite);
      if (const Matrix<T> all = grad_products_.of(c.data, head);
          all.data != nullptr && visible != block.keys)
        fill_rows(all.from(0, block.keys.begin), rows, block.keys.size(), T{0});
      if (!visible.empty()) {
        visit_tile(c, block, head, rows, visible);
      } else if (block.keys.begin == 0) {
        fill_rows(grad_query_.of(c.data, head), rows, t.depth, T{0});
      }
    }
  }

  void visit_tile(const Context& c, const KeyBlock& block, Head head, Interval rows,
                  Interval visible) const {
    const Tiling& t = tiling_;
    const int64_t first_key = block.keys.begin;
    const Matrix<const T> query = query_.of(c.data, head);
    const Matrix<const T> grad_out = grad_out_.of(c.data, head);
    T* probabilities = c.memory(probabilities_);
    T* gradients = c.memory(gradients_);

    std::array<T, Tiling::tile_queries> maximum{};
    std::array<T, Tiling::tile_queries> log_sum{};
    std::array<T, Tiling::tile_queries> out_dot_grad{};
    const Matrix<const T> logsumexp = logsumexp_.of(c.data, head).from(rows.begin, 0);
    for (int64_t row = 0; row < rows.size(); ++row) {
      maximum[row] = *logsumexp.from(row, 0).data;
      if (t.splits_logsumexp) log_sum[row] = *logsumexp.from(row, 1).data;
    }
    t.matrices.dot_rows(out_.of(c.data, head).from(rows.begin, 0).rows(),
                        grad_out.from(rows.begin, 0).rows(), nullptr, out_dot_grad.data(),
                        rows.size(), t.value_depth);
    t.multiply_by_keys(query, rows, t.depth, block.key_columns, first_key, visible, probabilities,
                       c.memory(spare_));
    t.multiply_by_keys(grad_out, rows, t.value_depth, block.value_columns, first_key, visible,
                       gradients, c.memory(spare_));
    Scores<T> scores = t.scores(probabilities, rows, visible, mask_.of(c.data, head),
                                c.memory(mask_tile_), t.dropout(c.data, head));
    scores.corrects_mean = corrects_mean_;
    t.kernels.softmax_gradient(scores, maximum.data(), log_sum.data(), out_dot_grad.data(),
                               {gradients, t.tile_stride()});

    if (const Matrix<T> all = grad_products_.of(c.data, head); all.data != nullptr) {
      t.matrices.copy({gradients, t.tile_stride()}, all.from(rows.begin, visible.begin).rows(),
                      rows.size(), visible.size(), Padding::None);
    }
    const Rows<T> sums = grad_query_.of(c.data, head).from(rows.begin, 0).rows();
    t.sum_over_keys(gradients, rows, block.key_rows, first_key, visible, t.depth,
                    first_key > 0 ? sums : Rows<T>{}, sums);
    const auto sum_over_queries = [&](const T* tile, Matrix<const T> factor, int64_t columns,
                                      T* memory, Matrix<T> block_sums) {
      const Rows<T> sums = block_sums.from(visible.begin - first_key, 0).rows();
      multiply<T>(t.matrices, {visible.size(), columns, rows.size()}, {tile, 1, t.tile_stride()},
                  pack(t.matrices, factor.from(rows.begin, 0), rows.size(), columns, memory), sums,
                  sums);
    };
    sum_over_queries(gradients, query, t.depth, c.memory(query_rows_), block.key_sums);
    sum_over_queries(probabilities, grad_out, t.value_depth, c.memory(grad_out_rows_),
                     block.value_sums);
  }

  Tiling tiling_;
  bool corrects_mean_;
  int64_t parts_;  // of each key head's tiles of queries
  HeadMatrices<T> grad_out_, query_, key_, value_, mask_, out_, logsumexp_;
  HeadMatrices<T> grad_query_, grad_key_, grad_value_, grad_products_;
  ScratchLayout scratch_;
  ScratchArray<T> key_columns_, value_columns_, key_rows_, key_sums_, value_sums_;
  ScratchArray<T> query_rows_, grad_out_rows_, probabilities_, gradients_, mask_tile_, spare_,
      partials_;
};

template <typename T, Element Original = Element::F32>
RoutinePointer make_in(const Routines::AttentionGradient& attention, int threads) {
  return std::make_unique<AttentionGradient<T>>(attention, threads, Original);
}

}  // namespace

RoutinePointer make_attention_gradient(const RoutineSpec& spec) {
  const auto attention = spec.read<Routines::AttentionGradient>();
  auto* make_f32 = make_in<float>;
  if (is_bf16(attention.out.dtype)) make_f32 = make_in<float, Element::Bf16>;
  if (is_f16(attention.out.dtype)) make_f32 = make_in<float, Element::F16>;
  return make_widened(attention, spec.threads, make_f32, make_in<double>);
}

}  // namespace graphopt::runtime
