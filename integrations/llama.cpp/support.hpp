// Messages, errors and handles.
#pragma once

#include <nybble/nybble.h>

#include <cstdio>
#include <memory>
#include <new>
#include <stdexcept>

namespace nybble::llama {

// Straight to stderr: llama.cpp's programs hide most of ggml's log, and llama-bench all of it. It allocates nothing.
#define NYB_SAY(format, ...) std::fprintf(stderr, "nybble: " format "\n", __VA_ARGS__)

// ggml is partly C, and catches nothing. So whatever it calls does its fallible work through this, which says
// "`failure` `name`: cause" and gives false.
template <class Work>
bool attempt(const char* failure, const char* name, Work work) noexcept try {
  work();
  return true;
} catch (const std::exception& error) {
  const bool is_memory = dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
  NYB_SAY("%s%s: %s", failure, name, is_memory ? "out of memory" : error.what());
  return false;
}

inline void check(nyb_status status) {
  if (status != NYB_OK) throw std::runtime_error(nyb_last_error());
}

struct Destroy {
  void operator()(nyb_tensor* tensor) const { nyb_tensor_destroy(tensor); }
  void operator()(nyb_plan* plan) const { nyb_plan_destroy(plan); }
};

template <class T>
using Owned = std::unique_ptr<T, Destroy>;

// Calls a function of the C API whose last parameter receives a new handle.
template <class T, class Make, class... Arguments>
Owned<T> create(Make make, Arguments... arguments) {
  T* handle = nullptr;
  check(make(arguments..., &handle));
  return Owned<T>(handle);
}

}  // namespace nybble::llama
