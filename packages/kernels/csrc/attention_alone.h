// A block with one query has too few rows to repay a copy of its keys and values, so they are read in place.
// That waits for memory, which is kept busy with one stream: the keys, their values, and the next keys.
#pragma once

#include "attention_worker.h"

namespace treadle::attention {

constexpr int kTileKeys = 4, kTileHeads = 3;

// A few rows of k or v. Each load also fetches from a later row, since a burst of prefetches is dropped.
template <class T>
struct Streamed {
  const T* const* rows;
  int64_t offset;  // of a KV head

  Vec operator()(int key, int column, int count) const {
    __builtin_prefetch(rows[key + kAhead] + offset + column, 0, 2);
    return load(rows[key] + offset + column, count);
  }
};

// The lanes of sums[head][key] add up to that head's score for that key. Zeros pad q to whole vectors.
template <int Count = kTileHeads, class T>
__attribute__((noinline)) void score_tile(Matrix<float> q, int heads, Streamed<T> keys, int d,
                                          Matrix<Vec> sums) {
  if constexpr (Count > 1)
    if (heads < Count) return score_tile<Count - 1>(q, heads, keys, d, sums);
  Vec tile[Count][kTileKeys] = {};
  for_vectors(d, [&](int j, int count) {
#pragma GCC unroll 4
    for (int key = 0; key < kTileKeys; ++key) {
      Vec k = keys(key, j, count);
      for (int i = 0; i < Count; ++i) tile[i][key] += load(q[i] + j) * k;
    }
  });
#pragma GCC unroll 4
  for (int key = 0; key < kTileKeys; ++key)
    for (int i = 0; i < Count; ++i) sums[i][key] = tile[i][key];
}

// output[head] += weights[head][key] * values[key]. The output is padded to whole vectors.
template <int Count = kTileHeads, class T>
__attribute__((noinline)) void value_tile(Matrix<float> weights, int heads, Streamed<T> values, int dv,
                                          Matrix<float> output) {
  if constexpr (Count > 1)
    if (heads < Count) return value_tile<Count - 1>(weights, heads, values, dv, output);
  const T* rows[kAhead + kTileKeys];  // no store to the output can change a copy
  Vec factors[Count][kTileKeys];
#pragma GCC unroll 4
  for (int key = 0; key < kTileKeys; ++key) {
    rows[key] = values.rows[key], rows[key + kAhead] = values.rows[key + kAhead];
    for (int i = 0; i < Count; ++i) factors[i][key] = splat(weights[i][key]);
  }
  for_vectors(dv, [&](int j, int count) {
    Vec totals[Count];
    for (int i = 0; i < Count; ++i) totals[i] = load(output[i] + j);
#pragma GCC unroll 4
    for (int key = 0; key < kTileKeys; ++key) {
      Vec v = Streamed<T>{rows, values.offset}(key, j, count);
      for (int i = 0; i < Count; ++i) totals[i] += factors[i][key] * v;
    }
    for (int i = 0; i < Count; ++i) store(output[i] + j, totals[i]);
  });
}

template <class T>
void attend_alone(Worker<T>& worker, const Block& block, Softmax* softmax, Matrix<float> output) {
  const int* slots = worker.plan.rows.data() + block.first_key;
  int last = worker.plan.rows.size() - block.first_key - 1, padded = divide_up(block.keys, kLanes) * kLanes;
  const T *stream[2 * kBlockKeys + kAhead], **values = stream + padded, **later = values + padded;
  for (int j = 0; j < padded; ++j) {
    stream[j] = Heads<T>{worker.k}(slots[std::min(j, block.keys - 1)], worker.first_head);
    values[j] = Heads<T>{worker.v}(slots[std::min(j, block.keys - 1)], worker.first_head);
  }
  for (int j = 0; j < kAhead; ++j)
    later[j] = Heads<T>{worker.k}(slots[std::min(block.keys + j, last)], worker.first_head);

  // Calls `visit(KV head, row of the task, its scores, heads left)` for each tile of query heads.
  auto each_tile = [&](auto visit) {
    for (int head = 0; head < worker.span; ++head)
      for (int i = 0, row = worker.row_of(worker.first_head + head, block.first_query); i < worker.group;
           i += kTileHeads)
        visit(head, row + i, worker.scores.from(head * worker.group + i), worker.group - i);
  };
  for (int first = 0; first < padded; first += kLanes)
    each_tile([&](int head, int row, Matrix<float> scores, int heads) {
      Vec sums[kTileHeads * kLanes];
      for (int j = 0; j < kLanes; j += kTileKeys)
        score_tile(worker.stacked.from(row), heads, Streamed<T>{stream + first + j, head * worker.k[2]},
                   worker.d, {sums + j, kLanes});
      for (int i = 0; i < std::min(heads, kTileHeads); ++i)
        store(scores[i] + first, sum_each(sums + i * kLanes));
    });
  for (int head = 0; head < worker.span; ++head) {
    Matrix<float> scores = worker.scores.from(head * worker.group);
    worker.cap_and_mask(scores, block.keys, worker.plan.seen(block, block.first_query, worker.window));
    for (int i = 0, row = worker.row_of(worker.first_head + head, block.first_query); i < worker.group; ++i)
      softmax[row + i].weigh(scores[i], block.keys, output[row + i], worker.dv);
  }
  for (int first = 0; first < padded; first += kTileKeys)
    each_tile([&](int head, int row, Matrix<float> weights, int heads) {
      value_tile(weights.from(0, first), heads, Streamed<T>{values + first, head * worker.v[2]}, worker.dv,
                 output.from(row));
    });
}

}  // namespace treadle::attention
