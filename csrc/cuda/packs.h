// Packs of eight elements: their loads, stores and conversions.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "device.h"

// Loops over a pack must unroll, or its array would leave the registers.
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)

namespace megafp8::gpu {

// `count` adjacent columns from `start`: a pack, less at the end of a row, and none beyond it.
struct Span {
  Index start;
  int count;

  INLINE explicit operator bool() const { return count > 0; }
  INLINE Span operator+(Index offset) const { return {start + offset, count}; }
};

template <class Size>
INLINE Span span_at(Size start, Size columns) {
  return {start, int(greater<Size>(0, lesser<Size>(columns - start, PACK)))};
}

struct Values {
  Real at[PACK];

  INLINE Real& operator[](int i) { return at[i]; }
  INLINE Real operator[](int i) const { return at[i]; }
};

template <class Formula>
INLINE Values values_of(Formula formula) {
  Values values;
  UNROLLED(i, PACK) values[i] = formula(i);
  return values;
}

// A pack as it is stored, with elements of `BYTES`.
template <int BYTES>
struct Raw {
  Bits words[2 * BYTES];

  INLINE Bits get(int i) const {
    return words[i * BYTES / 4] >> (i * BYTES % 4 * 8) & (0xFFFFFFFFu >> (32 - 8 * BYTES));
  }
  INLINE void insert(int i, Bits element) { words[i * BYTES / 4] |= element << (i * BYTES % 4 * 8); }  // Over a zero.
};

template <int BYTES>
using Element = std::conditional_t<BYTES == 1, uint8_t, std::conditional_t<BYTES == 2, uint16_t, uint32_t>>;

template <int BYTES>
INLINE bool is_wide(const char* address, int count) {
  return count == PACK && reinterpret_cast<uintptr_t>(address) % lesser(16, PACK * BYTES) == 0;
}

template <int BYTES>
INLINE Raw<BYTES> fetch_wide(const char* address) {
  Raw<BYTES> raw;
  if constexpr (BYTES == 1) {
    const uint2 wide = *reinterpret_cast<const uint2*>(address);
    raw.words[0] = wide.x, raw.words[1] = wide.y;
  } else {
    UNROLLED(i, BYTES / 2) {
      const uint4 wide = reinterpret_cast<const uint4*>(address)[i];
      Bits* words = raw.words + 4 * i;
      words[0] = wide.x, words[1] = wide.y, words[2] = wide.z, words[3] = wide.w;
    }
  }
  return raw;
}

template <int BYTES>
INLINE void put_wide(char* address, const Raw<BYTES>& raw) {
  if constexpr (BYTES == 1) {
    *reinterpret_cast<uint2*>(address) = {raw.words[0], raw.words[1]};
  } else {
    UNROLLED(i, BYTES / 2) {
      const Bits* words = raw.words + 4 * i;
      reinterpret_cast<uint4*>(address)[i] = {words[0], words[1], words[2], words[3]};
    }
  }
}

template <int BYTES>
CALLED Raw<BYTES> fetch_ragged(const char* address, int count) {
  if (is_wide<BYTES>(address, count)) return fetch_wide<BYTES>(address);
  Raw<BYTES> raw{};
  UNROLLED(i, PACK) if (i < count) raw.insert(i, reinterpret_cast<const Element<BYTES>*>(address)[i]);
  return raw;
}

template <int BYTES>
CALLED void put_ragged(char* address, int count, Raw<BYTES> raw) {
  if (is_wide<BYTES>(address, count)) return put_wide<BYTES>(address, raw);
  UNROLLED(i, PACK) if (i < count) reinterpret_cast<Element<BYTES>*>(address)[i] = raw.get(i);
}

// `WHOLE` promises that every pack is full and aligned, which leaves only predicated wide accesses in the code.
// Elements beyond the span read as zero.
template <int BYTES, bool WHOLE>
INLINE Raw<BYTES> fetch(Row row, Span span) {
  const char* address = row.data + span.start * BYTES;
  if constexpr (WHOLE) return span ? fetch_wide<BYTES>(address) : Raw<BYTES>{};
  else return fetch_ragged<BYTES>(address, span.count);
}

template <int BYTES, bool WHOLE>
INLINE void put(Row row, Span span, const Raw<BYTES>& raw) {
  char* address = row.data + span.start * BYTES;
  if constexpr (!WHOLE) put_ragged<BYTES>(address, span.count, raw);
  else if (span) put_wide<BYTES>(address, raw);
}

INLINE Real from_half(Bits code) { return __half2float(__ushort_as_half(uint16_t(code))); }

// How a kernel reads and writes one float type.
template <Type TYPE, bool WHOLE_PACKS>
struct Access {
  static constexpr bool WHOLE = WHOLE_PACKS;
  static constexpr int BYTES = TYPE == Type::f32 ? 4 : 2;
  using Stored = Raw<BYTES>;

