// What ggml's CPU back end calls for each node of a graph that touches the plug-in's buffers.
#pragma once

namespace nybble::llama {

// A ggml::cpu::extra_buffer_type, as the context of a buffer type.
void* operations();

}  // namespace nybble::llama
