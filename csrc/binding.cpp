// The Python module: it turns tensors into pointers, sizes and strides, so a kernel is called like its definition.
#include <pybind11/pybind11.h>

#include <string_view>

#include "dlpack.h"
#include "kernels.h"

namespace py = pybind11;

namespace megafp8 {

namespace portable {
extern const Kernels KERNELS;
}
namespace avx2 {
extern const Kernels KERNELS;
}
namespace avx512 {
extern const Kernels KERNELS;
}

// Defined only if the CUDA objects were linked in.
extern "C" __attribute__((weak, visibility("default"))) const Kernels* megafp8_cuda_kernels();

namespace {

const dlpack::Exchange* exchange;
PyTypeObject* tensor_class;
py::handle thread_count;

dlpack::Tensor view_of(py::handle object) {
  if (!PyObject_TypeCheck(object.ptr(), tensor_class)) throw py::type_error("expected a tensor");
  dlpack::Tensor view;
  if (exchange->view(object.ptr(), &view)) throw py::error_already_set();
  view.data += view.byte_offset;
  return view;
}

Type type_of(const dlpack::Tensor& view) {
  switch (view.code) {
    case dlpack::FLOAT: return view.bits == 16 ? Type::f16 : view.bits == 32 ? Type::f32 : Type::f64;
    case dlpack::INT: return view.bits == 16 ? Type::i16 : view.bits == 32 ? Type::i32 : Type::i64;
    case dlpack::BFLOAT: return Type::bf16;
    case dlpack::E4M3: return Type::e4m3;
    case dlpack::E5M2: return Type::e5m2;
    default: return Type::u8;
  }
}

py::handle field(py::handle tuple, int index) {
  PyObject* item = PyTuple_GetItem(tuple.ptr(), index);
  if (!item) throw py::error_already_set();
  return item;
}

void read(py::handle object, Tensor& out) {
  if (object.is_none()) return;
  const dlpack::Tensor view = view_of(object);
  if (view.dimensions != 1 && view.dimensions != 2) throw py::value_error("expected a vector or a matrix");
  const int last = view.dimensions - 1, bytes = view.bits / 8;
  const Index rows = last ? view.shape[0] : 1, row_bytes = last ? view.strides[0] * bytes : 0;
  out = {view.data, type_of(view), rows, view.shape[last], row_bytes, view.strides[last] * bytes};
}

template <class T>
void read(py::handle object, T& number) {
  number = object.cast<T>();
}

template <class... Fields>
void read_fields(py::handle tuple, Fields&... fields) {
  int index = 0;
  (read(field(tuple, index++), fields), ...);
}

void read(py::handle object, Fp8Tensor& out) {
  if (object.is_none()) return;
  read_fields(object, out.data, out.scales);
  out.block_rows = field(object, 2).cast<int>();
}

void read(py::handle object, Input& out) {
  if (PyTuple_Check(object.ptr())) read_fields(object, out.values, out.scales);
  else read(object, out.values);
}

void read(py::handle object, Sink& out) {
  read_fields(object, out.out, out.amax_out, out.amax);
  read(field(object, 3), out.cast);
  read(field(object, 4), out.transposed);
}

void read(py::handle object, Moment& out) { read_fields(object, out.values, out.scales); }

void read(py::handle object, Attending& out) {
  read_fields(object, out.starts, out.length, out.head_size, out.window, out.dropout, out.key, out.q, out.k, out.v,
              out.out, out.q_grad, out.k_grad, out.v_grad);
}

void read(py::handle object, AdamStep& out) {
  const auto number = [&](int index) { return field(object, index).cast<double>(); };
  out = {float(number(0)), float(number(1)), float(number(2)),     float(number(3)),    float(number(4)),
         float(number(5)), float(number(6)), float(1 - number(1)), float(1 - number(2))};
}

void read(py::handle object, Activation& out) {
  const auto name = object.cast<std::string_view>();
  out = name == "swiglu"         ? Activation::swiglu
        : name == "squared_relu" ? Activation::squared_relu
        : name == "gelu_tanh"    ? Activation::gelu_tanh
                                 : Activation::gelu;
}

void read(py::handle object, Score& out) {
  const auto name = object.cast<std::string_view>();
  out = name == "softmax" ? Score::softmax : name == "sigmoid" ? Score::sigmoid : Score::sqrtsoftplus;
}

template <class T>
T converted(py::handle object) {
  T value{};
  read(object, value);
  return value;
}

template <class>
using Object = py::handle;

// Bind a kernel to a workspace. It runs on the workspace's device, in the stream that is current at each call.
template <class... Arguments>
py::cpp_function bound(void (*kernel)(const Context&, Arguments...), py::object workspace, bool pairs) {
  const dlpack::Tensor room = view_of(workspace);
  const Context fixed{room.data, room.shape[0] * room.bits / 8, 1, room.device, nullptr, pairs};
  return py::cpp_function(
      [kernel, workspace, fixed, on_gpu = room.device_type == dlpack::CUDA](Object<Arguments>... objects) {
        Context context = fixed;
        if (!on_gpu) context.threads = thread_count().cast<int>();
        else if (exchange->current_stream(dlpack::CUDA, context.device, &context.stream)) throw py::error_already_set();
        [&](Arguments... arguments) {
          py::gil_scoped_release unlocked;
          kernel(context, arguments...);
        }(converted<Arguments>(objects)...);
      });
}

py::dict kernels_at(uintptr_t address, py::object workspace, bool pairs) {
  const Kernels& kernels = *reinterpret_cast<const Kernels*>(address);
  py::dict named;
#define BIND(name, ...) named[#name] = bound(kernels.name, workspace, pairs);
  MEGAFP8_OPERATIONS(BIND)
  if (kernels.gemm_fp8) BIND(gemm_fp8)
  if (kernels.gemm) BIND(gemm)
  if (kernels.attention) BIND(attention)
  return named;
}

// The addresses of the CPU kernels that this processor can run, best first.
py::dict instruction_sets() {
  py::dict found;
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl"))
      found["avx512"] = uintptr_t(&avx512::KERNELS);
    found["avx2"] = uintptr_t(&avx2::KERNELS);
  }
#endif
  found["portable"] = uintptr_t(&portable::KERNELS);
  return found;
}

bool has_bf16_instructions() {
#ifdef __x86_64__
  return __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// A 64-bit digest of what `arguments.signature` tells apart, in a small part of the time. Every call of a kernel pays
// for it. Among the 4,096 that a validator remembers, two are alike with a chance of 2^-41.
class Signature {
 public:
  void add(PyObject* object) {
    if (object == Py_None) {
      add_word(0);
    } else if (PyTuple_Check(object)) {
      add_word(int64_t(Py_TYPE(object)));
      for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(object); ++index) add(PyTuple_GET_ITEM(object, index));
    } else if (PyObject_TypeCheck(object, tensor_class)) {
      add_tensor(view_of(object));
    } else {
      add_word(int64_t(Py_TYPE(object)));
      add_word(py::hash(object));
    }
  }

  uint64_t digest() const { return state; }

 private:
  void add_tensor(const dlpack::Tensor& view) {
    const int64_t place = int64_t(view.device_type) << 16 | view.device << 4 | uintptr_t(view.data) % 16;
    const int64_t kind = view.dimensions << 16 | view.code << 8 | view.bits;
    add_word(~(place << 24 | kind));  // Negative, as no type's address is.
    for (int axis = 0; axis < view.dimensions; ++axis) add_word(view.shape[axis]), add_word(view.strides[axis]);
  }

  void add_word(uint64_t word) {
    state = (state ^ word) * 0xBF58476D1CE4E5B9;
    state = (state ^ state >> 32) * 0x94D049BB133111EB;
    state ^= state >> 29;
  }

  uint64_t state = 0x9E3779B97F4A7C15;
};

py::object signature(const py::tuple& arguments, uint64_t ignored) {
  Signature signature;
  for (Py_ssize_t index = 0; index < PyTuple_GET_SIZE(arguments.ptr()); ++index)
    if (index >= 64 || !(ignored >> index & 1)) signature.add(PyTuple_GET_ITEM(arguments.ptr(), index));
  return py::int_(signature.digest());
}

// The twin of what the validator's `python_checker` makes. `state` holds its `known`, `learn` and `ignored`. It is
// bound by hand, since a Python frame or pybind11's dispatch would take as long as the work.
PyObject* checked(PyObject* state, PyObject* arguments) {
  try {
    const auto given = py::reinterpret_borrow<py::tuple>(arguments);
    const py::object key = signature(given, PyLong_AsUnsignedLongLong(PyTuple_GET_ITEM(state, 2)));
    auto run = py::reinterpret_borrow<py::object>(PyDict_GetItem(PyTuple_GET_ITEM(state, 0), key.ptr()));
    if (!run) run = py::handle(PyTuple_GET_ITEM(state, 1))(key, given);
    return PyObject_Call(run.ptr(), arguments, nullptr);
  } catch (py::error_already_set& error) {
    error.restore();
    return nullptr;
  }
}

py::object checker(py::dict known, py::function learn, uint64_t ignored) {
  static PyMethodDef definition{"checked", checked, METH_VARARGS, nullptr};
  PyObject* made = PyCFunction_New(&definition, py::make_tuple(known, learn, ignored).ptr());
  if (!made) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

}  // namespace
}  // namespace megafp8

PYBIND11_MODULE(_native, module) {
  using namespace megafp8;
  // Importing torch also loads its OpenMP runtime, whose threads the CPU kernels share.
  const py::module_ torch = py::module_::import("torch");
  tensor_class = reinterpret_cast<PyTypeObject*>(py::object(torch.attr("Tensor")).release().ptr());
  thread_count = py::object(torch.attr("get_num_threads")).release();
  exchange = py::capsule(torch.attr("Tensor").attr("__dlpack_c_exchange_api__")).get_pointer<dlpack::Exchange>();
  if (exchange->major != 1 || !exchange->view) throw py::import_error("this PyTorch has another version of DLPack");

  module.def("kernels_at", kernels_at, py::arg("address"), py::arg("workspace"), py::arg("pairs") = false);
  module.def("instruction_sets", instruction_sets);
  module.def("has_bf16_instructions", has_bf16_instructions);
  module.def("checker", checker);
#ifdef __linux__
  module.attr("cuda") = megafp8_cuda_kernels ? uintptr_t(megafp8_cuda_kernels()) : 0;
#else
  module.attr("cuda") = 0;
#endif
#ifdef _OPENMP
  module.attr("threaded") = true;
#else
  module.attr("threaded") = false;
#endif
}
