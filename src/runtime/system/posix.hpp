// What posix.cpp leaves to linux*.cpp and macos.cpp, beside their parts of system.hpp.
#pragma once

#include <pthread.h>
#include <sys/types.h>

#include "runtime/system.hpp"

namespace nyb::os {

// Opens a new file in `folder` that has no name, so that even a kill leaves nothing. Gives -1 where that cannot be.
int open_unnamed(const std::filesystem::path& folder, mode_t mode);
// These two set errno and give false if they fail.
bool give_name(int unnamed, const std::filesystem::path& name);
bool flush(int file);

// Lets a thread that this one has just started run on all the processors that the process may use.
void unbind(pthread_t thread) noexcept;

}  // namespace nyb::os
