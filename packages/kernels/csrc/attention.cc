// Flash attention on gathered keys, forward and backward.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <numeric>

#include "attention_alone.h"

namespace treadle::attention {
namespace {

template <class T>
void forward(const Problem& p) {
  // A decode step waits for memory, which is faster when one thread reads all the heads of a row.
  int span = p.plan.decodes && p.queries() >= p.threads ? p.kv_heads : 1, spans = p.kv_heads / span;
  int chunk = p.chunk_queries(span, p.threads / std::gcd(p.threads, spans));
#pragma omp parallel num_threads(p.threads)
  {
    Worker<T> worker(p, chunk, span);
    Scratch values(kBlockKeys, p.dv), output(worker.capacity, p.dv);
    std::vector<Softmax> softmax;
#pragma omp for schedule(dynamic) nowait
    for (int task = divide_up(p.queries(), chunk) * spans - 1; task >= 0; --task) {  // long ones first
      worker.start(task % spans, task / spans * chunk);
      output.clear(worker.capacity);
      softmax.assign(worker.capacity, {});
      worker.each_block([&](const Block& block) {
        if (block.end_query - block.first_query == 1)
          return attend_alone(worker, block, softmax.data(), output);
        for (int head = worker.first_head; head < worker.first_head + span; ++head) {
          auto value = worker.gather(p.v, head, p.dv, block);
          for (int i = 0; i < block.keys; ++i) read_row(value(i), values[i], p.dv);
          worker.each_band(block, head, [&](int row, int rows, int keys) {
            for (int i = 0; i < rows; ++i)
              softmax[row + i].weigh(worker.scores[i], keys, output[row + i], p.dv);
            multiply(worker.scores, values, output.from(row), rows, keys, p.dv, Into::kAdd);
          });
        }
      });
      worker.each_row([&](int row, int query, int head) {
        float total = sum(softmax[row].total);
        write_row(output[row], Heads<T>{p.out}(query, head), p.dv, 1 / total);
        *Heads<float>{p.lse}(query, head) = softmax[row].offset + std::log(total);
      });
    }
  }
}

// Turns a row's scores into its weights, and the gradient of those weights into that of the uncapped scores.
inline void differentiate(float* scores, float* grads, int keys, float lse, float mean_grad, float softcap) {
  for (int j = 0; j < keys; j += kLanes) {
    Vec score = load(scores + j), weight = exp(score - lse), grad = weight * (load(grads + j) - mean_grad);
    if (softcap) grad *= max(1.f - score * score * (1 / (softcap * softcap)), Vec{});
    store(scores + j, weight);
    store(grads + j, grad);
  }
}

// The chunks are dealt to `parts`, and each part adds into its own float32 copy of dk and dv, which are
// [rows, parts * kv_heads, d]. So no two threads write one value, and the order of every sum is fixed.
template <class T>
void backward(const Problem& p, Layout grad, Layout dq, Layout dk, Layout dv, int parts) {
  int chunk = p.chunk_queries(1, parts > 1 ? 2 * parts : 1), chunks = divide_up(p.queries(), chunk);
#pragma omp parallel num_threads(p.threads)
  {
    Worker<T> worker(p, chunk, 1);
    Scratch keys_down(kBlockKeys, p.d), values_across(p.dv, kBlockKeys), output(1, p.dv);
    Scratch d_output(worker.capacity, p.dv), d_stacked(worker.capacity, p.d);
    Scratch d_scores(worker.band_queries() * p.group, kBlockKeys), d_keys(kBlockKeys, p.d),
        d_values(kBlockKeys, p.dv);
    std::vector<float> lse(worker.capacity), mean_grad(worker.capacity);
#pragma omp for schedule(dynamic) nowait
    for (int task = 0; task < parts * p.kv_heads; ++task) {
      for (int index = 0; index < chunks; ++index) {
        int turn = index % (2 * parts);  // there and back, since later queries see more keys
        if (std::min(turn, 2 * parts - 1 - turn) != task / p.kv_heads) continue;
        worker.start(task % p.kv_heads, index * chunk);
        d_stacked.clear(worker.capacity);
        worker.each_row([&](int row, int query, int head) {
          read_row(Heads<T>{grad}(query, head), d_output[row], p.dv);
          read_row(Heads<T>{p.out}(query, head), output[0], p.dv);
          Vec products{};
          for (int j = 0; j < p.dv; j += kLanes) products += load(d_output[row] + j) * load(output[0] + j);
          mean_grad[row] = sum(products), lse[row] = *Heads<float>{p.lse}(query, head);
        });
        worker.each_block([&](const Block& block) {
          auto key = worker.gather(p.k, worker.first_head, p.d, block);
          for (int i = 0; i < block.keys; ++i) read_row(key(i), keys_down[i], p.d);
          transpose(worker.gather(p.v, worker.first_head, p.dv, block), block.keys, p.dv, values_across);
          d_keys.clear(block.keys), d_values.clear(block.keys);
          worker.each_band(block, worker.first_head, [&](int row, int rows, int keys) {
            multiply(d_output.from(row), values_across, d_scores, rows, p.dv, keys, Into::kReplace);
            for (int i = 0; i < rows; ++i)
              differentiate(worker.scores[i], d_scores[i], keys, lse[row + i], mean_grad[row + i], p.softcap);
            multiply(worker.scores.transposed(), d_output.from(row), d_values, keys, rows, p.dv, Into::kAdd);
            multiply(d_scores.transposed(), worker.stacked.from(row), d_keys, keys, rows, p.d, Into::kAdd);
            multiply(d_scores, keys_down, d_stacked.from(row), rows, keys, p.d, Into::kAdd);
          });
          for (int i = 0; i < block.keys; ++i) {
            int row = p.plan.rows[block.first_key + i];
            add_row(d_keys[i], Heads<float>{dk}(row, task), p.d);
            add_row(d_values[i], Heads<float>{dv}(row, task), p.dv);
          }
        });
        worker.each_row([&](int row, int query, int head) {
          write_row(d_stacked[row], Heads<T>{dq}(query, head), p.d, p.scale);
        });
      }
    }
  }
}

}  // namespace
}  // namespace treadle::attention

namespace treadle {

void bind_attention(pybind11::module_& module) {
  namespace py = pybind11;
  using namespace attention;
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  auto ints = [](int64_t address) { return reinterpret_cast<const int*>(address); };

  py::class_<Plan>(module, "AttentionPlan", py::module_local())
      .def(py::init(
          [=](int64_t query_offsets, int64_t key_offsets, int segments, int64_t keys, int64_t count) {
            return Plan(ints(query_offsets), ints(key_offsets), segments, ints(keys), count);
          }))
      .def_property_readonly("queries", [](const Plan& plan) { return plan.positions.size(); })
      .def_readonly("rows_needed", &Plan::rows_needed);

  py::class_<Problem>(module, "Attention", py::module_local())
      .def(py::init<const Plan&, Layout, Layout, Layout, Layout, Layout, int, int, int, int, float, int,
                    float, bool, int>())
      .def(
          "forward", [](const Problem& p) { (p.bfloat16 ? forward<BFloat16> : forward<float>)(p); },
          Unlocked())
      .def(
          "backward",
          [](const Problem& p, Layout grad, Layout dq, Layout dk, Layout dv, int parts) {
            (p.bfloat16 ? backward<BFloat16> : backward<float>)(p, grad, dq, dk, dv, parts);
          },
          Unlocked());
}

}  // namespace treadle
