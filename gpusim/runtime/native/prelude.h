// What generated kernels call. Each function follows torch's eager semantics, and vectorises.
typedef unsigned char u8;
typedef int i32;
typedef long long i64;
#define EACH_LANE _Pragma("omp simd")
#define INLINE static inline __attribute__((always_inline))

template <class T> INLINE T minimum(T a, T b) { return ((a < b) | (a != a)) ? a : b; }
template <class T> INLINE T maximum(T a, T b) { return ((a > b) | (a != a)) ? a : b; }
template <class T> INLINE T at_least(T a, T low) { return a < low ? low : a; }
template <class T> INLINE T at_most(T a, T high) { return a > high ? high : a; }
template <class T> INLINE T select(i32 mask, T a, T b) { return mask ? a : b; }
template <class T> INLINE T sign(T a) { return select<T>(a > 0, 1, select<T>(a < 0, -1, 0)); }
template <class T> INLINE T absolute(T a) { return a < 0 ? -a : a; }

// Integers are already whole.
#define ROUNDING(name, builtin)                            \
  template <class T> INLINE T name(T a) { return a; }      \
  INLINE float name(float a) { return builtin##f(a); }     \
  INLINE double name(double a) { return builtin(a); }
ROUNDING(round_down, __builtin_floor)
ROUNDING(round_up, __builtin_ceil)
ROUNDING(round_to_zero, __builtin_trunc)
ROUNDING(round_to_even, __builtin_rint)

INLINE float square_root(float a) { return __builtin_sqrtf(a); }
INLINE double square_root(double a) { return __builtin_sqrt(a); }
INLINE float fused(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double fused(double a, double b, double c) { return __builtin_fma(a, b, c); }

template <class T> INLINE T lerp(T a, T b, T weight) {
  i32 is_near = absolute(weight) < T(0.5);
  return fused(select(is_near, weight, weight - 1), b - a, select(is_near, a, b));
}

// Python's division: a remainder takes the sign of the divisor.
template <class T> INLINE T with_sign_of(T rest, T b) { return ((rest != 0) & ((rest < 0) != (b < 0))) ? rest + b : rest; }
template <class T> INLINE T modulo(T a, T b) { return with_sign_of<T>(a % b, b); }
INLINE float modulo(float a, float b) { return with_sign_of(fused(-round_down(a / b), b, a), b); }
INLINE double modulo(double a, double b) { return with_sign_of(fused(-round_down(a / b), b, a), b); }
INLINE i32 floor_divide(i32 a, i32 b) { return (a - modulo(a, b)) / b; }
INLINE i64 floor_divide(i64 a, i64 b) { return (a - modulo(a, b)) / b; }

// An index that is out of range must not reach memory.
INLINE i64 within(i64 index, i64 size) { return at_most<i64>(at_least<i64>(index < 0 ? index + size : index, 0), size - 1); }

template <class To, class From> INLINE To bit_cast(From a) {
  To bits;
  __builtin_memcpy(&bits, &a, sizeof bits);
  return bits;
}

INLINE double log1p_of(double a) { return __builtin_log1p(a); }
// The C library's does not vectorise. With 1 + a = m 2^e and m near 1, log(m) = 2 atanh((m - 1) / (m + 1)).
INLINE float log1p_of(float a) {
  float sum = 1 + a;
  i32 exponent = (bit_cast<i32>(sum) - 0x3f3504f3) >> 23;  // the bits of sqrt(1/2)
  float m = bit_cast<float>(bit_cast<i32>(sum) - (exponent << 23));
  float s = (m - 1) / (m + 1), z = s * s;
  float series = 2 * s * (1 + z * (1.f / 3 + z * (1.f / 5 + z * (1.f / 7 + z * (1.f / 9)))));
  float result = exponent * 0.6931471806f + series + (a - (sum - 1)) / sum;  // with what 1 + a rounded away
  return select((sum > 0) & (sum < __builtin_inff()), result, select(sum == 0, -__builtin_inff(), square_root(sum)));
}

// With a = k log(2) + r, exp(a) = 2^k exp(r), by Taylor's series. 2^k is in two halves, so that it can overflow.
INLINE double exp_of(double a) {
  double within_range = at_most(at_least(a, -760.0), 720.0), k = round_to_even(within_range * 1.4426950408889634);
  double r = fused(k, -1.9082149292705877e-10, fused(k, -0.6931471803691238, within_range)), series = 1;
#pragma GCC unroll 13
  for (int n = 13; n > 0; n--) series = fused(series * r, 1.0 / n, 1.0);
  double half = round_down(k / 2), to_exponent = 0x1p52 + 1023;  // adding this leaves k + 1023 in the lowest bits
  return series * bit_cast<double>(bit_cast<unsigned long long>(half + to_exponent) << 52) *
         bit_cast<double>(bit_cast<unsigned long long>(k - half + to_exponent) << 52);
}
INLINE float exp_of(float a) { return float(exp_of(double(a))); }

// A copy that bypasses the cache, and so need not read the old contents from memory first.
#ifdef __SSE2__
#include <emmintrin.h>
INLINE void stream(void* to, const void* from, int bytes) {
  if (((i64)to | bytes) % 16) return (void)__builtin_memcpy(to, from, bytes);
  for (int at = 0; at < bytes / 16; at++) _mm_stream_si128((__m128i*)to + at, _mm_loadu_si128((const __m128i*)from + at));
}
INLINE void finish_streams() { _mm_sfence(); }
#else
INLINE void stream(void* to, const void* from, int bytes) { __builtin_memcpy(to, from, bytes); }
INLINE void finish_streams() {}
#endif
