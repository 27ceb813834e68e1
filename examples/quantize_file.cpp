// Quantizes every tensor of a GGUF file of floats, one at a time: quantize_file IN.gguf OUT.gguf FORMAT
#include <iostream>
#include <nybble/nybble.hpp>

int main(int argc, char** argv) try {
  if (argc != 4) throw std::invalid_argument("usage: quantize_file IN.gguf OUT.gguf FORMAT");
  const nybble::GgufFile in(argv[1]);
  nybble::GgufWriter out(argv[2]);
  const nyb_format format = nybble::format_from_name(argv[3]);

  for (size_t i = 0; i < in.metadata_count(); ++i) out.add_metadata(in.metadata(i));
  for (size_t i = 0; i < in.tensor_count(); ++i) {
    auto [name, desc] = in.tensor_info(i);
    desc.format = format;
    out.declare(name, desc);
  }
  for (size_t i = 0; i < in.tensor_count(); ++i) {
    const nybble::Tensor floats = in.tensor(i);
    const nyb_tensor_desc desc = floats.desc();
    const nybble::Extents shape(desc.shape, desc.rank);
    out.write(nybble::quantize(nybble::array(floats.bytes().data(), desc.format, shape), format));
  }
  out.commit();
  return 0;
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
