#include "media/source/address.h"

#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>

namespace nybble {
namespace {

struct Network {
  std::array<uint8_t, 12> start;
  int bits;

  bool holds(const uint8_t* address) const {
    for (int bit = 0; bit < bits; ++bit) {
      if (((address[bit / 8] ^ start[bit / 8]) & 0x80 >> bit % 8) != 0) return false;
    }
    return true;
  }
};

// All but Azure's are in IANA's registries of addresses for special purposes.
constexpr Network kSpecialV4[] = {
    {{0}, 8},                  // this network
    {{10}, 8},                 // private
    {{100, 64}, 10},           // shared by a carrier, or by an overlay network
    {{127}, 8},                // loopback
    {{168, 63, 129, 16}, 32},  // Azure's platform, as its machines see it
    {{169, 254}, 16},          // link-local
    {{172, 16}, 12},           // private
    {{192, 0, 0}, 24},         // protocol assignments
    {{192, 0, 2}, 24},         // documentation
    {{192, 88, 99}, 24},       // 6to4 relays
    {{192, 168}, 16},          // private
    {{198, 18}, 15},           // benchmarks
    {{198, 51, 100}, 24},      // documentation
    {{203, 0, 113}, 24},       // documentation
    {{224}, 3},                // multicast, reserved and broadcast
};
constexpr Network kGlobalV6 = {{0x20}, 3};
constexpr Network kSpecialV6[] = {
    {{0x20, 0x01}, 23},              // protocol assignments, such as Teredo
    {{0x20, 0x01, 0x0d, 0xb8}, 32},  // documentation
    {{0x3f, 0xff}, 20},              // documentation
};
// An IPv4 address follows each of these.
constexpr Network kWrappersOfV4[] = {
    {{0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff}, 96},  // mapped
    {{0, 0x64, 0xff, 0x9b}, 96},                       // NAT64
    {{0x20, 0x02}, 16},                                // 6to4
};

bool is_outside(std::span<const Network> networks, const uint8_t* address) {
  return std::ranges::none_of(networks, [&](const Network& each) { return each.holds(address); });
}

}  // namespace

bool is_public_address(const sockaddr& address) {
  if (address.sa_family == AF_INET) {
    const in_addr& v4 = reinterpret_cast<const sockaddr_in&>(address).sin_addr;
    return is_outside(kSpecialV4, reinterpret_cast<const uint8_t*>(&v4));
  }
  if (address.sa_family != AF_INET6) return false;
  const uint8_t* v6 = reinterpret_cast<const sockaddr_in6&>(address).sin6_addr.s6_addr;
  for (const Network& wrapper : kWrappersOfV4) {
    if (wrapper.holds(v6)) return is_outside(kSpecialV4, v6 + wrapper.bits / 8);
  }
  return kGlobalV6.holds(v6) && is_outside(kSpecialV6, v6);
}

}  // namespace nybble
