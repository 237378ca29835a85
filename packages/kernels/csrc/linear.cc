#include <pybind11/pybind11.h>

namespace treadle {
void bind_linear(pybind11::module_&) {}
}  // namespace treadle
