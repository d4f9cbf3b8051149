// Which addresses a client may make the server connect to.
#pragma once

#include <sys/socket.h>

namespace nybble {

// False for all that is not routed across the internet: loopback, private, link-local, shared,
// multicast and reserved ranges, and the IPv6 forms that hold such an IPv4 address.
bool is_public_address(const sockaddr& address);

}  // namespace nybble
