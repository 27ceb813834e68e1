#include "core/error.hpp"

#include <cerrno>
#include <system_error>

namespace nyb {

void fail_system(int code, std::string_view what, std::string_view path) {
  throw Error(code == ENOMEM ? NYB_ERROR_MEMORY : NYB_ERROR_IO,
              join(what, ' ', quote(path), ": ", std::generic_category().message(code)), code);
}

std::string quote(std::string_view text) {
  constexpr size_t kLongest = 300;
  constexpr std::string_view kDigits = "0123456789abcdef";
  std::string result = "'";
  unsigned char previous = 0;
  for (const unsigned char byte : text.substr(0, kLongest)) {
    // UTF-8 spells the second range of control characters, U+0080 to U+009F, as C2 80 to C2 9F.
    const bool high_control = previous == 0xc2 && byte >= 0x80 && byte < 0xa0;
    if (high_control) result.pop_back();
    if (byte < 0x20 || byte == 0x7f || high_control) {
      result += {'\\', 'x', kDigits[byte / 16], kDigits[byte % 16]};
    } else {
      result += static_cast<char>(byte);
    }
    previous = byte;
  }
  return result + (text.size() > kLongest ? "...'" : "'");
}

}  // namespace nyb
