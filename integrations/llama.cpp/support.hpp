// Messages, errors and handles.
#pragma once

#include <nybble/nybble.h>

#include <cstdio>
#include <memory>
#include <stdexcept>
#include <string>

namespace nybble::llama {

// Straight to stderr: llama.cpp's programs hide most of ggml's log, and llama-bench all of it.
inline void say(const std::string& line) { std::fprintf(stderr, "nybble: %s\n", line.c_str()); }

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
