// The extension module. The build compiles it once for each instruction set, under the name MODULE.
#include <pybind11/pybind11.h>

namespace treadle {
void bind_attention(pybind11::module_& module);
void bind_head(pybind11::module_& module);
void bind_layers(pybind11::module_& module);
void bind_linear(pybind11::module_& module);
}  // namespace treadle

PYBIND11_MODULE(MODULE, module) {
  treadle::bind_attention(module);
  treadle::bind_head(module);
  treadle::bind_layers(module);
  treadle::bind_linear(module);
}
