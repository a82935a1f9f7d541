/* The specification's tables of types, apart from the library's own lists. */
#pragma once

// clang-format off
#define BITWISE_TYPES(X, A) \
    X(A, unsigned, _uint) X(A, unsigned long, _ulong) X(A, unsigned long long, _ulonglong) \
    X(A, int32_t, _int32) X(A, int64_t, _int64) X(A, uint32_t, _uint32) X(A, uint64_t, _uint64)
#define AMO_TYPES(X, A) \
    BITWISE_TYPES(X, A) X(A, int, _int) X(A, long, _long) X(A, long long, _longlong) \
    X(A, size_t, _size) X(A, ptrdiff_t, _ptrdiff)
#define EXTENDED_TYPES(X, A) \
    AMO_TYPES(X, A) X(A, float, _float) X(A, double, _double)
#define WAIT_TYPES(X, A) \
    AMO_TYPES(X, A) X(A, short, _short) X(A, unsigned short, _ushort)
#define RMA_TYPES(X, A) \
    WAIT_TYPES(X, A) X(A, float, _float) X(A, double, _double) X(A, long double, _longdouble) \
    X(A, char, _char) X(A, signed char, _schar) X(A, unsigned char, _uchar) X(A, int8_t, _int8) \
    X(A, int16_t, _int16) X(A, uint8_t, _uint8) X(A, uint16_t, _uint16)
#define SUM_TYPES(X, A) \
    RMA_TYPES(X, A) X(A, double _Complex, _complexd) X(A, float _Complex, _complexf)
#define MASK_TYPES(X, A) \
    BITWISE_TYPES(X, A) X(A, unsigned char, _uchar) X(A, unsigned short, _ushort) \
    X(A, int8_t, _int8) X(A, int16_t, _int16) X(A, uint8_t, _uint8) X(A, uint16_t, _uint16) \
    X(A, size_t, _size)
// clang-format on
