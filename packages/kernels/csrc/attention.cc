#include <pybind11/pybind11.h>

namespace treadle {
void bind_attention(pybind11::module_&) {}
}  // namespace treadle
