#include "formats/registry.hpp"

#include <array>

#include "core/error.hpp"
#include "runtime/isa.hpp"

namespace nyb {

#define NYB_DECLARE(target, runs)         \
  namespace target {                      \
  const Codec* find_codec(nyb_format id); \
  }
NYB_TARGETS(NYB_DECLARE)

const Codec* find_codec(const Format& format) {
#define NYB_ENTRY(target, runs) &target::find_codec,
  static constexpr std::array kByTarget{NYB_TARGETS(NYB_ENTRY)};
  return kByTarget[active_target()](format.id);
}

const Codec& codec_of(const Format& format) {
  const Codec* codec = find_codec(format);
  if (codec == nullptr) refuse_format(format);
  return *codec;
}

void refuse_format(const Format& format) {
  fail("nybble can list and copy ", format.name, " tensors but not compute on them; it computes on ",
       formats_that_fit(0), ", f32, f16 and bf16");
}

const Format& format_named(std::string_view name) {
  const Format* format = find_format(name);
  if (format == nullptr) {
    fail("unknown format ", quote(name), "; the formats are ", formats_that_fit(0), ", f32, f16 and bf16");
  }
  return *format;
}

std::string formats_that_fit(int64_t k) {
  std::string names;
  for (const Format& format : all_formats()) {
    if (format.is_quantized() && k % format.block_size == 0 && find_codec(format) != nullptr) {
      names += join(names.empty() ? "" : ", ", format.name);
    }
  }
  return names;
}

}  // namespace nyb
