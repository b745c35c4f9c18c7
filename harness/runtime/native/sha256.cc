#include "sha256.h"

#include <array>
#include <cstdint>
#include <cstring>

namespace harness {
namespace {

using HashState = std::array<uint32_t, 8>;
constexpr size_t kHashBlock = 64;
constexpr HashState kInitialHash = {0x6a09e667, 0xbb67ae85, 0x3c6ef372, 0xa54ff53a,
                                    0x510e527f, 0x9b05688c, 0x1f83d9ab, 0x5be0cd19};
constexpr uint32_t kRoundConstants[64] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2};

constexpr uint32_t rotr(uint32_t x, int bits) { return x >> bits | x << (32 - bits); }

void compress(HashState& state, const char* block) {
  uint32_t w[64];
  std::memcpy(w, block, kHashBlock);
  auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 64
  for (int t = 0; t < 64; ++t) {
    w[t] = t < 16 ? __builtin_bswap32(w[t])
                  : w[t - 16] + (rotr(w[t - 15], 7) ^ rotr(w[t - 15], 18) ^ w[t - 15] >> 3) +
                        w[t - 7] + (rotr(w[t - 2], 17) ^ rotr(w[t - 2], 19) ^ w[t - 2] >> 10);
    const uint32_t t1 = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                        kRoundConstants[t] + w[t];
    const uint32_t t2 = (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    h = g, g = f, f = e, e = d + t1, d = c, c = b, b = a, a = t1 + t2;
  }
  const HashState added = {a, b, c, d, e, f, g, h};
  for (size_t n = 0; n < state.size(); ++n) state[n] += added[n];
}

}  // namespace

std::string sha256(std::string_view content) {
  HashState state = kInitialHash;
  const size_t whole = content.size() / kHashBlock * kHashBlock;
  for (size_t at = 0; at < whole; at += kHashBlock) compress(state, &content[at]);
  std::string last = std::string(content.substr(whole)) + '\x80';
  while (last.size() % kHashBlock != kHashBlock - 8) last += '\0';
  for (int shift = 56; shift >= 0; shift -= 8) last += char(uint64_t{content.size()} * 8 >> shift);
  for (size_t at = 0; at < last.size(); at += kHashBlock) compress(state, &last[at]);
  std::string digits;
  for (const uint32_t word : state) {
    for (int shift = 28; shift >= 0; shift -= 4) digits += "0123456789abcdef"[word >> shift & 15];
  }
  return digits;
}

}  // namespace harness
