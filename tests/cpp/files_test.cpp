// Opening and replacing files, which each operating system does in its own way.
#ifdef _WIN32
#include <windows.h>
#endif

#include <optional>
#include <set>

#include "reference.hpp"
#include "scratch_folder.hpp"

namespace {

namespace fs = std::filesystem;
using nybble::GgufFile;
using nybble::GgufWriter;
using reference::fails;
using reference::Matrix;

class Files : public ScratchFolder {
 protected:
  static GgufWriter written(const fs::path& path, const Matrix& matrix) {
    GgufWriter writer(path);
    writer.declare("w", matrix.desc);
    writer.write(matrix.tensor());
    return writer;
  }

  static void save(const fs::path& path, const Matrix& matrix) { written(path, matrix).commit(); }
  static auto bytes_in(const fs::path& path) { return Matrix(GgufFile(path).tensor("w")).bytes; }

  static std::set<fs::path> paths_in(const fs::path& parent) { return {fs::directory_iterator(parent), {}}; }

  // Each is several pages long, and the second is the shorter.
  Matrix older{NYB_Q8_0, 64, 1024};
  Matrix newer{NYB_Q4_0, 32, 1024};
  fs::path model = folder / "model.gguf";
};

// The standard library names the files by itself, in UTF-16 on Windows. No single code page has all these letters.
TEST_F(Files, MayHaveAnyLettersInTheirPaths) {
  const fs::path parent = folder / u8"Zo\u00eb's mod\u00e8les \u6a21\u578b \U0001f999";
  fs::create_directory(parent);
  const fs::path path = parent / u8"\u0141\u00f3d\u017a \u03b1.gguf";
  save(path, older);
  save(path, newer);
  EXPECT_EQ(paths_in(parent), std::set{path});
  EXPECT_EQ(bytes_in(path), newer.bytes);
  EXPECT_EQ(GgufFile(path).shard_path(0), path);
  EXPECT_THAT([&] { GgufFile(parent / u8"\u00e9.gguf"); }, fails(NYB_ERROR_IO, "\xc3\xa9.gguf': No such file"));
}

TEST_F(Files, ThatAreMappedCanBeReplacedAndKeepTheirBytes) {
  save(model, older);
  std::optional<nybble::Tensor> first = GgufFile(model).tensor("w");
  save(model, newer);
  std::optional<nybble::Tensor> second = GgufFile(model).tensor("w");
  save(model, older);
  EXPECT_EQ(Matrix(*first).bytes, older.bytes);
  EXPECT_EQ(Matrix(*second).bytes, newer.bytes);
  EXPECT_EQ(bytes_in(model), older.bytes);
  first.reset();
  second.reset();
  EXPECT_EQ(paths_in(folder), std::set{model});
}

TEST_F(Files, CanBeWrittenFromTheirOwnMapping) {
  save(model, older);
  const GgufFile file(model);
  GgufWriter writer(model);
  writer.declare("renamed", older.desc);
  writer.write(file.tensor("w"));
  writer.commit();
  EXPECT_EQ(Matrix(GgufFile(model).tensor("renamed")).bytes, older.bytes);
}

TEST_F(Files, StayAsTheyAreUntilTheCommit) {
  save(model, older);
  {
    const GgufWriter abandoned = written(model, newer);
    EXPECT_EQ(bytes_in(model), older.bytes);
  }
  EXPECT_EQ(bytes_in(model), older.bytes);
  EXPECT_EQ(paths_in(folder), std::set{model});
}

TEST_F(Files, ThatCannotBeUsedGiveTheirErrno) {
  const auto errno_of = [](auto call) {
    try {
      call();
    } catch (const nybble::Error& error) {
      return error.system_code();
    }
    return 0;
  };
  EXPECT_EQ(errno_of([&] { GgufFile{model}; }), ENOENT);
  EXPECT_EQ(errno_of([&] { GgufFile{folder}; }), EISDIR);
  EXPECT_EQ(errno_of([&] { GgufWriter{folder}; }), EISDIR);
  EXPECT_EQ(errno_of([&] { GgufWriter{folder / "missing" / "model.gguf"}; }), ENOENT);
  EXPECT_TRUE(fs::is_empty(folder));
}

#ifdef _WIN32
TEST_F(Files, NeedPathsInUtf8) {
  nyb_gguf* file = nullptr;
  EXPECT_EQ(nyb_gguf_open("caf\xe9.gguf", &file), NYB_ERROR_VALUE);
  EXPECT_THAT(nyb_last_error(), testing::HasSubstr("is not UTF-8"));
}

TEST_F(Files, WithAColonInTheirNameAreRefusedAtOnce) {
  EXPECT_THAT([&] { GgufWriter{folder / "llama3:8b.gguf"}; }, fails(NYB_ERROR_IO, "Invalid argument"));
}

// fopen, and so llama.cpp, does not let others rename what it has open.
TEST_F(Files, ThatAnotherProgramHoldsAreRefusedUntouched) {
  save(model, older);
  {
    GgufWriter late = written(model, newer);
    HANDLE held = CreateFileW(model.c_str(), GENERIC_READ, FILE_SHARE_READ, nullptr, OPEN_EXISTING, 0, nullptr);
    EXPECT_THAT([&] { GgufWriter{model}; }, fails(NYB_ERROR_IO, "a program has it open"));
    EXPECT_THAT([&] { late.commit(); }, fails(NYB_ERROR_IO, "a program has it open"));
    CloseHandle(held);
  }
  EXPECT_EQ(bytes_in(model), older.bytes);
  EXPECT_EQ(paths_in(folder), std::set{model});
}

TEST_F(Files, ThatAreReadOnlyAreRefusedAtOnce) {
  save(model, older);
  SetFileAttributesW(model.c_str(), FILE_ATTRIBUTE_READONLY);
  EXPECT_THAT([&] { GgufWriter{model}; }, fails(NYB_ERROR_IO, "Permission denied"));
  SetFileAttributesW(model.c_str(), FILE_ATTRIBUTE_NORMAL);
}
#endif

}  // namespace
