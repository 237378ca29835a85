// What both passes of attention do on each thread. A worker stacks the query heads of one KV head as the rows
// of a matrix, and scores each block of keys against them. The keys lie in the vector lanes, so that the few
// rows of a decode step waste none.
#pragma once

#include <array>
#include <cmath>

#include "attention_plan.h"
#include "matmul.h"

namespace treadle::attention {

constexpr int kChunkRows = 768;  // rows that share one gathering of a block
constexpr int kBandRows = 96;    // rows whose scores exist at once

using Layout = std::array<int64_t, 3>;  // address, token stride and head stride

template <class T>
struct Heads {
  Layout layout;
  T* operator()(int64_t token, int64_t head) const {
    return reinterpret_cast<T*>(layout[0]) + token * layout[1] + head * layout[2];
  }
};

struct Problem {
  const Plan& plan;
  Layout q, k, v, out, lse;
  int kv_heads, group, d, dv;
  float scale;
  int window;
  float softcap;  // 0 for none
  bool bfloat16;
  int threads;

  int queries() const { return plan.positions.size(); }

  // The size of even chunks of queries, whose number is a multiple of `parts`.
  int chunk_queries(int span, int parts) const {
    int chunks = divide_up(queries(), divide_up(kChunkRows, span * group));
    return divide_up(queries(), divide_up(chunks, parts) * parts);
  }
};

template <class T>
inline void read_row(const T* from, float* to, int columns, float factor = 1) {
  for_vectors(columns, [&](int j, int count) { store(to + j, load(from + j, count) * factor); });
}

template <class T>
inline void write_row(const float* from, T* to, int columns, float factor) {
  for_vectors(columns, [&](int j, int count) { store(to + j, load(from + j) * factor, count); });
}

inline void add_row(const float* from, float* to, int columns) {
  for_vectors(columns, [&](int j, int count) { store(to + j, load(to + j, count) + load(from + j), count); });
}

template <int... Lane>
constexpr Vec lane_numbers(std::integer_sequence<int, Lane...>) {
  return Vec{float(Lane)...};
}

inline float largest(Vec v) {
  float lanes[kLanes];
  store(lanes, v);
  for (int half = kLanes / 2; half; half /= 2)
    for (int i = 0; i < half; ++i) lanes[i] = std::max(lanes[i], lanes[i + half]);
  return lanes[0];
}

// The softmax of a row, a block at a time. Weights are relative to `offset`, which follows the largest score
// only when that runs far ahead, so the output is rarely rescaled.
struct Softmax {
  Vec total{};
  float offset = -1e30f;

  void weigh(float* scores, int keys, float* output, int dv) {
    Vec tops = splat(offset);
    for (int j = 0; j < keys; j += kLanes) tops = max(tops, load(scores + j));
    if (float top = largest(tops); top > offset + 8) {
      Vec factor = exp(splat(offset - top));
      for (int j = 0; j < dv; j += kLanes) store(output + j, load(output + j) * factor);
      total *= factor, offset = top;
    }
    Vec added{}, base = splat(offset);
    for (int j = 0; j < keys; j += kLanes) {
      Vec weights = exp(load(scores + j) - base);
      store(scores + j, weights);
      added += weights;
    }
    total += added;
  }
};

template <class T>
struct Worker : Problem {
  int chunk, span;                      // how many queries and KV heads a task has
  int capacity = span * chunk * group;  // its rows, ordered by KV head, then query, then head
  int first = 0, end = 0;               // the queries of the current task
  int first_head = 0;                   // its first KV head
  Scratch stacked{capacity, d}, keys_across{d, kBlockKeys};
  Scratch scores{std::max(band_queries(), span) * group, kBlockKeys};

  Worker(const Problem& problem, int chunk, int span) : Problem(problem), chunk(chunk), span(span) {}
  int band_queries() const { return divide_up(kBandRows, group); }
  int row_of(int head, int query) const { return ((head - first_head) * chunk + query - first) * group; }

  void start(int first_kv_head, int first_query) {
    first_head = first_kv_head, first = first_query, end = std::min(first + chunk, queries());
    each_row(
        [&](int row, int query, int head) { read_row(Heads<T>{q}(query, head), stacked[row], d, scale); });
  }

  // Calls `visit(row, query, head)` for each row of the task.
  template <class Visit>
  void each_row(Visit visit) const {
    for (int query = first; query < end; ++query)
      for (int head = first_head; head < first_head + span; ++head)
        for (int i = 0; i < group; ++i) visit(row_of(head, query) + i, query, head * group + i);
  }

  // The i-th key's row of k or v. The rows lie anywhere, so the hardware cannot foresee the next.
  auto gather(const Layout& layout, int head, int columns, const Block& block) const {
    const int* rows = plan.rows.data() + block.first_key;
    int last = plan.rows.size() - block.first_key - 1;
    return [=, heads = Heads<T>{layout}](int i) {
      const T* ahead = heads(rows[std::min(i + kAhead, last)], head);
      for (int j = 0; j < columns; j += kCacheLine / sizeof(T)) __builtin_prefetch(ahead + j);
      return heads(rows[i], head);
    };
  }

  // Calls `visit(block)` for each block that the task sees.
  template <class Visit>
  void each_block(Visit visit) {
    for (Block block : plan.blocks) {
      block.first_query = std::max(block.first_query, first);
      block.end_query = std::min(block.end_query, end);
      block.keys = plan.reach(block, block.first_query, block.end_query, window);
      if (block.keys) visit(block);
    }
  }

  // Calls `visit(row, rows, keys)` for each band that sees the block, with `scores` capped and masked.
  template <class Visit>
  void each_band(const Block& block, int kv_head, Visit visit) {
    transpose(gather(k, kv_head, d, block), block.keys, d, keys_across);
    for (int query = block.first_query; query < block.end_query; query += band_queries()) {
      int count = std::min(band_queries(), block.end_query - query);
      int row = row_of(kv_head, query), keys = plan.reach(block, query, query + count, window);
      if (!keys) continue;
      multiply(stacked.from(row), keys_across, scores, count * group, d, keys, Into::kReplace);
      for (int i = 0; i < count; ++i)
        cap_and_mask(scores.from(i * group), keys, plan.seen(block, query + i, window));
      visit(row, count * group, keys);
    }
  }

  void cap_and_mask(Matrix<float> rows, int keys, std::pair<int, int> seen) const {
    if (!softcap && seen.first == 0 && seen.second >= divide_up(keys, kLanes) * kLanes) return;
    for (int j = 0; j < keys; j += kLanes) {
      Vec index = lane_numbers(std::make_integer_sequence<int, kLanes>{}) + float(j);
      auto visible = (index >= float(seen.first)) & (index < float(seen.second));
      for (int i = 0; i < group; ++i) {
        Vec score = load(rows[i] + j);
        if (softcap) score = softcap * tanh(score * (1 / softcap));
        store(rows[i] + j, visible ? score : splat(-INFINITY));
      }
    }
  }
};

}  // namespace treadle::attention
