// Programs that are kept in files. A new context stands for a new process, since it has built nothing.
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <iomanip>
#include <optional>
#include <thread>

#include "../devices/harness.hpp"
#include "driver.hpp"

namespace checks {
namespace {

namespace fs = std::filesystem;

// Sets a variable of the environment while it lives. Null unsets it.
class Variable {
 public:
  Variable(const char* name, const char* value) : name_(name) {
    if (const char* old = std::getenv(name)) old_ = old;
    set(value);
  }
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;
  ~Variable() { set(old_ ? old_->c_str() : nullptr); }

 private:
  void set(const char* value) const { value != nullptr ? setenv(name_, value, 1) : unsetenv(name_); }

  const char* name_;
  std::optional<std::string> old_;
};

// An empty cache in a temporary folder.
class Cache {
 public:
  Cache() : folder(new_folder()), variable_("NYBBLE_OPENCL_CACHE", folder.c_str()) {}
  Cache(const Cache&) = delete;
  Cache& operator=(const Cache&) = delete;
  ~Cache() { fs::remove_all(folder); }

  fs::path only_file() const {
    const std::vector<fs::path> files(fs::directory_iterator(folder), fs::directory_iterator{});
    expect(files.size() == 1, "the cache has ", files.size(), " files");
    return files[0];
  }
  std::string read() const { return text(std::ifstream(only_file(), std::ios::binary).rdbuf()); }
  void write(const std::string& contents) const { std::ofstream(only_file(), std::ios::binary) << contents; }

  const fs::path folder;

 private:
  static fs::path new_folder() {
    std::string name = fs::temp_directory_path() / "nybble-XXXXXX";
    expect(mkdtemp(name.data()) != nullptr, "there is no temporary folder");
    return name;
  }

  Variable variable_;
};

void multiply_in_a_new_context() {
  const nybble::Tensor rows = random_weights(kind_of(NYB_Q8_0), {9, 64});
  const Values x = Values::normal({2, 64});
  const Values got(NYB_F32, {2, 9});
  nybble::matmul(x.array(), rows.to(NewContext().device, NYB_LAYOUT_ROWS), got.array());
  expect_close(got, product_on_cpu(x, rows), "the product");
}

void expect_programs(int from_source, int from_binaries, const std::string& what) {
  programs_from_source = programs_from_binaries = 0;
  multiply_in_a_new_context();
  expect(programs_from_source == from_source && programs_from_binaries == from_binaries, what, ": ",
         programs_from_source.load(), " programs came from source and ", programs_from_binaries.load(),
         " from binaries");
}

void expect_compiled(const std::string& what) { expect_programs(1, 0, what); }
void expect_loaded(const std::string& what) { expect_programs(0, 1, what); }

CHECK_CASE(cache, a_damaged_file_never_reaches_the_driver_and_is_replaced) {
  const Cache cache;
  expect_compiled("at first");
  expect_loaded("the second time");
  const std::string sound = cache.read();
  std::string flipped = sound;
  flipped[sound.size() - 100] ^= 1;
  for (const std::string& damaged : {flipped, sound.substr(0, sound.size() - 1), sound + '\n', std::string()}) {
    cache.write(damaged);
    expect_compiled(text("with a damaged file of ", damaged.size(), " bytes"));
  }
  expect_loaded("once it is replaced");
}

CHECK_CASE(cache, another_driver_or_source_replaces_the_file) {
  const Cache cache;
  expect_compiled("at first");
  // As another release would have written it, with a right checksum.
  std::string other = cache.read().substr(16);
  other.at(other.find("kernel void decode_rows")) = 'K';
  cache.write(text(std::hex, std::setfill('0'), std::setw(16), std::hash<std::string>()(other), other));
  expect_compiled("with other source");
  {
    const Tampered newer({.driver_version = "the next one"});
    expect_compiled("with a new driver");
    expect_loaded("with that driver again");
  }
  cache.only_file();
}

CHECK_CASE(cache, a_binary_that_the_driver_refuses) {
  const Cache cache;
  expect_compiled("at first");
  const Tampered refusing({.refuses_binaries = true});
  expect_programs(1, 1, "after the refusal");
}

CHECK_CASE(cache, writers_at_the_same_time) {
  const Cache cache;
  std::atomic<int> right = 0;
  std::vector<std::jthread> threads(3);
  for (std::jthread& thread : threads) thread = std::jthread([&] { multiply_in_a_new_context(), ++right; });
  threads.clear();
  expect(right == 3, "a product failed");
  cache.only_file();
  expect_loaded("after them");
}

// Permissions would not stop root, so a file stands where the folder should be, and then a folder where the file
// should.
CHECK_CASE(cache, a_folder_or_a_file_that_cannot_be_made) {
  const Cache cache;
  expect_compiled("at first");
  const fs::path file = cache.only_file();
  {
    const Variable named("NYBBLE_OPENCL_CACHE", (file / "cache").c_str());
    expect_compiled("below a file");
  }
  fs::remove(file);
  fs::create_directory(file);
  expect_compiled("with a folder in the file's place");
  expect(fs::is_directory(cache.only_file()), "the folder was replaced");
}

CHECK_CASE(cache, a_folder_is_read_unless_others_can_write_to_it) {
  const Cache cache;
  expect_compiled("at first");
  expect(fs::status(cache.only_file()).permissions() == (fs::perms::owner_read | fs::perms::owner_write),
         "others can open the file");
  fs::permissions(cache.folder, fs::perms::owner_read | fs::perms::owner_exec);
  expect_loaded("from a read-only folder");
  fs::permissions(cache.folder, fs::perms::all);
  expect_compiled("beside a folder that is open to all");
}

CHECK_CASE(cache, the_default_folders_are_made_private) {
  const Cache root;
  const Variable home("HOME", root.folder.c_str());
  const Variable named("NYBBLE_OPENCL_CACHE", nullptr);
  for (const bool has_xdg : {false, true}) {
    const Variable xdg("XDG_CACHE_HOME", has_xdg ? (root.folder / "xdg").c_str() : nullptr);
    const fs::path folder = root.folder / (has_xdg ? "xdg" : ".cache") / "nybble/opencl";
    {
      const Variable off("NYBBLE_OPENCL_CACHE", "");
      expect_compiled("with no cache");
      expect(!fs::exists(folder), folder, " was made");
    }
    expect_compiled("at first");
    expect(!fs::is_empty(folder) && fs::status(folder).permissions() == fs::perms::owner_all, folder, " is wrong");
  }
}

}  // namespace
}  // namespace checks
