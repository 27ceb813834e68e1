// Which formats have a codec, and the messages for those that do not.
#pragma once

#include <string>
#include <string_view>

#include "core/format.hpp"
#include "formats/codec.hpp"

namespace nyb {

// For the active instruction set; null for a format that can only be listed and copied.
const Codec* find_codec(const Format& format);
// The same, refusing such a format by name.
const Codec& codec_of(const Format& format);
[[noreturn]] void refuse_format(const Format& format);

const Format& format_named(std::string_view name);

// The computable quantized formats whose blocks divide a row of `k`, as "q4_0, q8_0"; empty if there are none.
std::string formats_that_fit(int64_t k);

}  // namespace nyb
