// Cuts the keys of all segments into blocks, so that a prefix that neighbours share appears once.
#pragma once

#include <algorithm>
#include <cstdint>
#include <stdexcept>
#include <utility>
#include <vector>

namespace treadle::attention {

constexpr int kBlockKeys = 96;  // whole tiles, as rows and as columns
constexpr int kAhead = 16;  // keys between a prefetch and its use

// Consecutive keys of a sequence, and the queries (of one segment or several) whose sequences hold them.
struct Block {
  int first_key, keys;  // a span of Plan::rows
  int position;         // of the first key, in the sequence
  int first_query, end_query;
};

struct Plan {
  std::vector<Block> blocks;
  std::vector<int> rows;       // of k and v, block after block
  std::vector<int> positions;  // of each query, in its sequence
  int64_t rows_needed = 0;     // k and v must have this many
  bool decodes = true;         // every segment has one query

  Plan(const int* query_offsets, const int* key_offsets, int segments, const int* keys, int64_t key_count) {
    auto length = [&](int s) { return key_offsets[s + 1] - key_offsets[s]; };
    for (int s = 0; s < segments; ++s) {
      int64_t queries = int64_t{query_offsets[s + 1]} - query_offsets[s];
      if (query_offsets[0] != 0 || key_offsets[s] < 0 || key_offsets[s + 1] > key_count || queries < 1 ||
          key_offsets[s] + queries > key_offsets[s + 1])
        throw std::invalid_argument("The offsets must give each segment 1 <= queries <= keys.");
      for (int position = length(s) - queries; position < length(s); ++position)
        positions.push_back(position);
      decodes &= queries == 1;
    }

    std::vector<int> shared(segments +
                            1);  // how many leading keys a segment has in common with the one before
    for (int s = 1; s < segments; ++s) {
      const int *before = keys + key_offsets[s - 1], *own = keys + key_offsets[s];
      shared[s] = std::mismatch(before, own, own, own + length(s)).first - before;
    }

    for (int s = 0; s < segments; ++s) {
      for (int position = shared[s]; position < length(s);) {
        int end = std::min(length(s), position + kBlockKeys), next = s + 1;
        for (; shared[next] > position; ++next) end = std::min(end, shared[next]);
        blocks.push_back({int(rows.size()), end - position, position, query_offsets[s], query_offsets[next]});
        rows.insert(rows.end(), keys + key_offsets[s] + position, keys + key_offsets[s] + end);
        position = end;
      }
    }
    for (int row : rows) {
      if (row < 0) throw std::invalid_argument("A key's row is negative.");
      rows_needed = std::max(rows_needed, row + int64_t{1});
    }
  }

  // The keys of a block that a query sees, as a span that may be empty.
  std::pair<int, int> seen(const Block& block, int query, int window) const {
    int end = positions[query] - block.position + 1;
    return {end > window ? end - window : 0, std::min(end, block.keys)};
  }

  // How many leading keys of a block cover all that the queries first:end see.
  int reach(const Block& block, int first, int end, int window) const {
    int keys = 0;
    for (int query = first; query < end; ++query)
      if (auto [from, to] = seen(block, query, window); from < to) keys = std::max(keys, to);
    return keys;
  }
};

}  // namespace treadle::attention
