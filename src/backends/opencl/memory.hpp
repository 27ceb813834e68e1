// OpenCL's memory objects have no addresses. Each gets a range of made-up ones, so that views, strides and the checks
// for overlap work as they do anywhere else. No processor maps them.
#pragma once

#include "backends/device.hpp"
#include "backends/opencl/library.hpp"

namespace nyb::opencl {

// A tensor in the tiles layout whose tiles are an image.
struct Image {
  Owned<cl_mem> texels;
  int64_t width = 0;
  int64_t height = 0;
  int64_t band_bytes = 0;  // as a buffer would have them; 0 if the image is the caller's
};

// In texels of 16 bytes: a row of them for each band, without the padding that no row of the matrix reaches.
inline std::pair<int64_t, int64_t> image_size(const TensorDesc& desc) {
  return {divide_up(desc.k() * desc.format->code_bits, 16), divide_up(desc.n(), desc.band_rows())};
}

class Memory final : public DeviceMemory {
 public:
  // With an image, `buffer` has the table.
  static std::shared_ptr<Memory> make(cl_context context, Owned<cl_mem> buffer, int64_t bytes, Image image = {});
  // The one over this buffer, if there is one already.
  static std::shared_ptr<Memory> over(cl_mem buffer);
  // The one that has all of an array, and how far into it the array's first element is.
  static std::pair<const Memory&, int64_t> of(cl_context context, const Array& array);

  Memory(cl_context context, Owned<cl_mem> buffer, int64_t bytes, Image image, int64_t address);
  ~Memory() override;

  std::byte* data() const override;
  cl_mem buffer() const { return buffer_.get(); }
  const Image& image() const { return image_; }

 private:
  cl_context context_;
  Owned<cl_mem> buffer_;
  Image image_;
  Range addresses_;
};

}  // namespace nyb::opencl
