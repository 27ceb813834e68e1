// The reader on damaged files, and the writer's order of calls. The Python tests compare both with the gguf package.
#include <cstring>
#include <fstream>
#include <sstream>

#include "reference.hpp"
#include "scratch_folder.hpp"

namespace {

using nybble::GgufFile;
using nybble::GgufWriter;
using reference::fails;

class Gguf : public ScratchFolder {
 protected:
  // The last tensor ends where the file does.
  std::string small_file() const {
    const nyb_string words[] = {{"one", 3}, {"", 0}};
    const uint32_t alignment = 32;
    GgufWriter writer(folder / "small.gguf");
    writer.add_metadata({sizeof(nyb_metadata), {"words", 5}, NYB_VALUE_STRING, 1, 2, words});
    writer.add_metadata({sizeof(nyb_metadata), {"general.alignment", 17}, NYB_VALUE_U32, 0, 1, &alignment});
    for (const char* name : {"a", "b"}) writer.declare(name, matrix.desc);
    writer.write(matrix.tensor());
    writer.write(nybble::pack(matrix.tensor()));
    writer.commit();
    std::ostringstream contents;
    contents << std::ifstream(folder / "small.gguf", std::ios::binary).rdbuf();
    return contents.str();
  }

  reference::Matrix matrix{NYB_Q4_0, 16, 32};
};

TEST_F(Gguf, TensorsOutliveTheirFile) {
  const auto path = write("copy.gguf", small_file());
  const nybble::Tensor tensor = GgufFile(path).tensor("b");
  EXPECT_EQ(reference::Matrix(tensor).bytes, matrix.bytes);
  EXPECT_THAT([&] { GgufFile(path).tensor("c"); }, fails(NYB_ERROR_INDEX, "has no tensor 'c'"));
  EXPECT_THAT([&] { GgufFile(path).tensor(2); }, fails(NYB_ERROR_INDEX, "no tensor 2 among 2"));
}

TEST_F(Gguf, AnUnknownTypeIsListedAndOnlyItsTensorIsRefused) {
  for (const auto& [type, listed_as] : {std::pair{77U, 77}, {uint32_t{NYB_INT4}, -1}}) {
    std::string bytes = small_file();
    const std::string name_and_rank("a\2\0\0\0", 5);
    std::memcpy(&bytes[bytes.find(name_and_rank) + name_and_rank.size() + 2 * sizeof(int64_t)], &type, sizeof(type));
    const GgufFile file(write("future.gguf", bytes));
    const nyb_tensor_desc desc = file.tensor_info(0).desc;
    const nyb_stored_tensor stored = file.tensor_stored(0);
    EXPECT_EQ(std::tuple(desc.format, desc.rank, desc.shape[0], desc.shape[1]), std::tuple(listed_as, 2, 16, 32));
    EXPECT_EQ(std::tuple(stored.type, stored.known, stored.bytes), std::tuple(type, 0, 16 * 18));
    const std::string words = "'a' has type number " + std::to_string(type);
    EXPECT_THAT([&] { file.tensor("a"); }, fails(NYB_ERROR_VALUE, words.c_str()));
    EXPECT_EQ(reference::Matrix(file.tensor("b")).bytes, matrix.bytes);
  }
}

TEST_F(Gguf, AFileCutAnywhereSaysSo) {
  const std::string whole = small_file();
  for (size_t size = 1; size < whole.size(); ++size) {
    EXPECT_THAT([&] { GgufFile(write("cut.gguf", whole.substr(0, size))); }, fails(NYB_ERROR_VALUE, "cut off")) << size;
  }
}

TEST_F(Gguf, AnyDamagedHeaderByteIsRefusedOrLeavesTensorsWithinTheFile) {
  const std::string whole = small_file();
  int refused = 0;
  for (size_t at = 0; at < whole.size() - 2 * matrix.bytes.size(); ++at) {
    for (const char byte : {'\x00', '\x01', '\x09', '\x20', '\x7f', '\x80', '\xff'}) {
      std::string damaged = whole;
      damaged[at] = byte;
      try {
        const GgufFile file(write("damaged.gguf", damaged));
        for (size_t i = 0; i < file.tensor_count(); ++i) {
          const nybble::Tensor tensor = file.tensor(i);
          const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes().data()), tensor.bytes().size());
          EXPECT_NE(damaged.find(bytes), std::string::npos);
        }
      } catch (const nybble::Error& error) {
        EXPECT_EQ(error.status(), NYB_ERROR_VALUE) << error.what();
        ++refused;
      }
    }
  }
  EXPECT_GT(refused, 500);
}

