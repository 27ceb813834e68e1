#include "api/boundary.hpp"

#include <cerrno>
#include <cstdio>
#include <new>

#include "ops/describe.hpp"

namespace nyb::api {
namespace {

// The message has a fixed size, so that reporting a failed allocation needs none.
thread_local std::array<char, 2048> last_error;

nyb_status keep(nyb_status status, const char* message, int system_code = 0) {
  std::snprintf(last_error.data(), last_error.size(), "%s", message);
  errno = system_code;
  return status;
}

}  // namespace

nyb_status report_current_exception() noexcept {
  try {
    throw;
  } catch (const Error& error) {
    return keep(error.status(), error.what(), error.system_code());
  } catch (const std::bad_alloc&) {
    return keep(NYB_ERROR_MEMORY, "out of memory");
  } catch (const std::ios_base::failure&) {  // which libc++ throws in its place, from the stream that words a message
    return keep(NYB_ERROR_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return keep(NYB_ERROR_INTERNAL, error.what());
  } catch (...) {
    return keep(NYB_ERROR_INTERNAL, "an exception of unknown type, perhaps from the caller's parallel_for");
  }
}

Shape to_shape(int32_t rank, const int64_t* extents, int32_t highest_rank, const char* name) {
  if (rank < 0 || rank > highest_rank) fail(name, " has rank ", rank, "; the limit is ", highest_rank);
  if (rank > 0) required(extents, "the shape");
  return Shape({extents, static_cast<size_t>(rank)});
}

Array to_array(const nyb_array* array, const char* name, Where where) {
  const nyb_array& given = sized(array, name);
  require_unreserved(given.reserved, name);
  const Array result(name, static_cast<std::byte*>(given.data), format_of(given.type),
                     to_shape(given.rank, given.shape, NYB_MAX_ARRAY_RANK, name), given.strides_bytes, given.device);
  if (where == Where::kCpu) result.require_on(NYB_CPU);
  return result;
}

std::optional<Array> to_optional_array(const nyb_array* array, const char* name, Where where) {
  return array == nullptr ? std::nullopt : std::optional(to_array(array, name, where));
}

Scaling to_scaling(const nyb_tensor_desc& desc) {
  return {desc.group_size, desc.asymmetric != 0, desc.scale, desc.zero_point};
}

TensorDesc to_desc(const nyb_tensor_desc* desc) {
  const nyb_tensor_desc& given = sized(desc, "the description");
  return describe_tensor(format_of(given.format), given.layout,
                         to_shape(given.rank, given.shape, NYB_MAX_TENSOR_RANK, "the tensor"), to_scaling(given),
                         given.device, given.storage);
}

void give_desc(const TensorDesc& desc, nyb_tensor_desc* out) {
  const auto [group_size, asymmetric, scale, zero_point] = desc.scaling;
  nyb_tensor_desc value{0,          desc.format->id, desc.layout, desc.shape.rank(), int32_t{asymmetric}, {},
                        group_size, scale,           zero_point,  desc.device,       desc.storage};
  std::ranges::copy(desc.shape.extents(), value.shape);
  give(value, out, "the description");
}

Threads to_threads(const nyb_threads* threads) {
  if (threads == nullptr) return Threads();
  const nyb_threads& given = sized(threads, "threads");
  if (given.count == 0 && given.parallel_for == nullptr) return Threads(given.stream);
  if (given.count < 1) fail("the thread count is ", given.count, "; it must be at least 1");
  if (given.count > 1 && given.parallel_for == nullptr) fail("parallel_for is NULL, for ", given.count, " threads");
  return {std::min(given.count, thread_pool::kMaxThreads), given.parallel_for, given.context, given.stream};
}

}  // namespace nyb::api

const char* nyb_last_error(void) { return nyb::api::last_error.data(); }
