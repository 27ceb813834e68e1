
#include <charconv>

#include "backends/device_list.hpp"

namespace nyb {
namespace {

struct Kind {
  nyb_device first;
  const DeviceList& (*device_list)();

  std::string_view name() const { return kDeviceKinds[first / kDevicesPerKind]; }
};

constexpr std::array kKinds{Kind{NYB_OPENCL, opencl::device_list}, Kind{NYB_CUDA, cuda::device_list},
                            Kind{NYB_ASCEND, ascend::device_list}};

}  // namespace

std::vector<nyb_device> usable_devices() {
  std::vector<nyb_device> devices{NYB_CPU};
  for (const Kind& kind : kKinds) {
    nyb_device device = kind.first;
    for (const DeviceList::Entry& entry : kind.device_list().entries()) {
      if (entry.unfit.empty()) devices.push_back(device);
      ++device;
    }
  }
  return devices;
}

nyb_device device_named(std::string_view name) {
  if (name == "cpu") return NYB_CPU;
  const size_t colon = std::min(name.find(':'), name.size());
  const auto kind = std::ranges::find(kKinds, name.substr(0, colon), &Kind::name);
  const std::string_view digits = colon < name.size() ? name.substr(colon + 1) : "0";
  uint8_t index = 0;
  const char* digits_end = digits.data() + digits.size();
  const auto [end, error] = std::from_chars(digits.data(), digits_end, index);
  if (kind == kKinds.end() || error != std::errc() || end != digits_end) {
    fail("unknown device ", quote(name),
         "; it must be cpu, cuda, opencl or ascend, with an optional index as in cuda:1");
  }
  device_of(kind->first + index);
  return kind->first + index;
}

const char* name_of(nyb_device device) {
  if (device == NYB_CPU) return "cpu";
  device_of(device);
  static const auto& names = *[] {
    auto* all = new std::vector<std::string>;  // never freed, so that callers may keep them during exit
    for (nyb_device each = 0; each < kDevicesPerKind * std::ssize(kDeviceKinds); ++each)
      all->push_back(join(DeviceName{each}));
    return all;
  }();
  return names[device].c_str();
}

const Device& device_of(nyb_device device) { return device == NYB_CPU ? cpu::device() : *accelerator_of(device); }

const Accelerator* accelerator_of(nyb_device device) {
  if (device == NYB_CPU) return nullptr;
  const int index = device % kDevicesPerKind;
  const auto kind = std::ranges::find(kKinds, device - index, &Kind::first);
  if (kind == kKinds.end())
    fail("unknown device ", device, "; it must be NYB_CPU, or a kind such as NYB_CUDA plus an index");
  const DeviceList& list = kind->device_list();
  const auto refuse = [&](const auto&... cause) {
    fail<NYB_ERROR_DEVICE>("cannot use ", DeviceName{device}, ": ", cause...);
  };
  if (list.entries().empty()) refuse(list.missing);
  if (index >= std::ssize(list.entries()))
    refuse("the last one on this machine is ", kind->name(), ':', list.entries().size() - 1);
  if (!list.entries()[index].unfit.empty()) refuse(list.entries()[index].unfit);
  return list.entries()[index].device;
}

}  // namespace nyb