TEST_F(Gguf, TheWriterRefusesCallsOutOfOrderAndLeavesNoTrace) {
  {
    GgufWriter writer(folder / "out.gguf");
    for (const char* name : {"a", "b"}) writer.declare(name, matrix.desc);
    const reference::Matrix other(NYB_Q8_0, 16, 32);
    EXPECT_THAT([&] { writer.declare("a", matrix.desc); }, fails(NYB_ERROR_VALUE, "'a' is given twice"));
    EXPECT_THAT([&] { writer.write(other.tensor()); }, fails(NYB_ERROR_VALUE, "'a' was declared as q4_0 [16, 32]"));
    writer.write(matrix.tensor());
    EXPECT_THAT([&] { writer.declare("c", matrix.desc); }, fails(NYB_ERROR_VALUE, "before the first tensor"));
    EXPECT_THAT([&] { writer.commit(); }, fails(NYB_ERROR_VALUE, "'b' is declared but not written"));
    writer.write(matrix.tensor());
    EXPECT_THAT([&] { writer.write(matrix.tensor()); }, fails(NYB_ERROR_VALUE, "already written"));
  }
  EXPECT_TRUE(std::filesystem::is_empty(folder));
}

TEST_F(Gguf, OnlyAFileThatIsNamedAsAShardMayBeOne) {
  const uint16_t count = 3;
  const nyb_metadata entry{sizeof(nyb_metadata), {"split.count", 11}, NYB_VALUE_U16, 0, 1, &count};
  for (const char* name : {"whole.gguf", "m-00001-of-00002.gguf"})
    EXPECT_THAT([&] { GgufWriter(folder / name).add_metadata(entry); }, fails(NYB_ERROR_VALUE, "-of-00003.gguf"));
  EXPECT_NO_THROW(GgufWriter(folder / "m-00001-of-00003.gguf").add_metadata(entry));
}

TEST_F(Gguf, RunsOfRowsAndALateStringGiveTheSameFile) {
  const nybble::Tensor rows = matrix.tensor();
  const auto start = [&](const char* name) {
    GgufWriter writer(folder / name);
    writer.declare("a", matrix.desc);
    writer.declare("b", matrix.desc);
    return writer;
  };
  const auto set = [](GgufWriter& writer, std::string_view value) {
    const nyb_string text{value.data(), value.size()};
    writer.add_metadata({sizeof(nyb_metadata), {"sum", 3}, NYB_VALUE_STRING, 0, 1, &text});
  };
  GgufWriter whole = start("whole.gguf");
  set(whole, "1234");
  whole.write(rows);
  whole.write(rows);
  whole.commit();

  GgufWriter parts = start("parts.gguf");
  set(parts, "0000");
  parts.write(rows.slice(0, 5));
  EXPECT_THAT([&] { parts.write(rows); }, fails(NYB_ERROR_VALUE, "'a' lacks only 11 of its rows"));
  EXPECT_THAT([&] { set(parts, "12345"); }, fails(NYB_ERROR_VALUE, "a string of the same size"));
  set(parts, "1234");
  parts.write(rows.slice(5, 11));
  parts.write(rows.slice(0, 15));
  EXPECT_THAT([&] { parts.commit(); }, fails(NYB_ERROR_VALUE, "'b' is declared but not written"));
  parts.write(rows.slice(15, 1));
  parts.commit();

  const auto contents = [&](const char* name) {
    return (std::ostringstream() << std::ifstream(folder / name, std::ios::binary).rdbuf()).str();
  };
  EXPECT_EQ(contents("parts.gguf"), contents("whole.gguf"));
}

}  // namespace
