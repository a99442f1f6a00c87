// Reads a torch.Tensor through DLPack, so that one build serves every version of PyTorch.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>

#include "checks.h"

namespace fastenc {

namespace py = pybind11;
using std::int64_t;

// The leading fields of what a "dltensor" capsule points to.
struct Exported {
  void* data;
  std::int32_t device_type, device_index;
  std::int32_t rank;
  std::uint8_t type_code, type_bits;
  std::uint16_t type_lanes;
  const int64_t *shape, *strides;
  std::uint64_t byte_offset;
};
constexpr int kCpuMemory = 1, kCudaMemory = 2, kPinnedMemory = 3;

constexpr int kHost = -1;

struct Tensor {
  py::object capsule;  // Keeps the memory alive.
  char* data = nullptr;
  int device = kHost;  // Or a CUDA ordinal.
  int dtype = 0;
  int64_t element = 0;
  int64_t extent = 0;                      // Bytes from the first element to past the last.
  int64_t shape[4] = {}, strides[4] = {};  // Strides are in bytes, and dense where they have no effect.
  bool contiguous = true;

  bool overlaps(const Tensor& other) const {
    const auto a = reinterpret_cast<std::uintptr_t>(data), b = reinterpret_cast<std::uintptr_t>(other.data);
    return device == other.device && extent && other.extent && a < b + other.extent && b < a + extent;
  }
};

// Python names, looked up once: a push may read thousands of tensors.
struct Torch {
  py::object module = py::module_::import("torch");
  py::object tensor_type = module.attr("Tensor");
  py::object to_dlpack = py::module_::import("torch.utils.dlpack").attr("to_dlpack");
  py::object is_grad_enabled = module.attr("is_grad_enabled");
  py::object is_neg = tensor_type.attr("is_neg");
  py::object untyped_storage = tensor_type.attr("untyped_storage");
  py::object storage_address = module.attr("UntypedStorage").attr("data_ptr");
  py::object storage_size = module.attr("UntypedStorage").attr("nbytes");
  py::object requires_grad = py::reinterpret_steal<py::object>(PyUnicode_InternFromString("requires_grad"));
};

inline const Torch& torch() {
  PYBIND11_CONSTINIT static py::gil_safe_call_once_and_store<Torch> names;
  return names.call_once_and_store_result([] { return Torch(); }).get_stored();
}

// Unlike pybind11's operator(), this builds no argument tuple.
inline py::object call(py::handle function, py::handle argument) {
  PyObject* result = PyObject_CallOneArg(function.ptr(), argument.ptr());
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

inline bool is_tensor(py::handle object) {
  return PyObject_TypeCheck(object.ptr(), reinterpret_cast<PyTypeObject*>(torch().tensor_type.ptr()));
}

// A tensor keeps its shape when its storage is shrunk or freed, and DLPack does not tell.
inline bool within_storage(py::handle object, const Tensor& tensor) {
  const py::object storage = call(torch().untyped_storage, object);
  const auto first = call(torch().storage_address, storage).cast<std::uintptr_t>();
  const auto size = call(torch().storage_size, storage).cast<std::uintptr_t>();
  const auto address = reinterpret_cast<std::uintptr_t>(tensor.data);
  return first && first <= address && address + tensor.extent <= first + size;
}

inline Tensor read_tensor(const char* name, py::handle object, int rank, bool grad_enabled = false) {
  require(is_tensor(object), name, "a tensor");
  require(!grad_enabled || !object.attr(torch().requires_grad).cast<bool>(), name, "no gradient");
  require(!call(torch().is_neg, object).cast<bool>(), name, "no pending negation");
  Tensor tensor;
  tensor.capsule = call(torch().to_dlpack, object);
  const auto* source = static_cast<const Exported*>(PyCapsule_GetPointer(tensor.capsule.ptr(), "dltensor"));
  if (!source) throw py::error_already_set();

  require(source->rank == rank, name, "another number of dimensions");
  if (source->device_type == kCudaMemory) {
    tensor.device = source->device_index;
  } else {
    require(source->device_type == kCpuMemory || source->device_type == kPinnedMemory, name,
            "CPU or CUDA memory");
  }
  require(source->type_lanes == 1 && source->type_bits && source->type_bits % 8 == 0, name, "whole bytes");
  tensor.dtype = source->type_code << 8 | source->type_bits;
  tensor.element = source->type_bits / 8;

  int64_t dense = tensor.element, extent = tensor.element;
  for (int i = rank - 1; i >= 0; --i) {
    const int64_t size = tensor.shape[i] = source->shape[i];
    tensor.strides[i] =
        size > 1 && source->strides ? bounded(name, source->strides[i], tensor.element) : dense;
    tensor.contiguous &= tensor.strides[i] == dense;
    if (size > 1) extent = bounded(name, size - 1, tensor.strides[i], extent);
    dense = bounded(name, dense, size);
  }
  if (dense == 0) {
    tensor.contiguous = true;
    return tensor;
  }
  tensor.extent = extent;
  if (source->data) tensor.data = static_cast<char*>(source->data) + source->byte_offset;
  require(within_storage(object, tensor), name, "a storage that holds all its elements");
  return tensor;
}

}  // namespace fastenc
