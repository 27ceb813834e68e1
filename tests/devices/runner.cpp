#include "runner.hpp"

#include <cstring>
#include <iostream>

namespace checks {
namespace {

constexpr int kSkipped = 77;

std::vector<std::pair<std::string, std::function<void()>>>& all() {
  static std::vector<std::pair<std::string, std::function<void()>>> checks;
  return checks;
}

}  // namespace

bool add(const std::string& name, std::function<void()> check) {
  all().emplace_back(name, std::move(check));
  return true;
}

void expect_error(nyb_status status, const std::string& words, const std::function<void()>& call) {
  try {
    call();
    nybble::synchronize(kDevice);
  } catch (const nybble::Error& error) {
    return expect(error.status() == status && std::strstr(error.what(), words.c_str()) != nullptr, "wanted status ",
                  status, " with '", words, "', got ", error.status(), " with '", error.what(), "'");
  }
  expect(false, "wanted an error with '", words, "'");
}

}  // namespace checks

int main(int count, char** arguments) {  // NOLINT(bugprone-exception-escape)
  using namespace checks;
  if (const char* name = nullptr; nyb_device_name(kDevice, &name) != NYB_OK) {
    std::cout << "Skipped: " << nyb_last_error() << '\n';
    return kSkipped;
  }
  const std::vector<std::string> prefixes(arguments + 1, arguments + count);
  int passed = 0;
  int failed = 0;
  int skipped = 0;
  for (size_t i = 0; i < all().size(); ++i) {  // NOLINT(modernize-loop-convert): one with no name adds others
    const auto [name, check] = all()[i];
    const auto starts = [&full = name](const std::string& prefix) { return full.starts_with(prefix); };
    if (name.empty()) check();
    if (name.empty() || !(prefixes.empty() || std::ranges::any_of(prefixes, starts))) continue;
    try {
      check();
      nybble::synchronize(kDevice);
      ++passed;
    } catch (const Skipped& skip) {
      std::cout << "Skipped " << name << ": " << skip.reason << std::endl;
      ++skipped;
    } catch (const std::exception& error) {
      std::cout << "FAILED " << name << ": " << error.what() << std::endl;
      nyb_synchronize(kDevice);  // so that the next check inherits no fault
      ++failed;
    }
  }
  std::cout << passed << " passed, " << failed << " failed, " << skipped << " skipped\n";
  return failed > 0 || passed + skipped == 0 ? 1 : 0;
}