  INLINE static Values widened(const Stored& raw) {
    return values_of([&](int i) {
      if constexpr (TYPE == Type::bf16) return as_real(i % 2 ? raw.words[i / 2] & 0xFFFF0000u : raw.words[i / 2] << 16);
      else return TYPE == Type::f32 ? as_real(raw.get(i)) : from_half(raw.get(i));
    });
  }

  INLINE static Stored narrowed(const Values& values) {
    Stored raw;
    UNROLLED(i, 2 * BYTES) {
      if constexpr (TYPE == Type::f32) raw.words[i] = as_bits(values[i]);
      else if constexpr (TYPE == Type::f16) raw.words[i] = word_of(__floats2half2_rn(values[2 * i], values[2 * i + 1]));
      else raw.words[i] = word_of(__floats2bfloat162_rn(values[2 * i], values[2 * i + 1]));
    }
    return raw;
  }

  // Fetching all of a thread's packs before widening any keeps several loads in flight.
  INLINE static Stored fetch(Row row, Span span) { return gpu::fetch<BYTES, WHOLE>(row, span); }
  INLINE static Stored fetch_if(Row row, Span span) { return fetch(row, {span.start, row ? span.count : 0}); }
  INLINE static void put(Row row, Span span, const Stored& raw) { gpu::put<BYTES, WHOLE>(row, span, raw); }
  INLINE static Values load(Row row, Span span) { return widened(fetch(row, span)); }
  INLINE static void store(Row row, Span span, const Values& values) { put(row, span, narrowed(values)); }

  // For a span that is not empty, unless packs may be ragged.
  INLINE static Values padded(Span span, const Values& values, Real filler = 0) {
    return values_of([&](int i) { return WHOLE || i < span.count ? values[i] : filler; });
  }

  // The greater magnitudes of two stored words, element by element. For 16-bit types that is one instruction for two
  // elements. A NaN wins.
  INLINE static Bits greater_magnitudes(Bits magnitudes, Bits word) {
    if constexpr (TYPE == Type::f32) {
      return greater(magnitudes, word & ~SIGN);
    } else {
      using Pair = std::conditional_t<TYPE == Type::f16, __half2, __nv_bfloat162>;
      return word_of(__hmax2_nan(pair_of<Pair>(magnitudes), __habs2(pair_of<Pair>(word))));
    }
  }

  // The greatest of the magnitudes in such a word, as the bits of a float.
  INLINE static Bits greatest_in(Bits magnitudes) {
    if constexpr (TYPE == Type::f32) return magnitudes;
    const Bits greatest = greater(magnitudes >> 16, magnitudes & 0xFFFFu);
    return TYPE == Type::f16 ? magnitude(from_half(greatest)) : greatest << 16;
  }

 private:
  template <class Pair>
  INLINE static Bits word_of(Pair pair) {
    return reinterpret_cast<const Bits&>(pair);
  }

  template <class Pair>
  INLINE static Pair pair_of(Bits word) {
    return reinterpret_cast<const Pair&>(word);
  }
};

template <class A>
using Floats = Access<Type::f32, A::WHOLE>;

#if __CUDA_ARCH__ >= 890
INLINE Raw<1> to_fp8(const Values& values, Type format) {
  Raw<1> data{};
  const auto convert = [&](__nv_fp8_interpretation_t kind) {
    UNROLLED(i, PACK / 2) {
      const Bits pair = __nv_cvt_float2_to_fp8x2({values[2 * i], values[2 * i + 1]}, __NV_SATFINITE, kind);
      data.words[i / 2] |= pair << (i % 2 * 16);
    }
  };
  format == Type::e4m3 ? convert(__NV_E4M3) : convert(__NV_E5M2);
  return data;
}
#else
// Cards before Ada lack the FP8 instructions, and CUDA's substitute for them goes through FP64.
CALLED Raw<1> to_fp8(Values values, Type format) {
  Raw<1> data{};
  UNROLLED(i, PACK) data.insert(i, fp8_code(values[i], format));
  return data;
}
#endif

INLINE Values from_fp8(const Raw<1>& data, Type format) {
  if (format == Type::e5m2) return values_of([&](int i) { return from_half(data.get(i) << 8); });
  return values_of([&](int i) {
#if __CUDA_ARCH__ >= 890
    const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(uint16_t(data.words[i / 4] >> (i / 2 % 2 * 16)), __NV_E4M3);
    return from_half(i % 2 ? pair.y : pair.x);
#else
    return from_half(e4m3_as_half(data.get(i) << 8)) * 256;
#endif
  });
}

INLINE Values operator*(const Values& values, Real factor) {
  return values_of([&](int i) { return values[i] * factor; });
}

INLINE Values operator*(const Values& a, const Values& b) {
  return values_of([&](int i) { return a[i] * b[i]; });
}

INLINE Values operator+(const Values& a, const Values& b) {
  return values_of([&](int i) { return a[i] + b[i]; });
}

}  // namespace megafp8::gpu
