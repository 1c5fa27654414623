// Runs one oneDNN eltwise primitive on raw elements from stdin, and writes its output to stdout.
// Usage: run_onednn ALGORITHM ALPHA BETA TYPE IMPLEMENTATION fwd|bwd
// For bwd, the second half of the input is the incoming gradient. Status 3 means "refused".
#include <oneapi/dnnl/dnnl.hpp>
#include <oneapi/dnnl/dnnl_debug.h>

#include <cstdio>
#include <map>
#include <string>
#include <vector>

using namespace dnnl;

static algorithm algorithm_named(const std::string &name) {
  for (int code = 0x20; code < 0x110; ++code)
    if ("eltwise_" + name == dnnl_alg_kind2str(dnnl_alg_kind_t(code))) return algorithm(code);
  throw std::runtime_error("no algorithm " + name);
}

template <typename Descriptor>
static void choose(Descriptor &descriptor, const std::string &implementation) {
  while (std::string(descriptor.impl_info_str()).rfind(implementation, 0) != 0)
    if (!descriptor.next_impl()) throw std::runtime_error("no implementation " + implementation);
}

int main(int, char **argv) try {
  const std::map<std::string, memory::data_type> types = {
      {"bf16", memory::data_type::bf16}, {"f32", memory::data_type::f32},
      {"u8", memory::data_type::u8}, {"s8", memory::data_type::s8}};
  const algorithm kind = algorithm_named(argv[1]);
  const float alpha = std::stof(argv[2]), beta = std::stof(argv[3]);
  const memory::data_type type = types.at(argv[4]);
  const bool backward = std::string(argv[6]) == "bwd";

  std::vector<char> input(1 << 20);
  const size_t bytes = std::fread(input.data(), 1, input.size(), stdin) / (backward ? 2 : 1);
  std::vector<char> output(bytes);
  const engine cpu(engine::kind::cpu, 0);
  stream queue(cpu);
  const memory::dim count = bytes / memory::data_type_size(type);
  const memory::desc layout({count}, type, memory::format_tag::a);
  const memory data(layout, cpu, input.data()), result(layout, cpu, output.data());

  eltwise_forward::primitive_desc forward(
      cpu, prop_kind::forward_training, kind, layout, layout, alpha, beta);
  if (backward) {
    eltwise_backward::primitive_desc descriptor(cpu, kind, layout, layout, layout, alpha, beta, forward);
    choose(descriptor, argv[5]);
    const memory gradient(layout, cpu, input.data() + bytes);
    eltwise_backward(descriptor).execute(queue, {{DNNL_ARG_SRC, data}, {DNNL_ARG_DST, data},
        {DNNL_ARG_DIFF_DST, gradient}, {DNNL_ARG_DIFF_SRC, result}});
  } else {
    choose(forward, argv[5]);
    eltwise_forward(forward).execute(queue, {{DNNL_ARG_SRC, data}, {DNNL_ARG_DST, result}});
  }
  queue.wait();
  std::fwrite(output.data(), 1, bytes, stdout);
} catch (const dnnl::error &) {
  return 3;
}
